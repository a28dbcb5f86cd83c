"""Tests that need a CUDA device. `make gpu` runs these first; elsewhere they skip."""

import gc

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import sartrain
from sarprep import UserError
from sarprep.features.compute import compute_feature
from sarprep.features.registry import FEATURES
from sartrain.data import pixel_store
from sartrain.data.loader import TrainLoader, render_batch
from sartrain.data.sampler import AugmentationSampler
from sartrain.models.registry import DETECTORS
from sartrain.ops.nms import select_detections
from sartrain.runs.record import read_record
from sartrain.training import trainer
from sartrain.training.speedups import apply_speedup
from sartrain.training.step import TrainStep
from tests.sartrain.support import FITTED, create_batch, create_settings, create_test_detector

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def reset_cuda_memory():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def limit_memory(gigabytes):
    torch.cuda.set_per_process_memory_fraction(min(gigabytes * 1e9 / torch.cuda.mem_get_info()[1], 1.0))


def create_cuda_batch(**options):
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, create_batch(**options))


def create_train_step(precision="auto", **overrides):
    return TrainStep(
        create_test_detector(**overrides).move_to_device(CUDA),
        create_settings(precision=precision, optimizer="muon", learning_rate=1e-3),
    )


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("name", [name for name, detector_class in DETECTORS.items() if detector_class.fixed_shapes])
def test_every_detector_replays_as_a_graph_and_learns(name, precision):
    train_step = create_train_step(precision, model=name, attention="bdam", features="gre")
    batches = [create_cuda_batch(seed=seed, features=["gre"]) for seed in (0, 1)]
    assert apply_speedup(train_step, ["graphs"], batches) == "graphs"
    losses = [sum(list(train_step(batches[0], 1e-3).values())[:-1]).item() for _ in range(30)]
    assert np.mean(losses[-5:]) < np.mean(losses[:5])


def test_oriented_boxes_train_as_a_graph():
    assert (
        apply_speedup(
            create_train_step(boxes="oriented"), ["graphs"], [create_cuda_batch(seed=seed) for seed in (0, 1)]
        )
        == "graphs"
    )


def test_graphs_for_new_box_counts_share_activation_memory():
    train_step, options = create_train_step(backbone="resnet18"), {"counts": (3,) * 16, "side": 512}
    assert (
        apply_speedup(train_step, ["graphs"], [create_cuda_batch(seed=seed, **options) for seed in (0, 1)]) == "graphs"
    )
    train_step(create_cuda_batch(**options), 1e-3)
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    for capacity in (16, 32, 64):
        train_step(create_cuda_batch(capacity=capacity, **options), 1e-3)
    assert torch.cuda.max_memory_reserved() < 1.3 * before


def test_synchronizing_step_falls_back_to_eager(caplog):
    train_step, batches = create_train_step(), [create_cuda_batch(seed=seed) for seed in (0, 1)]
    train_step.model.register_forward_hook(lambda _module, _inputs, outputs: outputs[0].sum().item() and None)
    assert apply_speedup(train_step, ["graphs"], batches) == "none" and "without the speed-up" in caplog.text
    assert all(loss.isfinite() for loss in train_step(batches[0], 1e-3).values())


def test_batched_nms_memory_is_bounded():
    corners = torch.rand(156, 5000, 2, device=CUDA) * 230
    boxes, scores = torch.cat([corners, corners + 20], dim=2), torch.rand(156, 5000, 1, device=CUDA)
    actual, expected = (
        select_detections(boxes, scores, 0.02, 0.5, 300),
        select_detections(boxes[:2].cpu(), scores[:2].cpu(), 0.02, 0.5, 300),
    )
    assert torch.cuda.max_memory_allocated() < 3e8
    torch.testing.assert_close(actual.scores[:2].cpu(), expected.scores)


@pytest.mark.parametrize("name", FEATURES)
def test_features_match_cpu(name, demo_cache):
    image = torch.from_numpy(demo_cache[0].image)[None, None]
    actual, expected = compute_feature(name, image.cuda()).cpu().float(), compute_feature(name, image).float()
    assert (actual - expected).norm() < 0.03 * expected.norm()


def test_default_fit_fits_in_8_gb_and_matches_cpu_prediction(demo_cache):
    limit_memory(7)  # the driver and the desktop take the rest
    run = sartrain.fit(demo_cache, weights="none", steps=150, image_size=512, crop=512, validations=2)
    assert run.outcome.validation["ap50"] > 0.5
    assert sartrain.evaluate(run, split="train", device="cpu")["ap"] == pytest.approx(
        sartrain.evaluate(run, split="train")["ap"], abs=0.03
    )


def test_low_memory_accumulates_gradients_or_raises(demo_cache):
    limit_memory(2)
    overrides = {"weights": "none", "steps": 3, "image_size": 512, "crop": 512, "batch_size": 64}
    accumulating = sartrain.fit(demo_cache, **overrides).settings
    assert accumulating.batch_size == 64 and accumulating.micro_batches > 1
    with pytest.raises(UserError, match=r"not enough memory.*--batch-size"):
        sartrain.fit(demo_cache, micro_batches=1, **overrides)


def create_loader(cache, device):
    augmentation = {"turns": True, "scale_jitter": 0.3, "mosaic": 0.8, "mixup": 0.3, "degrade": 0.5, "crowds": 0.5}
    overrides = create_settings(**augmentation, gain_jitter=0.2, clutter=True, attention="bdam")
    fitted = FITTED.model_copy(update={"contrast": cache.contrast_rule})
    return TrainLoader(AugmentationSampler(cache, overrides, fitted), device, range(8))


@pytest.mark.parametrize("is_resident", [True, False])
def test_batches_match_cpu(is_resident, demo_cache, monkeypatch):
    monkeypatch.setattr(pixel_store, "RESIDENT_MEMORY_FRACTION", 0.25 * is_resident)
    loader = create_loader(demo_cache, torch.device("cuda", 0))
    assert (loader.store.resident is not None) == is_resident
    for step, packed in enumerate(loader.iterate_batches((step, 0) for step in range(4))):
        (inputs, targets), expected = (
            render_batch(packed),
            create_loader(demo_cache, torch.device("cpu")).load_batch(step),
        )
        torch.testing.assert_close(inputs, expected[0], atol=1, rtol=0, check_device=False)
        torch.testing.assert_close(targets.get_fields(), expected[1].get_fields(), check_device=False)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_captured_update_matches_eager(optimizer):
    overrides = create_settings(optimizer=optimizer, clip_norm=0.5)
    captured, eager = (TrainStep(create_test_detector().move_to_device(CUDA), overrides) for _ in range(2))
    batches = [create_cuda_batch(seed=seed) for seed in (0, 1)]
    assert apply_speedup(captured, ["graphs"], batches) == "graphs"
    for step, learning_rate in enumerate([1e-3, 3e-3, 0, 1e-4]):
        gradients = torch.randn_like(eager.gradients)
        for train_step in (captured, eager):
            train_step.fast_backward = lambda _, target=train_step.gradients, new=gradients: {
                "sum": target.copy_(new).sum()
            }
            train_step(batches[0], learning_rate, 1 / (step + 1))
    torch.testing.assert_close(captured.get_state(), eager.get_state())


def test_captured_step_makes_few_operator_calls(demo_cache):
    calls, loader = [], create_loader(demo_cache, torch.device("cuda", 0))

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, arguments=(), options=None):
            calls.append(operation)
            return operation(*arguments, **options or {})

    train_step = create_train_step(attention="bdam", fitted=FITTED.model_copy(update={"classes": demo_cache.classes}))
    assert apply_speedup(train_step, ["graphs"], [loader.load_batch(step) for step in (0, 1)]) == "graphs"
    with Recorder():
        train_step(loader.load_batch(1), 1e-3)
    assert 0 < len(calls) < 20


def test_fp16_run_resumes_with_another_speedup(demo_cache, tiny_settings, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer.Trainer, "_validate", interrupt)
        sartrain.fit(demo_cache, "run", **tiny_settings, epochs=6, validations=1, precision="fp16", speedup="none")
    run = sartrain.fit(out="run", resume=True, speedup="graphs")
    assert read_record(run.folder).settings.speedup == "graphs" and run.log()[-2]["loss"] < run.log()[0]["loss"]
