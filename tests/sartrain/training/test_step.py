import contextlib
import copy

import pytest
import torch

from sartrain.training.schedule import Schedule
from sartrain.training.step import TrainStep
from tests.sartrain.support import create_batch, create_settings, create_test_detector


@pytest.mark.parametrize("norm_fraction", [0.1, 10])
def test_gradients_are_clipped_as_by_torch(norm_fraction):
    unclipped = TrainStep(create_test_detector(), create_settings(clip_norm=None))
    unclipped.backward(create_batch())
    max_norm = norm_fraction * unclipped.gradients.norm().item()
    torch.nn.utils.clip_grad_norm_(unclipped.model.parameters(), max_norm)
    clipping = TrainStep(create_test_detector(), create_settings(clip_norm=max_norm))
    clipping(create_batch(), 1e-4)
    torch.testing.assert_close(clipping.gradients, unclipped.gradients, rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize(("averaging", "step", "expected_weight"), [(0.1, 90, 1 / 10), (0.1, 20, 1 / 4), (0, 90, 1)])
def test_saved_weights_are_an_exponential_moving_average(averaging, step, expected_weight):
    train_step = TrainStep(create_test_detector(), create_settings(averaging=averaging))
    before = copy.deepcopy(train_step.averaged.state_dict())
    train_step(create_batch(), 1e-3, Schedule(train_step.settings, [(0, 100)]).get_average_weight(step))
    for name, latest in train_step.model.state_dict().items():
        if latest.is_floating_point():
            torch.testing.assert_close(
                train_step.averaged.state_dict()[name], before[name].lerp(latest, expected_weight)
            )


@pytest.mark.parametrize("micro_batches", [2, 4])
def test_accumulated_gradients_equal_those_of_the_whole_batch(micro_batches):
    whole, accumulating = (
        TrainStep(create_test_detector(), create_settings(micro_batches=count)) for count in (1, micro_batches)
    )
    losses = []
    for train_step in (whole, accumulating):
        train_step.model.eval()  # batch norm takes its statistics from each micro-batch
        losses.append(train_step.backward(create_batch((3, 0, 1, 5))))
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(accumulating.gradients, whole.gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_updates_equal_torch_optimizer_with_lazy_state_and_a_float_rate(name):
    train_step = TrainStep(create_test_detector(), create_settings(optimizer=name, clip_norm=None, weight_decay=0))
    reference = create_test_detector()
    options = {"momentum": 0.9} if name == "sgd" else {"weight_decay": 0}
    optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[name](reference.parameters(), 1e-3, **options)
    for seed in range(3):
        train_step(create_batch(seed=seed), 1e-3)
        for parameter, source in zip(reference.parameters(), train_step.model.parameters(), strict=True):
            parameter.grad = source.grad.clone()
        optimizer.step()
    torch.testing.assert_close(list(train_step.model.parameters()), list(reference.parameters()))


def test_fp16_overflow_skips_the_step_and_the_loss_scale_is_saved(monkeypatch):
    # Computing in fp16 is slow on a CPU.
    monkeypatch.setattr("sartrain.training.step.training_autocast", lambda *_: contextlib.nullcontext())
    train_step, (inputs, targets) = TrainStep(create_test_detector(), create_settings(precision="fp16")), create_batch()
    weight = train_step.model.refiner.offsets.weight
    before, hook = weight.clone(), weight.register_hook(lambda gradient: gradient * torch.inf)
    assert train_step((inputs, targets), 1e-4)["gradient_norm"] == 0 and torch.equal(weight, before)
    hook.remove()
    fp32_norm = TrainStep(create_test_detector(), create_settings())((inputs, targets), 1e-4)["gradient_norm"]
    assert train_step((inputs, targets), 1e-4)["gradient_norm"].item() == pytest.approx(fp32_norm.item(), rel=1e-3)
    resumed = TrainStep(create_test_detector(), create_settings(precision="fp16"))
    resumed.load_state(train_step.get_state())
    assert not torch.equal(weight, before) and resumed.scaler.get_scale() == 512
