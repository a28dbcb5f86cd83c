"""Small settings, detectors and batches that need no cache."""

import pytest
import torch

import sartrain
from sarprep.features.compute import compute_feature
from sarprep.features.registry import FEATURES
from sarprep.priors.parameters import PriorRule
from sarprep.raster.radiometry import GreyRule
from sartrain.config.settings import Fitted, Settings
from sartrain.models.registry import create_detector
from sartrain.structures.batch import RANDOM_VALUE_COUNT, Inputs, Targets
from sartrain.training.recipes import PAPER_SETTINGS
from tests.support import hash_files

FITTED = Fitted(
    classes=["ship", "harbor"],
    grey=GreyRule(),
    prior=PriorRule(levels=(200, 255), eps=3, min_pts=4),
    adjacency=[[0, 0, 0], [0, 0.5, 0.4], [0, 0.4, 0.6]],
    normalisation={"image": ([40], [40])} | {n: ([0] * f.channels, [1] * f.channels) for n, f in FEATURES.items()},
    anchors=[(6 + 5 * step, 10 + 4 * step) for step in range(9)],
    typical_side=128,
    largest_side=128,
    object_side=40,
    most_objects=4,
    objects_per_canvas=2,
)


def create_settings(**overrides):
    """Return the settings of a small model, with no augmentation except horizontal flips."""
    model = {"backbone": "test_resnet", "weights": "none", "width": 32, "regions": 16, "anchor_size": 16}
    model |= {"refiner_width": 16, "chips": 4, "image_size": 128, "resize_each": False, "frozen_norm": False}
    return Settings(**PAPER_SETTINGS | model | {"crop": 128, "batch_size": 8, "precision": "fp32"} | overrides)


def create_test_detector(fitted=FITTED, **overrides):
    torch.manual_seed(0)
    return create_detector(create_settings(**overrides), fitted)


def create_batch(counts=(3, 0), side=128, features=(), capacity=8, seed=0):
    """Return random inputs and targets, with `counts[i]` objects in image i."""
    torch.manual_seed(seed)
    origins = torch.rand(len(counts), capacity, 2) * (side - 50)
    boxes = torch.cat([origins, origins + 9 + 40 * torch.rand(len(counts), capacity, 2)], dim=2)
    valid = torch.arange(capacity) < torch.tensor(counts)[:, None]
    labels = torch.where(valid, torch.randint(2, valid.shape), -1)
    image = torch.randint(256, (len(counts), 1, side, side)).float()
    inputs = Inputs(image, (image > 200).float(), {name: compute_feature(name, image) for name in features})
    boxes = torch.where(valid[..., None], boxes, torch.tensor([0.0, 0, 1, 1]))
    return inputs, Targets(
        boxes=boxes,
        labels=labels,
        ignored=torch.zeros(len(counts), side // 4, side // 4, dtype=torch.bool),
        random_values=torch.rand(len(counts), RANDOM_VALUE_COUNT),
        corners=boxes[..., [0, 1, 2, 1, 2, 3, 0, 3]].unflatten(2, (4, 2)),
        has_corners=valid,
    )


def convert_to_torchvision_targets(targets, first_label=0):
    rows = zip(targets.boxes, targets.labels, targets.valid, strict=True)
    return [{"boxes": boxes[valid], "labels": labels[valid] + first_label} for boxes, labels, valid in rows]


def format_set_options(settings):
    return [f"--set={name}={value}" for name, value in settings.items()]


def hash_weights_and_logs(run):
    return {
        name: digest for name, digest in hash_files(run.folder).items() if name.endswith((".safetensors", ".jsonl"))
    }


def fit_until_step(step, *arguments, **options):
    """Call `sartrain.fit`, and interrupt it before `step`."""
    from sartrain.training.trainer import Trainer

    take_step = Trainer.take_step

    def interrupt_or_take_step(self, batch):
        if self.progress.step == step:
            raise KeyboardInterrupt
        return take_step(self, batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "take_step", interrupt_or_take_step)
        sartrain.fit(*arguments, **options)


# With `small_cache`, a fit of a few steps takes a fraction of a second.
MINIMAL_SETTINGS = {"backbone": "test_resnet", "weights": "none", "width": 32, "regions": 16, "refiner_width": 16}
MINIMAL_SETTINGS |= {"chips": 1, "chip_size": 32, "batch_size": 2, "crop": 64, "image_size": 64, "precision": "fp32"}
