import numpy as np
import pytest
import torch

import sartrain
from sartrain.models.registry import DETECTORS
from sartrain.training.transfer import load_matching_weights
from tests.sartrain.data.support import write_rectangle_dataset
from tests.sartrain.support import FITTED, MINIMAL_SETTINGS, create_test_detector


@pytest.mark.parametrize("name", DETECTORS)
def test_class_rows_are_loaded_by_class_name(name):
    source = create_test_detector(model=name)
    for parameter in source.parameters():
        parameter.data += 1
    classes = ["tank", "car", "Ship"]
    fitted = FITTED.model_copy(update={"classes": classes, "adjacency": np.eye(4).tolist()})
    target = create_test_detector(fitted, model=name, attention="cam")
    notes = load_matching_weights(target, classes, source.state_dict(), FITTED.classes)
    assert [note.rpartition(": ")[2] for note in notes] == ["tank, car", "harbor", "backbone.gates (4 tensors)"]
    layers = [(key, layer) for key, layer in target.named_modules() if hasattr(layer, "background_rows")]
    for key, layer in layers:
        offset = layer.background_rows
        loaded = layer.weight.unflatten(0, (-1, offset + 3))
        expected = source.get_submodule(key).weight.unflatten(0, (-1, offset + 2))
        assert torch.equal(loaded[:, -1], expected[:, offset]) and torch.equal(loaded[:, :offset], expected[:, :offset])
        assert loaded[:, offset].abs().max() < 0.5
    assert layers and torch.equal(target.backbone.body.bn1.weight, source.backbone.body.bn1.weight)


def test_init_inherits_normalisation_and_anchors(small_cache, build_cache, tmp_path):
    other, settings = build_cache(write_rectangle_dataset(tmp_path / "dataset", 5)), MINIMAL_SETTINGS | {"steps": 1}
    first = sartrain.fit(small_cache, "first", model="yolov4", features="gre", **settings)
    scratch = sartrain.fit(other, "scratch", model="yolov4", features="gre,haar", **settings)
    second = sartrain.fit(other, "second", init="first", features="gre,haar", steps=1, image_size=64, batch_size=2)
    assert second.fitted.anchors == first.fitted.anchors != scratch.fitted.anchors
    assert second.fitted.normalisation == scratch.fitted.normalisation | first.fitted.normalisation
    assert second.fitted.normalisation["gre"] != scratch.fitted.normalisation["gre"]


def test_init_inherits_anchor_size_and_reports_an_override(small_cache):
    sartrain.fit(small_cache, "first", model="retinanet", anchor_size=11, steps=1, **MINIMAL_SETTINGS)
    assert sartrain.fit(small_cache, init="first", steps=1, batch_size=2).settings.anchor_size == 11
    changed = sartrain.fit(small_cache, init="first", anchor_size=20, steps=1, batch_size=2)
    assert changed.record.not_carried[-1].endswith("anchor_size 20.0, was 11.0")
