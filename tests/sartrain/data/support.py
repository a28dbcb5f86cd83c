import numpy as np
import torch

from sartrain.data.loader import TrainLoader
from sartrain.data.sampler import AugmentationSampler
from tests.sartrain.support import FITTED, create_settings
from tests.support import format_voc, write_file

CPU = torch.device("cpu")
GEOMETRIC = {"turns": True, "scale_jitter": 0.4, "focus": 0.8, "mosaic": 0.5, "mosaic_until": 1, "attention": "bdam"}


def write_rectangle_dataset(directory, count=12, shift=0, empty_count=0):
    """Write black 128×128 images with four white rectangles, whose labels are `shift` pixels to the right."""
    rng = np.random.default_rng(0)
    for index in range(count + empty_count):
        image, objects = np.ones((128, 128), np.uint8), []
        for x in (10, 40, 70, 100) * (index < count):
            y, height = rng.integers(10, 80), rng.integers(12, 30)
            image[y : y + height, x : x + 14] = 250
            objects.append(("ship", (x + shift, y, x + 14 + shift, y + height)))
        image[0, 0] = index
        write_file(directory / f"{index}.png", image)
        write_file(directory / f"{index}.xml", format_voc(objects))
    return directory


def create_loader(data, fitted=FITTED, rows=range(8), device=CPU, **overrides):
    return TrainLoader(AugmentationSampler(data, create_settings(**overrides), fitted), device, rows)


def iterate_batches(loader, count):
    return loader.iterate_batches((step, 0) for step in range(count))


def add_contrast_rule(cache, **updates):
    return FITTED.model_copy(update={"contrast": cache.contrast_rule, **updates})
