import numpy as np
import torch
from torchvision.ops import box_iou

from sartrain.data.clutter import CELL, ClutterIndex
from sartrain.data.training_data import TrainingData
from tests.sartrain.data.support import add_contrast_rule, create_loader, iterate_batches
from tests.support import format_voc, write_file


def test_find_overlaps_equals_a_pairwise_search(demo_cache):
    rng, images = np.random.default_rng(0), demo_cache.get_split_indices("train")
    clutter = ClutterIndex(TrainingData([demo_cache]), demo_cache.contrast_rule, images)
    image = int(clutter.counts.argmax())
    cells = np.unique(clutter.sample_cells(np.full(5000, image), rng), axis=0)
    origins = rng.uniform(-CELL, demo_cache.sizes[image].max(), (300, 2))
    boxes = np.hstack([origins, origins + rng.uniform(CELL, 60, (300, 2))])
    expected = (box_iou(torch.tensor(boxes), torch.tensor(cells).double()) > 0).any(dim=1)
    assert len(cells) == clutter.counts[image] and 0 < expected.sum() < 300
    assert clutter.find_overlaps(np.full(300, image), boxes).tolist() == expected.tolist()


def test_crops_are_positioned_on_clutter_instead_of_empty_sea(build_cache, tmp_path):
    for index in range(20):
        image = np.full((400, 400), 20 + index, np.uint8)
        image[20:32, 20:40] = 250
        image[320:352, 320:352] = 200 * (index % 4 == 0) or image[0, 0]  # a rock
        write_file(tmp_path / f"dataset/{index}.png", image)
        write_file(tmp_path / f"dataset/{index}.xml", format_voc([("ship", (20, 20, 40, 32))]))
    cache = build_cache(tmp_path / "dataset")
    fitted = add_contrast_rule(cache, typical_side=400)

    def count_rock_pixels(clutter):
        batches = iterate_batches(create_loader(cache, fitted, clutter=clutter, image_size=400, mosaic=1), 20)
        return sum(int((inputs.image == 200).sum()) for inputs, _ in batches)

    assert count_rock_pixels(True) > 10 * count_rock_pixels(False) > 0
