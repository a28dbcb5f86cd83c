"""One optimiser step, and the state that it changes."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sartrain.config.settings import Settings
from sartrain.data.loader import PackedBatch, render_batch
from sartrain.models.detector import Detector
from sartrain.structures.batch import Batch, slice_batch
from sartrain.training.muon import Muon, is_matrix
from sartrain.utils.devices import select_dtype, training_autocast
from sartrain.utils.distributed import get_world_size

INITIAL_LOSS_SCALE = 2.0**10  # keeps fp16 gradients from underflowing; it then adapts


def _group_parameters(parameters: dict[str, nn.Parameter], settings: Settings) -> list[dict[str, Any]]:
    """Return parameter groups by learning rate factor and weight decay."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        is_pretrained = name.startswith(("backbone.body.", "backbone.stems."))
        factor = settings.backbone_rate if is_pretrained else 1
        decay = settings.weight_decay if parameter.ndim > 1 else 0.0  # biases and norms have none
        groups.setdefault((factor, decay), []).append(parameter)
    return [
        {"params": members, "rate_factor": factor, "weight_decay": decay, "lr": members[0].new_zeros(())}
        for (factor, decay), members in groups.items()
    ]


def _create_optimizers(model: Detector, settings: Settings) -> dict[str, torch.optim.Optimizer]:
    """Return the optimisers by checkpoint name. Their state is allocated at once, so a CUDA graph can capture it."""
    parameters = dict(model.named_parameters())
    optimizers: dict[str, torch.optim.Optimizer] = {}
    device = next(model.parameters()).device
    fused = device.type in ("cpu", "cuda")
    if settings.optimizer == "muon":
        matrices = [f"{name}.weight" for name, layer in model.named_modules() if is_matrix(layer)]
        optimizers["muon"] = Muon(_group_parameters({name: parameters.pop(name) for name in matrices}, settings))
    groups = _group_parameters(parameters, settings)
    if settings.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=settings.momentum, fused=fused)
        optimizer.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in parameters.values()})
        return {"optimizer": optimizer}
    adamw = torch.optim.AdamW(groups, betas=(settings.momentum, 0.999), fused=fused, capturable=device.type == "cuda")
    for parameter in parameters.values():
        moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        adamw.state[parameter] = {"step": torch.zeros((), device=device if fused else "cpu"), **moments}
    return optimizers | {"optimizer": adamw}


def _share_gradient_memory(model: nn.Module) -> Tensor:
    """Make every gradient a view of one tensor, which is zeroed, averaged and clipped in one call each."""
    parameters = list(model.parameters())
    sizes = [math.ceil(parameter.numel() / 16) * 16 for parameter in parameters]  # keeps each view aligned
    flat = parameters[0].new_zeros(sum(sizes))
    for parameter, memory in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = memory.as_strided(parameter.shape, parameter.stride())
    return flat


def _list_float_tensors(model: nn.Module) -> list[Tensor]:
    return [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]


class TrainStep:
    """Trains `model`, and keeps the average of its recent weights.

    Neither `backward` nor `update` reads a value on the host, so each can be replayed as a CUDA graph.
    """

    def __init__(self, model: Detector, settings: Settings) -> None:
        self.model, self.settings, self.micro_batches = model.train(), settings, settings.micro_batches
        self.device = next(model.parameters()).device
        if settings.frozen_head_norm:
            for name, layer in model.named_modules():
                if isinstance(layer, nn.BatchNorm2d) and not name.startswith("backbone.body."):
                    layer.eval()
        self.averaged = copy.deepcopy(model).eval()  # the weights that are validated and saved
        self.optimizers = _create_optimizers(model, settings)
        is_fp16 = select_dtype(self.device, settings.precision) == torch.float16
        self.scaler = torch.amp.GradScaler(self.device.type, INITIAL_LOSS_SCALE, enabled=is_fp16)
        self.gradients = _share_gradient_memory(model)
        self.fast_backward: Callable[..., dict[str, Tensor]] | None = None  # both from `apply_speedup`
        self.fast_update: Callable[[], Tensor] | None = None
        self._learning_rate, self._average_weight = self.gradients.new_zeros(()), self.gradients.new_ones(())
        self._averages, self._weights = _list_float_tensors(self.averaged), _list_float_tensors(model)

    def backward(self, batch: Batch | PackedBatch, dense: Callable | None = None) -> dict[str, Tensor]:
        """Leave the batch's mean gradient in the parameters. `dense` replaces the model's `forward`."""
        self.gradients.zero_()
        rendered, micro_losses = render_batch(batch), []
        size = len(rendered[0].image) // self.micro_batches
        for index in range(self.micro_batches):
            inputs, targets = slice_batch(rendered, slice(index * size, (index + 1) * size))
            with training_autocast(self.device, self.settings.precision):
                losses = self.model.losses((dense or self.model)(inputs), inputs.image, targets)
            values = torch.stack(list(losses.values())) / self.micro_batches
            self.scaler.scale(values.sum()).backward()
            micro_losses.append(values.detach())
        return dict(zip(losses, torch.stack(micro_losses).sum(dim=0), strict=True))

    @torch.no_grad()
    def update(self) -> Tensor:
        """Clip the gradients, apply them, and average the weights. Return the gradients' norm before clipping."""
        for optimizer in self.optimizers.values():
            self.scaler.unscale_(optimizer)
        norm, learning_rate = self.gradients.dot(self.gradients).sqrt(), self._learning_rate
        if self.settings.clip_norm:
            self.gradients *= (self.settings.clip_norm / norm).clamp(max=1)
        if self.scaler.is_enabled():  # after an overflow, the step has no gradient and a rate of 0
            self.gradients.masked_fill_(~norm.isfinite(), 0)
            norm, learning_rate = norm.nan_to_num(0, 0), learning_rate * norm.isfinite()
        for optimizer in self.optimizers.values():
            for group in optimizer.param_groups:
                torch.mul(learning_rate, group["rate_factor"], out=group["lr"])
            optimizer.step()
        self.scaler.update()
        torch._foreach_mul_(self._averages, 1 - self._average_weight)
        torch._foreach_add_(self._averages, torch._foreach_mul(self._weights, self._average_weight))
        return norm

    def __call__(
        self, batch: Batch | PackedBatch, learning_rate: float, average_weight: float = 1
    ) -> dict[str, Tensor]:
        """Take one step. Return the losses and the gradient's norm, on the device and valid until the next step."""
        losses = (self.fast_backward or self.backward)(batch)
        if get_world_size() > 1:
            dist.all_reduce(self.gradients.div_(get_world_size()))
        self._learning_rate.fill_(learning_rate)
        self._average_weight.fill_(average_weight)
        return losses | {"gradient_norm": (self.fast_update or self.update)()}

    @contextmanager
    def preserve_state(self) -> Iterator[None]:
        """Undo the steps that are taken inside it."""
        state = {name: tensor.to("cpu", copy=True) for name, tensor in self.get_state().items()}
        try:
            yield
        finally:
            self.load_state(state)

    def _get_tensors(self) -> dict[str, Tensor]:
        tensors = self.model.state_dict(prefix="model/") | self.averaged.state_dict(prefix="averaged/")
        for prefix, optimizer in self.optimizers.items():
            for index, moments in optimizer.state_dict()["state"].items():
                tensors |= {f"{prefix}/{index}/{name}": value for name, value in moments.items()}
        return tensors

    def get_state(self) -> dict[str, Tensor]:
        scale = {"loss_scale": torch.tensor(self.scaler.get_scale())} if self.scaler.is_enabled() else {}
        return self._get_tensors() | scale

    def load_state(self, state: dict[str, Tensor]) -> None:
        """Copy `state` in place: captured graphs hold the tensors' addresses."""
        for name, tensor in self._get_tensors().items():
            tensor.copy_(state[name])
        if "loss_scale" in state:
            self.scaler.load_state_dict(self.scaler.state_dict() | {"scale": float(state["loss_scale"])})
