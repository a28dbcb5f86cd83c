from types import SimpleNamespace

import numpy as np
import pytest

from sarprep import UserError
from sartrain.data.sampler import AugmentationSampler
from sartrain.data.training_data import TrainingData
from tests.sartrain.data.support import create_loader, write_rectangle_dataset
from tests.sartrain.support import FITTED, create_settings

TWO_CACHE_FITTED = FITTED.model_copy(update={"other_label_shifts": [(0, 0)]})


def sample_images(sampler, step_count):
    return np.array([sampler.sample_batch(step).crops.images for step in range(step_count)])


def test_train_share_selects_a_seeded_subset(demo_cache):
    first, repeated, other = (
        AugmentationSampler(demo_cache, create_settings(train_share=0.25, seed=seed), FITTED) for seed in (0, 0, 1)
    )
    assert len(first.images) == pytest.approx(len(demo_cache.get_split_indices("train")) / 4, abs=2)
    assert first.images.tolist() == repeated.images.tolist() != other.images.tolist()
    assert set(sample_images(first, 5).flat) <= set(first.images)


def test_empty_images_are_limited_to_empty_share_and_all_are_used(build_cache, tmp_path):
    cache = build_cache(write_rectangle_dataset(tmp_path / "dataset", 15, empty_count=30))
    sampler = AugmentationSampler(cache, create_settings(empty_share=0.2, batch_size=1), FITTED)
    indices = sample_images(sampler, 12 * sampler.steps_per_epoch)[:, 0]
    assert np.mean([len(cache[index].boxes) == 0 for index in indices]) == pytest.approx(0.2, abs=0.05)
    assert set(indices) == set(cache.get_split_indices("train"))


def test_hard_negatives_are_sampled_every_epoch_and_are_background(build_cache, tmp_path):
    cache = build_cache(write_rectangle_dataset(tmp_path / "dataset", 5, empty_count=10))
    image = next(index for index in cache.get_split_indices("train") if not len(cache[index].boxes))
    cache.negatives = SimpleNamespace(images=np.array([image]), boxes=np.array([[110, 110, 120, 120]], np.float32))
    sampler = AugmentationSampler(cache, create_settings(empty_share=0, batch_size=1, focus=1, crop=64), FITTED)
    batches = [sampler.sample_batch(step) for step in range(6 * sampler.steps_per_epoch)]
    batches = [batch for batch in batches if batch.crops.images[0] == image]
    assert len(batches) == 6
    for batch in batches:
        x0, y0, x1, y1 = batch.crops.map_to_images(batch.crops.regions)[0]
        assert max(x0, y0) <= 110 and min(x1, y1) >= 120 and len(batch.instances) == 0


def test_caches_of_unequal_size_are_sampled_equally_and_label_their_objects(build_cache, tmp_path):
    small = build_cache(write_rectangle_dataset(tmp_path / "small", 5), "small")
    large = build_cache(write_rectangle_dataset(tmp_path / "large", 30, shift=3), "large")
    data = TrainingData([small, large])
    sampler = AugmentationSampler(data, create_settings(mosaic=1), TWO_CACHE_FITTED)
    indices = sample_images(sampler, 10 * sampler.steps_per_epoch)
    assert (indices >= len(small)).reshape(-1, 4).mean(axis=0) == pytest.approx([0.5] * 4, abs=0.08)
    assert set(indices[:, ::4].flat) == set(data.get_split_indices("train"))

    for oriented_only, expected in (((), (1, True)), (("large",), (0, False))):
        loader = create_loader(data, TWO_CACHE_FITTED, oriented_only=oriented_only)
        (inputs, targets), is_large = loader.load_batch(0), loader.sampler.sample_batch(0).crops.images >= len(small)
        assert 0 < is_large.sum() < 8 and targets.valid[:, 0].all()
        fields = list(zip(targets.datasets[:, 0].tolist(), targets.has_box[:, 0].tolist(), strict=True))
        assert fields == [expected if value else (0, True) for value in is_large]
        x0, y0, x1, y1 = targets.boxes[:, 0].int().T
        is_aligned = [bool((inputs.image[i, 0, y0[i] : y1[i], x0[i] : x1[i]] == 250).all()) for i in range(8)]
        assert is_aligned == (~is_large).tolist()  # each canvas has its own cache's pixels and labels


def test_caches_must_be_distinct_and_have_the_same_classes(demo_cache, source, build_cache):
    with pytest.raises(UserError, match=r"has the classes harbor, ship.*--rename"):
        TrainingData([demo_cache, build_cache(source)])
    with pytest.raises(UserError, match="twice"):
        TrainingData([demo_cache, demo_cache])
