import cv2
import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from sarprep.features.compute import compute_feature
from sartrain.models import inputs as inputs_module
from sartrain.training.statistics import estimate_label_shift
from tests.sartrain.data.support import (
    GEOMETRIC,
    add_contrast_rule,
    create_loader,
    iterate_batches,
    write_rectangle_dataset,
)
from tests.sartrain.ops.support import create_oriented_box
from tests.sartrain.support import FITTED
from tests.support import format_voc, write_file

EVERY_AUGMENTATION = GEOMETRIC | {"clutter": True, "crowds": 0.5, "degrade": 0.5, "mixup": 0.3, "gain_jitter": 0.2}


@pytest.mark.parametrize("shift", [0, 2])
def test_boxes_and_prior_follow_the_pixels(shift, build_cache, tmp_path):
    cache = build_cache(write_rectangle_dataset(tmp_path / "dataset", 34, shift), eps=2, min_pts=3)
    assert estimate_label_shift(cache) == (shift, 0)
    loader = create_loader(cache, FITTED.model_copy(update={"label_shift": (shift, 0)}), crop=96, **GEOMETRIC)
    for inputs, targets in iterate_batches(loader, 8):
        assert (inputs.image / 250 - inputs.prior).abs().mean() < 0.01 and targets.valid.any()
        rows = zip(inputs.image[:, 0], targets.boxes, targets.valid, targets.ignored, strict=True)
        for image, boxes, valid, ignored in rows:
            is_labelled = ignored.repeat_interleave(4, 0).repeat_interleave(4, 1)
            for x0, y0, x1, y1 in (boxes[valid] - torch.tensor([shift, 0, shift, 0])).round().int().tolist():
                assert image[y0 + 1 : y1 - 1, x0 + 2 + shift : x1 - 2].min() > 200
                is_labelled[max(y0 - 1, 0) : y1 + 1, max(x0 - 2, 0) : x1 + 2 + shift] = True
            assert shift or not (image[~is_labelled] > 200).any()


@pytest.mark.parametrize("seed", range(3))
def test_mosaic_mixup_and_gain_equal_opencv_warps(seed, demo_cache):
    loader = create_loader(demo_cache, **GEOMETRIC, mixup=0.5, gain_jitter=0.3, seed=seed, image_size=100 + 40 * seed)
    batch, expected = loader.sampler.sample_batch(0), np.zeros((8, 128, 128))
    weights = batch.layer_weights.repeat(4)
    for image, canvas, linear, offset, (x0, y0, x1, y1), gain, weight in zip(*batch.crops, weights, strict=True):
        matrix = np.column_stack([linear, linear @ (0.5, 0.5) + offset - 0.5])
        warped = cv2.warpAffine(demo_cache[image].image.astype(np.float32), matrix, (128, 128))
        expected[canvas, y0:y1, x0:x1] += weight * (gain * warped[y0:y1, x0:x1]).clip(max=255)
    error = np.abs(loader.load_batch(0)[0].image[:, 0].numpy() - expected)
    assert error.mean() < 0.4 and error.max() < 6 and 0 < np.count_nonzero(batch.layer_weights[:, 1]) < 8


def test_resident_streamed_and_sharded_batches_are_equal(demo_cache):
    fitted = add_contrast_rule(demo_cache)
    streamed, resident = (create_loader(demo_cache, fitted, **EVERY_AUGMENTATION) for _ in range(2))
    resident.store.upload_images(resident.sampler.images, resident.device)
    odd_rows = create_loader(demo_cache, fitted, range(1, 8, 2), **EVERY_AUGMENTATION)
    for step in range(4):
        (inputs, targets), (odd_inputs, odd_targets) = streamed.load_batch(step), odd_rows.load_batch(step)
        resident_inputs, resident_targets = resident.load_batch(step)
        torch.testing.assert_close(resident_inputs, inputs, atol=1, rtol=0)
        torch.testing.assert_close(resident_targets.get_fields(), targets.get_fields())
        torch.testing.assert_close(odd_inputs.image, inputs.image[1::2], atol=1, rtol=0)
        torch.testing.assert_close(odd_targets.boxes[odd_targets.valid], targets.boxes[1::2][targets.valid[1::2]])
    assert len(streamed.sampler.sample_batch(0).copies.images) > 0


def test_rendering_has_fixed_shapes_and_no_host_synchronisation(demo_cache):
    """Tensors on the meta device have no values, so `item`, `nonzero` and indexing by mask all raise."""
    fitted, device = add_contrast_rule(demo_cache), torch.device("meta")
    loader = create_loader(demo_cache, fitted, device=device, **EVERY_AUGMENTATION, image_size=160)
    inputs, targets = loader.load_batch(0)
    assert inputs.image.shape == inputs.prior.shape == (8, 1, 128, 128) and targets.boxes.is_meta


def test_pasted_copies_are_labelled_and_do_not_overlap(build_cache, tmp_path):
    cache = build_cache(write_rectangle_dataset(tmp_path / "dataset"))
    inputs, targets = create_loader(cache, add_contrast_rule(cache), clutter=True, crowds=1).load_batch(0)
    assert targets.valid.sum() > 8 * 4 + 12
    for image, boxes, valid in zip(inputs.image[:, 0], targets.boxes, targets.valid, strict=True):
        background = image.clone()
        for x0, y0, x1, y1 in boxes[valid].round().int().tolist():
            assert image[y0 + 1 : y1 - 1, x0 + 1 : x1 - 1].min() > 60
            background[max(y0 - 1, 0) : y1 + 1, max(x0 - 1, 0) : x1 + 1] = 0
        assert background.max() < 60 and box_iou(boxes[valid], boxes[valid]).triu(1).max() < 0.15


def test_features_are_those_of_the_augmented_image(build_cache, tmp_path, monkeypatch):
    cache, computed = build_cache(write_rectangle_dataset(tmp_path / "dataset", 6), features="wst,hog,haar"), []

    def count_and_compute_feature(name, images):
        computed.extend([name] * len(images))
        return compute_feature(name, images)

    monkeypatch.setattr(inputs_module, "compute_feature", count_and_compute_feature)
    for overrides in (GEOMETRIC, {"resize_each": True}):
        computed.clear()
        inputs, _ = create_loader(cache, features="all", **overrides).load_batch(0)
        for name, values in inputs.features.items():
            torch.testing.assert_close(values, compute_feature(name, inputs.image), rtol=0.04, atol=1e-4)
        assert computed.count("gre") == 8
    assert 0 < computed.count("wst") < 8  # those of unflipped images were read from the cache


def test_long_objects_get_a_whole_canvas(build_cache, tmp_path):
    directory = write_rectangle_dataset(tmp_path / "dataset", 10)
    for index in range(10):
        write_file(directory / f"{index}.xml", format_voc([("ship", (10, 10, 100, 40))]))
    _, targets = create_loader(build_cache(directory), crop=96, mosaic=1, focus=1).load_batch(0)
    assert targets.valid.sum(dim=1).tolist() == [1] * 8


def test_oriented_boxes_follow_the_pixels(build_cache, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(12):
        corners = create_oriented_box(*rng.uniform(50, 78, 2), 50, 10, rng.uniform(0, 180))
        image = cv2.fillPoly(np.ones((128, 128), np.uint8), [np.rint(16 * (corners - 0.5)).astype("i4")], 250, shift=4)
        write_file(tmp_path / f"dataset/{index}.png", image)
        write_file(tmp_path / f"dataset/{index}.txt", f"{' '.join(map(str, corners.ravel()))} ship 0")
    cache = build_cache(tmp_path / "dataset")
    overrides = GEOMETRIC | {"focus": 1, "clutter": True, "crowds": 0.5, "crop": 192}
    inputs, targets = create_loader(cache, add_contrast_rule(cache), **overrides).load_batch(0)
    assert targets.has_corners.sum() > 12
    for image, corners, mask in zip(inputs.image[:, 0].numpy(), targets.corners, targets.has_corners, strict=True):
        for a, b, _, d in corners[mask].numpy():
            along, across = (b - a, d - a) if np.hypot(*(b - a)) > np.hypot(*(d - a)) else (d - a, b - a)
            x, y = (a + across / 2 + np.linspace(0.15, 0.85, 9)[:, None] * along).astype(int).T
            assert image[y, x].min() > 50
