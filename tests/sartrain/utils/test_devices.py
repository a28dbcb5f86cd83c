import pytest
import torch

from sarprep import UserError
from sarprep.features import devices as hardware
from sartrain.utils import devices

CUDA = torch.device("cuda")


@pytest.mark.parametrize(
    ("name", "capability", "expected"),
    [("A100", (8, 0), torch.bfloat16), ("Tesla T4", (7, 5), torch.float16), ("Tesla P100", (6, 0), torch.float32)],
)
def test_auto_precision_selects_the_fastest_dtype_of_each_gpu(name, capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: capability >= (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    assert devices.select_dtype(CUDA, "auto") == expected


def test_gpu_without_kernels_falls_back_to_mps_or_the_cpu(monkeypatch, caplog):
    def create_ones(count, device):
        if device == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return torch.zeros(count)

    monkeypatch.setattr(torch, "ones", create_ones)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [hardware._find_default_device.__wrapped__(allow_mps) for allow_mps in (False, True)] == ["cpu", "mps"]
    assert "no kernel image" in caplog.text
    with pytest.raises(UserError, match="no kernel image"):
        hardware.select_device("cuda")


def test_out_of_memory_becomes_a_user_error():
    with pytest.raises(UserError, match=r"not enough memory\. Use less"), devices.translate_memory_error("Use less."):
        torch.empty(2**55)
    with pytest.raises(RuntimeError, match="shape"), devices.translate_memory_error(""):
        torch.empty(3).view(2)


def test_bf16_autocast_on_cpu_trains_depthwise_convolutions_in_fp32():
    torch.manual_seed(0)
    inputs = torch.randn(2, 16, 12, 12).bfloat16()
    depthwise, dense = torch.nn.Conv2d(16, 16, 5, 2, groups=16), torch.nn.Conv2d(16, 16, 5, 2)
    with devices.training_autocast(torch.device("cpu"), "bf16"):
        outputs = depthwise(inputs), dense(inputs)
    assert [output.dtype for output in outputs] == [torch.bfloat16] * 2
    for layer, output, is_exact in zip((depthwise, dense), outputs, (True, False), strict=True):
        in_fp32 = layer(inputs.float())
        gradients = (torch.autograd.grad(result.sum(), layer.weight)[0] for result in (output, in_fp32))
        assert torch.equal(*gradients) == is_exact
