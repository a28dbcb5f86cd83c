import weakref

import torch

from sartrain.training import speedups
from sartrain.training.step import TrainStep
from tests.sartrain.support import create_batch, create_settings, create_test_detector

CUDA = torch.device("cuda")


class Activations:
    """A stub for the memory of a failed step."""


def test_failing_or_mismatching_speedup_falls_back_and_preserves_state(monkeypatch, caplog):
    train_step, batches, references = (
        TrainStep(create_test_detector(), create_settings()),
        [create_batch(seed=seed) for seed in (0, 1)],
        [],
    )
    before = {name: tensor.clone() for name, tensor in train_step.get_state().items()}

    def raise_error(*_):
        activations = Activations()
        references.append(weakref.ref(activations))
        raise RuntimeError("no compiler\nand more")

    def negate_gradients(*arguments):
        assert references[0]() is None
        losses = train_step.backward(*arguments)
        train_step.gradients.neg_()
        return losses

    candidates = {"fails": raise_error, "stale": lambda *_: train_step.backward(batches[0]), "wrong": negate_gradients}
    monkeypatch.setattr(speedups, "_create_backward", lambda name, _: candidates.get(name, train_step.backward))
    assert speedups.apply_speedup(train_step, list(candidates), batches) == "none" and train_step.fast_backward is None
    messages = caplog.messages
    assert len(messages) == 3 and messages[0].endswith("no compiler") and "gradients differ" in messages[2]
    assert speedups.apply_speedup(train_step, ["fails", "right"], batches) == "right"
    torch.testing.assert_close(train_step.get_state(), before, atol=0, rtol=0)


def test_auto_compiles_only_long_runs_and_only_with_triton_and_a_compiler(monkeypatch):
    def list_speedups(steps, device=CUDA, fixed_shapes=True):
        return speedups.list_speedups(create_settings(), steps, device, fixed_shapes)

    monkeypatch.setattr(speedups.importlib.util, "find_spec", lambda name: object())
    monkeypatch.setattr(speedups.shutil, "which", lambda name: name)
    assert (list_speedups(10), list_speedups(10**7)) == (["graphs"], ["compile", "graphs"])
    assert list_speedups(10**7, torch.device("cpu")) == list_speedups(10, fixed_shapes=False) == []
    monkeypatch.setattr(speedups.shutil, "which", lambda name: None)
    assert list_speedups(10**7) == ["graphs"]
