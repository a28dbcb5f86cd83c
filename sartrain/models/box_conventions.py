"""Training on datasets whose annotators draw upright boxes differently.

A model predicts in the first convention of `Fitted.box_conventions`. For each other one, it learns a correction that
is applied to its boxes only in the loss. A box that is derived from an oriented label follows no convention, so it
only bounds the error.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sartrain.ops.boxes import compute_sizes

DERIVED_BOX_IOU = 0.88  # the median on SSDD between a box derived from the oriented label and the upright label
DERIVED_BOX_TOLERANCE = 0.3  # the GIoU loss up to which a prediction agrees with a derived box
MARGIN_SCALE_PX, MARGIN_SCALE_FRACTION = 4, 0.1  # of a side's shift, for each unit of the parameters


def select_convention(corrections: Tensor, datasets: Tensor) -> Tensor:
    """Return the row of (..., conventions - 1, n) `corrections` for each of (...) `datasets`; zeros for dataset 0."""
    is_selected = datasets[..., None] == torch.arange(1, corrections.shape[-2] + 1, device=datasets.device)
    return (corrections * is_selected[..., None]).sum(dim=-2)


class BoxMargins(nn.Module):
    """Converts boxes from the first convention to others: each side moves by a constant and a fraction of the size."""

    def __init__(self, convention_count: int) -> None:
        super().__init__()
        self.margins = nn.Parameter(torch.zeros((convention_count - 1) * 8))  # flat, so that Muon does not take it

    def forward(self, boxes: Tensor, datasets: Tensor) -> Tensor:
        constant, fraction = select_convention(self.margins.view(-1, 8), datasets).split(4, dim=-1)
        sizes = compute_sizes(boxes).detach()
        return boxes + MARGIN_SCALE_PX * constant + MARGIN_SCALE_FRACTION * fraction * torch.cat([sizes, sizes], -1)


def relax_derived_box_loss(giou_loss: Tensor, has_box: Tensor | None) -> Tensor:
    """Return `giou_loss`, with no gradient within `DERIVED_BOX_TOLERANCE` of a derived box."""
    if has_box is None:
        return giou_loss
    return torch.where(has_box, giou_loss, functional.relu(giou_loss - DERIVED_BOX_TOLERANCE))


def compute_box_quality(iou: Tensor, has_box: Tensor | None) -> Tensor:
    """Return the score targets for `iou`. A correct box has only `DERIVED_BOX_IOU` with a derived one."""
    return iou if has_box is None else torch.where(has_box, iou, (iou / DERIVED_BOX_IOU).clamp(max=1))
