"""The Muon optimiser (Jordan et al., 2024): momentum, with each weight matrix's update made nearly orthogonal.

`torch.optim.Muon` rejects convolution weights and computes in bf16, which is very slow on a CPU without it.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
ITERATIONS = 5
UPDATE_RMS = 0.4  # at a rate of 1; AdamW's is about half of this
MIN_CHANNELS = 16


def is_matrix(layer: nn.Module) -> bool:
    """Return whether `layer` maps many inputs to many hidden outputs. AdamW optimises the other layers."""
    if not isinstance(layer, nn.Conv2d | nn.Linear) or hasattr(layer, "background_rows"):
        return False
    return min(layer.weight.shape[:2]) >= MIN_CHANNELS


def _compute_inverse_roots(grams: Tensor) -> Tensor:
    """Return about `grams` to the power -1/2, by Newton-Schulz iterations. Their traces are at most 1."""
    a, b, c = NEWTON_SCHULZ

    def compute_factor(grams: Tensor) -> Tensor:
        polynomial = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        return polynomial

    product = factor = compute_factor(grams)
    for _ in range(ITERATIONS - 1):
        grams = factor @ grams @ factor
        factor = compute_factor(grams)
        product = factor @ product
    return product


def orthogonalize_matrices(stacks: Sequence[Tensor]) -> list[Tensor]:
    """Return (N, rows, columns) `stacks` with their singular values near 1.

    They share their shorter side, so one iteration on their Gram matrices serves all of them.
    """
    grams = torch.cat([stack.mT @ stack if stack.shape[1] > stack.shape[2] else stack @ stack.mT for stack in stacks])
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(dim=1)[:, None, None] + 1e-24
    roots = (_compute_inverse_roots(grams / squared_norms) * squared_norms.rsqrt()).split(list(map(len, stacks)))
    return [
        stack @ root.mT if stack.shape[1] > stack.shape[2] else root @ stack
        for stack, root in zip(stacks, roots, strict=True)
    ]


def _view_as_matrix(weight: Tensor) -> Tensor:
    """The order of the columns does not matter, so a channels-last weight needs no copy."""
    return weight.as_strided((len(weight), weight[0].numel()), (weight[0].numel(), 1))


class Muon(torch.optim.Optimizer):
    """Each group's `lr` is a tensor on the parameters' device, so that a CUDA graph can replay a step."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"weight_decay": 0.0})
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        by_side: dict[int, dict[Any, list[tuple[Tensor, Tensor]]]] = defaultdict(lambda: defaultdict(list))
        for index, group in enumerate(self.param_groups):
            parameters = group["params"]
            gradients, momenta = [p.grad for p in parameters], [self.state[p]["momentum"] for p in parameters]
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
            for parameter, direction in zip(parameters, torch._foreach_lerp(gradients, momenta, MOMENTUM), strict=True):
                matrix = _view_as_matrix(parameter)
                by_side[min(matrix.shape)][index, matrix.shape].append((matrix, _view_as_matrix(direction)))
        for by_shape in by_side.values():
            stacks = [torch.stack([direction for _, direction in pairs]) for pairs in by_shape.values()]
            for ((index, shape), pairs), updates in zip(by_shape.items(), orthogonalize_matrices(stacks), strict=True):
                updates *= self.param_groups[index]["lr"]
                matrices = [matrix for matrix, _ in pairs]
                torch._foreach_sub_(matrices, updates.unbind(), alpha=UPDATE_RMS * max(shape) ** 0.5)
