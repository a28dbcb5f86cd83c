import pytest

from sarprep import UserError
from sartrain.config.budget import TrainingStatistics
from sartrain.config.settings import Settings
from sartrain.training.recipes import resolve_settings
from tests.sartrain.support import create_test_detector

SMALL_SHIPS, AIRCRAFT = TrainingStatistics(800, 800, 8, 12, 40), TrainingStatistics(90_000, 800, 50, 100, 200)


def test_field_defaults_equal_the_default_fit_except_those_computed_from_the_data():
    resolved, defaults = resolve_settings({}, SMALL_SHIPS, on_gpu=False).model_dump(), Settings().model_dump()
    assert {name for name in defaults if resolved[name] != defaults[name]} <= {"anchor_size", "image_size", "epochs"}


def test_fast_recipe_adapts_to_the_data_and_the_device():
    small, large = (resolve_settings({}, statistics, on_gpu=True) for statistics in (SMALL_SHIPS, AIRCRAFT))
    assert small.image_size > 800 == large.image_size and small.epochs > large.epochs
    assert resolve_settings({"model": "fcos"}, AIRCRAFT, on_gpu=True).image_size == 400
    assert resolve_settings({}, TrainingStatistics(800, 800, 50, 200, 600), on_gpu=False).image_size == 400
    assert resolve_settings({}, SMALL_SHIPS, on_gpu=False).batch_size < small.batch_size


def test_paper_recipe_derives_the_crop_from_image_size():
    settings = resolve_settings({"recipe": "paper", "model": "faster-rcnn", "image_size": 500}, SMALL_SHIPS, False)
    assert (settings.optimizer, settings.epochs, settings.crop, settings.mosaic) == ("sgd", 25, 512, 0)


def test_cspdarknet_uses_mish_only_from_scratch():
    assert not resolve_settings({"model": "yolov4"}, SMALL_SHIPS, on_gpu=True).mish
    assert resolve_settings({"model": "yolov4", "weights": "none"}, SMALL_SHIPS, on_gpu=True).mish


@pytest.mark.parametrize("on_gpu", [False, True])
def test_only_a_large_training_split_starts_without_pretrained_weights(on_gpu):
    def resolve_backbone(image_count, **overrides):
        settings = resolve_settings(overrides, TrainingStatistics(image_count, 800, 12, 29, 88), on_gpu)
        return settings.backbone.partition("_")[0], settings.weights

    assert resolve_backbone(800) == resolve_backbone(3000, weights="imagenet") == ("mobilenetv4", "imagenet")
    assert resolve_backbone(3000) == resolve_backbone(800, backbone="sarconv") == ("sarconv", "none")
    assert resolve_backbone(3000, weights="own.safetensors") == ("mobilenetv4", "own.safetensors")
    assert resolve_backbone(3000, backbone="resnet18") == ("resnet18", "imagenet")
    with pytest.raises(UserError, match="sarconv has no pretrained weights"):
        create_test_detector(backbone="sarconv", weights="imagenet")
