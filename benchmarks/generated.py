"""Generated inputs for measuring speed and memory. They are no measure of accuracy."""

import json

import cv2
import numpy as np


def write_coco_set(directory, image_count, sides, boxes=2, sea_level=25, classes=("ship",)):
    """Speckle of mean level `sea_level` with bright boxes, in images whose sides are drawn from `sides`."""
    rng = np.random.default_rng(0)
    speckle = rng.rayleigh(sea_level / 1.25, (max(sides) + 400,) * 2).clip(0, 255).astype(np.uint8)
    (directory / "images").mkdir(parents=True)
    images, annotations = [], []
    for index in range(image_count):
        (height, width), (top, left) = rng.choice(sides, 2), rng.integers(400, size=2)
        image = speckle[top : top + height, left : left + width].copy()
        for x, y, w, h in rng.integers([0, 0, 6, 6], [width - 24, height - 24, 24, 24], (boxes, 4)).tolist():
            image[y : y + h, x : x + w] = np.minimum(255, image[y : y + h, x : x + w] + 170.0)
            annotations.append(
                {"image_id": index, "category_id": int(rng.integers(len(classes))), "bbox": [x, y, w, h]}
            )
        cv2.imwrite(str(directory / f"images/{index:07d}.jpg"), image)
        images.append({"id": index, "file_name": f"{index:07d}.jpg", "height": int(height), "width": int(width)})
    categories = [{"id": label, "name": name} for label, name in enumerate(classes)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "annotations.json").write_text(json.dumps(document))
    return directory
