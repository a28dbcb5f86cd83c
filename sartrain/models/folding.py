"""Optimisation of a detector for inference."""

import copy
from collections.abc import Iterator
from itertools import pairwise
from typing import TypeVar

from timm.layers import BatchNormAct2d
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from sartrain.models.detector import Detector
from sartrain.utils.devices import select_dtype

Model = TypeVar("Model", bound=Detector)
_NUMBERED_PAIRS = [("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3")]
# In these classes of timm, a norm takes a convolution's output, and nothing else does.
CONV_NORM_PAIRS = {
    "BasicBlock": _NUMBERED_PAIRS,
    "Bottleneck": _NUMBERED_PAIRS,
    "ConvBnAct": [("conv", "bn1")],
    "ConvNormAct": [("conv", "bn")],
    "MobileNetV3Features": [("conv_stem", "bn1")],
    "FeatureListNet": [("conv1", "bn1"), ("conv_stem", "bn1")],
}


def _list_layer_pairs(module: nn.Module) -> Iterator[tuple[str, str]]:
    if type(module) is nn.Sequential:
        yield from pairwise(name for name, _ in module.named_children())
    elif type(module).__module__.startswith("timm."):
        yield from CONV_NORM_PAIRS.get(type(module).__name__, [])


def optimize_for_inference(model: Model, precision: str) -> Model:
    """Return a copy with batch norms folded into convolutions, and weights in the compute dtype."""
    model = copy.deepcopy(model).eval().requires_grad_(False)
    for module in list(model.modules()):
        for conv_name, norm_name in list(_list_layer_pairs(module)):
            conv, norm = getattr(module, conv_name, None), getattr(module, norm_name, None)
            if type(conv) is nn.Conv2d and (type(norm) is nn.BatchNorm2d or type(norm) is BatchNormAct2d):
                setattr(module, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(module, norm_name, getattr(norm, "act", nn.Identity()))
    device = next(model.parameters()).device
    for module in model.modules():
        if type(module) in (nn.Conv2d, nn.Linear):
            module.to(select_dtype(device, precision))
    return model.move_to_device(device)
