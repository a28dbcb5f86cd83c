"""`sarconv` or any timm model with stages as a backbone, with attention and filter features attached."""

import logging
import os
import textwrap
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn

from sarprep import UserError
from sarprep.features.registry import FEATURES
from sartrain.config.settings import Fitted, Settings
from sartrain.models import sarconv
from sartrain.models.attention import create_attention
from sartrain.models.feature_stem import FeatureStem, Normalize
from sartrain.models.output_hooks import insert_output_hooks
from sartrain.structures.batch import Inputs

PROBE_SIDE = 64
BRANCH_ENDS = ("bn3", "bn2", "drop_path")  # what timm calls the last layer before a block's shortcut joins


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _create_body(settings: Settings, band_count: int) -> Any:
    name, weights = settings.backbone, settings.weights
    if name == sarconv.NAME:
        if weights != "none":
            raise UserError(
                f"The backbone {name} has no pretrained weights. Omit --weights, or name a timm --backbone."
            )
        return sarconv.SarConv(band_count)
    if not timm.is_model(name):
        raise UserError(f"timm has no model {name!r}. `timm.list_models()` names them all.")
    options: dict[str, Any] = {}
    if name.startswith("cspdarknet53") and settings.mish:
        options["act_layer"] = "mish"
    if name.startswith(("swin_", "swinv2_")):
        options["strict_img_size"] = False
    if weights not in ("imagenet", "none"):
        if not os.path.isfile(weights):
            raise UserError(f"There is no file {weights}. --weights takes imagenet, none, or a file of timm weights.")
        options["pretrained_cfg_overlay"] = {"file": weights}

    def create_model(pretrained: bool) -> Any:
        return timm.create_model(name, pretrained, features_only=True, in_chans=band_count, **options)

    # timm warns of the classifier's weights, which a backbone does not use.
    logger = logging.getLogger("timm.models._builder")
    logger.addFilter(_is_error)
    try:
        return create_model(weights != "none")
    except Exception as error:  # the hub, HTTP and file readers share no base class
        reason = textwrap.shorten(str(error), 140)
        raise UserError(
            f"Cannot create the backbone {name} with the weights {weights!r} ({reason}). Give a downloaded file "
            "with --weights FILE, choose another --backbone, or train from scratch with --weights none."
        ) from None
    finally:
        logger.removeFilter(_is_error)


def _find_branch_ends(module: nn.Module, name: str) -> list[str]:
    """Return the name of the layer that ends the residual branch of each block."""
    for end in BRANCH_ENDS:
        if isinstance(getattr(module, end, None), nn.Module):
            return [f"{name}.{end}"]
    return [end for child, layer in module.named_children() for end in _find_branch_ends(layer, f"{name}.{child}")]


def _probe_channels(body: nn.Module, backbone: str, band_count: int) -> tuple[dict[str, int], list[Tensor]]:
    """Return each layer's output channel count by name, in execution order, and the stages' outputs."""
    channels: dict[str, int] = {}

    def record_channels(name: str, _module: nn.Module, _arguments: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            channels[name] = output.shape[1]

    hooks = [module.register_forward_hook(partial(record_channels, name)) for name, module in body.named_modules()]
    try:
        with torch.no_grad():
            return channels, body.eval()(torch.zeros(1, band_count, PROBE_SIDE, PROBE_SIDE))
    except (AssertionError, RuntimeError):
        raise UserError(f"{backbone} requires a fixed image size. Choose another --backbone.") from None
    finally:
        body.train()
        for hook in hooks:
            hook.remove()


class Backbone(nn.Module):
    """Maps `Inputs` to a feature map for each of `strides`, with `channels` channels."""

    def __init__(self, settings: Settings, fitted: Fitted, strides: Sequence[int]) -> None:
        super().__init__()
        self.band_count = len(fitted.normalisation["image"][0])
        self.body, self.frozen_norm = _create_body(settings, self.band_count), settings.frozen_norm
        self.normalise = nn.ModuleDict(
            {name: Normalize(*fitted.normalisation[name]) for name in ("image", *settings.features)}
        )
        channels, maps = _probe_channels(self.body, settings.backbone, self.band_count)
        self._is_channels_last = getattr(self.body, "output_fmt", None) == "NHWC"  # as in Swin
        maps = [self._convert_to_channels_first(level) for level in maps]
        stages = {stride: index for index, stride in enumerate(self.body.feature_info.reduction())}

        def get_stage_index(stride: int) -> int:
            if stride not in stages or maps[stages[stride]].shape[2:] != (PROBE_SIDE // stride,) * 2:
                raise UserError(
                    f"{settings.backbone} has no stage of stride {stride}. Choose another --backbone or stride."
                )
            return stages[stride]

        self._stage_indices = [get_stage_index(stride) for stride in strides]
        self.channels = [maps[level].shape[1] for level in self._stage_indices]

        convolutions = [name for name in channels if isinstance(self.body.get_submodule(name), nn.Conv2d)]
        self._first_conv_name = convolutions[0]
        self._gated_layers: list[str] = []
        if settings.attention != "none" and settings.attention_at == "block":
            self._gated_layers = self._find_block_ends(settings.backbone, channels) or convolutions
        elif settings.attention != "none" and settings.attention_at != "block":
            end = self.body.feature_info.module_name()[get_stage_index(settings.attention_at)]
            self._gated_layers = [end if end in channels else end.replace(".", "_", 1)]  # timm may have flattened it
            channels[self._gated_layers[0]] = maps[get_stage_index(settings.attention_at)].shape[1]
        # Runs of one seed then have equal initial weights in all other layers, which allows paired comparisons.
        with torch.random.fork_rng(devices=[]):
            self.gates = nn.ModuleList(create_attention(settings, channels[name]) for name in self._gated_layers)
        first = self.body.get_submodule(self._first_conv_name)
        self.stems = nn.ModuleDict({name: FeatureStem(first, FEATURES[name]) for name in settings.features})
        if self.stems or self.gates:
            self.body = insert_output_hooks(
                self.body, [*self._gated_layers, self._first_conv_name] if self.stems else self._gated_layers
            )

    def _find_block_ends(self, backbone: str, channels: dict[str, int]) -> list[str]:
        if self._is_channels_last:
            raise UserError(f"{backbone} takes attention between its stages. Give --attention-at a stride.")
        ends = [end for name, child in self.body.named_children() for end in _find_branch_ends(child, name)]
        return [end for end in ends if end in channels]

    def _convert_to_channels_first(self, level: Tensor) -> Tensor:
        return level.permute(0, 3, 1, 2) if self._is_channels_last else level

    def _apply_gate(self, layer: str, output: Tensor, prior: Tensor | None) -> Tensor:
        gate = self.gates[self._gated_layers.index(layer)]
        if self._is_channels_last and layer != self._first_conv_name:
            return gate(self._convert_to_channels_first(output), prior).permute(0, 2, 3, 1)
        return gate(output, prior)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen_norm:
            for module in self.body.modules():
                if isinstance(module, nn.BatchNorm2d):
                    module.eval()
        return self

    def forward(self, inputs: Inputs) -> list[Tensor]:
        def hook(layer: str, output: Tensor) -> Tensor:
            if layer == self._first_conv_name:
                for name, stem in self.stems.items():
                    output = output + stem(self.normalise[name](inputs.features[name]))
            if layer in self._gated_layers:
                output = self._apply_gate(layer, output, inputs.prior)
            return output

        image = self.normalise["image"](inputs.image).to(memory_format=torch.channels_last)
        maps = self.body(image, hook) if self.stems or self.gates else self.body(image)
        return [self._convert_to_channels_first(maps[level]) for level in self._stage_indices]
