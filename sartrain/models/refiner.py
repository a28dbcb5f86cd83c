"""sarnet's second stage: it predicts the box, class and score of one candidate from a chip of pixels around it.

A chip has the same size whatever the candidate's size and shape, so a small ship is magnified and a long one
fits entirely.
"""

import torch
from torch import Tensor, nn
from torchvision.ops import roi_align

from sartrain.models.box_conventions import select_convention
from sartrain.models.feature_stem import Normalize
from sartrain.models.layers import RESIDUAL_SCALE, create_conv_block, initialize_layer, mark_class_rows
from sartrain.ops import oriented
from sartrain.ops.boxes import compute_centres, compute_sizes, convert_cxcywh_to_xyxy, sanitize_rois

HIDDEN_WIDTH = 256
OFFSET_SCALE = 0.25  # of half a window, for each unit of output
TYPICAL_HALF_WINDOW = 24  # pixels
# (N, 4) boxes, (N, C) logits, and (N, 7) outputs for `Gaussians.decode`, which are zeros without oriented boxes.
RefinerOutputs = tuple[Tensor, Tensor, Tensor]


def compute_half_window_sizes(boxes: Tensor) -> Tensor:
    """Return half the width and height of each box's window, which contains the object even if the box is loose."""
    return (1.45 * compute_sizes(boxes) + 0.15 * compute_sizes(boxes).amax(dim=-1, keepdim=True) + 8) / 2


def compute_chip_windows(boxes: Tensor) -> Tensor:
    return convert_cxcywh_to_xyxy(compute_centres(boxes), 2 * compute_half_window_sizes(boxes))


def extract_chips(image: Tensor, boxes: Tensor, image_indices: Tensor, side: int) -> Tensor:
    """Return (N, bands, side, side) chips around (N, 4) `boxes`, from the images of the batch at `image_indices`.

    Where a window is larger than the chip, its pixels are averaged.
    """
    regions = torch.cat([image_indices[:, None].to(boxes.dtype), sanitize_rois(compute_chip_windows(boxes))], dim=1)
    return roi_align(image, regions, [side, side], aligned=True)


def _scale_offsets(outputs: Tensor, boxes: Tensor) -> Tensor:
    return outputs.float() * OFFSET_SCALE * compute_half_window_sizes(boxes).repeat(1, 2)


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        norm = nn.BatchNorm2d(width)
        nn.init.constant_(norm.weight, RESIDUAL_SCALE)
        self.branch = nn.Sequential(
            create_conv_block(width, width), nn.Conv2d(width, width, 3, padding=1, bias=False), norm
        )

    def forward(self, features: Tensor) -> Tensor:
        return (features + self.branch(features)).relu_()


class Refiner(nn.Module):
    """It trains from scratch: in equal time that gives tighter boxes than ImageNet networks do."""

    def __init__(
        self,
        width: int,
        chip_size: int,
        class_count: int,
        normalisation: tuple[list[float], list[float]],
        is_oriented: bool,
        convention_count: int,
    ) -> None:
        super().__init__()
        self.chip_size, self.normalise = chip_size, Normalize(*normalisation)
        self.body = nn.Sequential(
            create_conv_block(len(normalisation[0]), width // 2, 5, 2),
            create_conv_block(width // 2, width, 3, 2),
            _ResidualBlock(width),
            create_conv_block(width, 2 * width, 3, 2),
            _ResidualBlock(2 * width),
            create_conv_block(2 * width, 3 * width, 3, 2),
            create_conv_block(3 * width, 3 * width),
            create_conv_block(3 * width, 96, 1),
        )
        self.from_chip = nn.Linear(96 * (chip_size // 16) ** 2, HIDDEN_WIDTH)
        self.from_scale = nn.Linear(2, HIDDEN_WIDTH)
        self.hidden = nn.Linear(HIDDEN_WIDTH, HIDDEN_WIDTH)
        self.scores = mark_class_rows(initialize_layer(nn.Linear(HIDDEN_WIDTH, class_count), 0.002))
        self.offsets = initialize_layer(nn.Linear(HIDDEN_WIDTH, 4), 0.002)
        self.oriented = initialize_layer(nn.Linear(HIDDEN_WIDTH, oriented.OUTPUT_COUNT), 0.002) if is_oriented else None
        self.convention_offsets = None
        if convention_count > 1:
            self.convention_offsets = initialize_layer(nn.Linear(HIDDEN_WIDTH, 4 * (convention_count - 1)), 0)

    def compute_features(self, chips: Tensor, boxes: Tensor) -> Tensor:
        """Return (N, HIDDEN_WIDTH) features. The scale is an input, since label offsets are absolute, in pixels."""
        maps = self.body(self.normalise(chips).to(memory_format=torch.channels_last))
        scale = (compute_half_window_sizes(boxes) / TYPICAL_HALF_WINDOW).log()
        return self.hidden((self.from_chip(maps.flatten(1)) + self.from_scale(scale)).relu()).relu()

    def _apply_heads(self, features: Tensor, boxes: Tensor) -> RefinerOutputs:
        """Return the offsets of the boxes' sides, the logits, and the oriented outputs."""
        offsets = _scale_offsets(self.offsets(features), boxes)
        oriented_outputs = self.oriented(features) if self.oriented else torch.zeros_like(offsets)
        return offsets, self.scores(features).float(), oriented_outputs.float()

    def forward(self, image: Tensor, boxes: Tensor, image_indices: Tensor) -> RefinerOutputs:
        """Refine `boxes` in the first box convention. The arguments are those of `extract_chips`."""
        return self.refine_in_conventions(image, boxes, image_indices, None)[0]

    def refine_in_conventions(
        self, image: Tensor, boxes: Tensor, image_indices: Tensor, datasets: Tensor | None
    ) -> tuple[RefinerOutputs, Tensor]:
        """Return the result of `forward`, and its boxes converted to the conventions of (N,) `datasets`."""
        features = self.compute_features(extract_chips(image, boxes, image_indices, self.chip_size), boxes)
        offsets, logits, oriented_outputs = self._apply_heads(features, boxes)
        refined_boxes = converted_boxes = boxes + offsets
        if self.convention_offsets and datasets is not None:
            corrections = select_convention(self.convention_offsets(features).unflatten(1, (-1, 4)), datasets)
            converted_boxes = refined_boxes + _scale_offsets(corrections, boxes)
        return (refined_boxes, logits, oriented_outputs), converted_boxes

    def refine_mirrored(
        self, image: Tensor, boxes: Tensor, image_indices: Tensor, label_shift: float
    ) -> RefinerOutputs:
        """Return the result of `forward` from horizontally flipped chips, whose errors are partly independent.

        `label_shift` is the labels' offset to the right of their objects, which the flip must not reverse.
        """
        shifted_boxes = boxes - boxes.new_tensor([2 * label_shift, 0, 2 * label_shift, 0])
        chips = extract_chips(image, shifted_boxes, image_indices, self.chip_size).flip(3)
        offsets, logits, oriented_outputs = self._apply_heads(self.compute_features(chips, boxes), boxes)
        left, top, right, bottom = offsets.unbind(1)
        if self.oriented:
            oriented_outputs = oriented_outputs * boxes.new_tensor(oriented.MIRROR_SIGNS)
        return boxes + torch.stack([-right, top, -left, bottom], dim=1), logits, oriented_outputs
