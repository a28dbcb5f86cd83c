"""A small synthetic dataset: speckled sea, a coast with bright clutter, ships, platforms and tanks.

It is a smoke test. Accuracy measured on it does not predict accuracy on real images.
"""

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np

CLASSES = ("ship", "platform", "tank")
SIZES = ((192, 192), (160, 192), (192, 160))
LOOK_COUNT = 4


def make_ship_outline(half_length: float) -> np.ndarray:
    """Return a hull's five vertices relative to its centre, as complex numbers, with the bow along +x."""
    shape = np.array([-1 - 1j, 0.6 - 1j, 1, 0.6 + 1j, -1 + 1j])
    return shape.real * half_length + 1j * shape.imag * max(half_length / 4.5, 2.5)


def _sample_outline(label: int, centre: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if CLASSES[label] == "ship":
        shape = make_ship_outline(rng.uniform(10, 24))
    else:
        vertex_count = 4 if CLASSES[label] == "platform" else 16
        shape = rng.uniform(8, 13) * np.exp(2j * np.pi * np.arange(vertex_count) / vertex_count)
    shape = shape * np.exp(2j * np.pi * rng.random())
    return np.rint(np.stack([shape.real, shape.imag], axis=1) + centre).astype(np.int32)


def _render_image(rng: np.random.Generator) -> tuple[np.ndarray, list[tuple[int, np.ndarray]]]:
    height, width = SIZES[rng.integers(len(SIZES))]
    relief = cv2.resize(rng.normal(size=(3, 3)), (width, height), interpolation=cv2.INTER_CUBIC)
    land = relief > (0.6 if rng.random() < 0.4 else np.inf)
    amplitude = np.where(land, rng.uniform(60, 90), rng.uniform(15, 40) * (1 + 0.1 * relief))
    amplitude[land & (rng.random(land.shape) < 0.02)] = 320

    objects: list[tuple[int, np.ndarray]] = []
    centres: list[np.ndarray] = []
    for _ in range(rng.integers(0, 8)):
        centre = rng.uniform(26, [width - 26, height - 26])
        if all(np.hypot(*(centre - other)) > 42 for other in centres):
            if land[int(centre[1]), int(centre[0])]:
                name = "tank"
            else:
                name = "ship" if rng.random() < 0.7 else "platform"
            outline = _sample_outline(CLASSES.index(name), centre, rng)
            cv2.fillPoly(amplitude, [outline], rng.uniform(210, 290))
            if name == "tank":
                cv2.circle(amplitude, (round(centre[0]), round(centre[1])), 4, 50, -1)
            centres.append(centre)
            objects.append((CLASSES.index(name), outline))
    speckled = amplitude * np.sqrt(rng.gamma(LOOK_COUNT, 1 / LOOK_COUNT, amplitude.shape))
    return speckled.clip(0, 255).astype(np.uint8), objects


def write_demo_dataset(directory: Path, image_count: int = 240, seed: int = 0) -> None:
    """Write PNG images and one COCO file."""
    rng = np.random.default_rng(seed)
    images = []
    annotations: list[dict[str, Any]] = []
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(image_count):
        image, objects = _render_image(rng)
        name = f"{index:06d}.png"
        (directory / name).write_bytes(cv2.imencode(".png", image)[1].tobytes())
        images.append({"id": index, "file_name": name})
        for label, outline in objects:
            shape = {"bbox": cv2.boundingRect(outline), "segmentation": [outline.ravel().tolist()]}
            annotations.append({"id": len(annotations), "image_id": index, "category_id": label, **shape})
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "annotations.json").write_text(json.dumps(document))
