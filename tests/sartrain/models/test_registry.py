import contextlib
from itertools import cycle

import pytest
import torch
from torch.utils import _pytree as pytree

from sartrain.config.sections import BUILT_IN_NAMES
from sartrain.models.inputs import build_inputs
from sartrain.models.registry import DETECTORS
from sartrain.training import step
from tests.sartrain.support import (
    FITTED,
    create_batch,
    create_settings,
    create_test_detector,
)


def test_registry_covers_built_in_names():
    assert set(BUILT_IN_NAMES["model"]) == set(DETECTORS)


# Attention is part of the shared backbone, so each module is tested with one detector.
@pytest.mark.parametrize(("name", "attention"), list(zip(DETECTORS, cycle(BUILT_IN_NAMES["attention"]))))
def test_training_step_updates_attention_and_feature_weights(name, attention):
    model = create_test_detector(model=name, attention=attention, features="haar")
    (inputs, targets) = create_batch(features=["haar"])
    before = {key: value.clone() for key, value in model.named_parameters()}
    losses = step.TrainStep(model, create_settings(precision="bf16"))((inputs, targets), 1e-4)
    assert all(loss.isfinite() for loss in losses.values())
    added = [(key, value) for key, value in model.named_parameters() if "gates" in key or "stems" in key]
    assert all(value.grad.any() and not torch.equal(value, before[key]) for key, value in added)
    assert (len(added) > 1) == (attention != "none")
    assert model.eval().detect(inputs, 0.0).boxes.isfinite().all()


@pytest.mark.parametrize("name", DETECTORS)
def test_loss_decreases_on_empty_images(name):
    model, (inputs, targets) = create_test_detector(model=name), create_batch((0, 0), side=64)
    train_step = step.TrainStep(model, create_settings(learning_rate=1e-3))
    first, *_, last = (train_step((inputs, targets), 5e-4) for _ in range(6))
    key = {"yolov4": "objectness", "yolox": "objectness", "detr": "set"}.get(name, "score")
    assert last[key] < first[key]


@pytest.mark.parametrize("name", [name for name, module_class in DETECTORS.items() if module_class.fixed_shapes])
def test_training_step_has_no_host_synchronization(name, monkeypatch):
    """Tensors on the meta device have no values, so `item`, `nonzero` and indexing by mask all raise."""
    monkeypatch.setattr(step, "training_autocast", lambda *_: contextlib.nullcontext())
    model = create_test_detector(model=name, attention="bdam", features="gre,wst", boxes="oriented").to("meta")
    inputs, targets = pytree.tree_map_only(torch.Tensor, lambda t: t.to("meta"), create_batch(features=["gre", "wst"]))
    train_step = step.TrainStep(model, create_settings(optimizer="muon", micro_batches=2))
    assert all(loss.is_meta and loss.shape == () for loss in train_step.backward((inputs, targets)).values())

    # Nor may it copy from the host, which a CUDA graph cannot record.
    class OnlyOnDevice(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, arguments=(), options=None):
            tensors = [leaf for leaf in pytree.tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
            assert all(tensor.is_meta for tensor in tensors), operation
            return operation(*arguments, **options or {})

    with OnlyOnDevice():
        train_step.backward((inputs, targets))
        train_step.optimizers["muon"].step()


@pytest.mark.parametrize("name", ["sarnet", "faster-rcnn"])
def test_forward_compiles_without_graph_breaks(name):
    model = create_test_detector(model=name, attention="bdam", features="wst").eval()
    (inputs, _) = create_batch(features=["wst"])
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(inputs), model(inputs))


@pytest.mark.parametrize("name", DETECTORS)
def test_outputs_depend_on_every_band(name):
    normalisation = FITTED.normalisation | {"image": ([40, 20], [40, 30])}
    model = create_test_detector(FITTED.model_copy(update={"normalisation": normalisation}), model=name, features="gre")
    _, targets = create_batch(side=64)
    canvases = torch.randint(256, (2, 2, 64, 64)).float()
    inputs = build_inputs(canvases, ["gre"], [{}, {}], band_count=2)
    assert inputs.prior is None
    assert torch.equal(inputs.features["gre"], build_inputs(canvases[:, :1], ["gre"], [{}, {}]).features["gre"])
    inputs.image.requires_grad_()
    model.losses(model(inputs), inputs.image.detach(), targets).popitem()[1].backward()
    gradient = model.refiner.body[0][0].weight.grad if name == "sarnet" else inputs.image.grad
    assert gradient.shape[1] == 2 and (gradient.abs().sum(dim=(0, 2, 3)) > 0).all()
