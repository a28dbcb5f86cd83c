"""sarnet's prediction: from the finder's candidates, through the refiner, to detections.

The ONNX graph is exported from these functions. Only `_apply_to_rows` and NMS have data-dependent shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from sartrain.models.refiner import Refiner, compute_chip_windows, extract_chips
from sartrain.ops.boxes import clip_boxes, enforce_min_size
from sartrain.ops.nms import select_detections
from sartrain.ops.oriented import Gaussians, align_to_bright_pixels
from sartrain.structures.batch import Inputs
from sartrain.structures.instances import Instances
from sartrain.utils.shapes import round_up_to_power_of_two

MIN_CANDIDATE_SCORE = 0.08  # the finder's minimum score of a candidate
SECOND_PASS_SCORE = 0.2  # the refiner's minimum score for a second pass
MAX_CPU_CHIPS, MAX_GPU_CHIPS = 256, 1024  # in one call of the refiner
MIN_PADDED_CHIPS = 32
ALIGNMENT_CHIP_SIZE = 64  # of the chips from which an oriented box's axis is corrected
MIN_CALIBRATED_SCORE = 1e-6  # keeps the logit finite
MAX_LOGIT = 30.0  # its sigmoid is 1 in float32
FINDER_BOX_WEIGHT = 0.2  # in the final box
UNCONFIRMED_SCORE = 0.25  # of a candidate that the finder scores 1 and the refiner 0
# `Fitted.max_score_gain` of a new run. With it, a candidate under the threshold divided by this needs no refining.
MAX_SCORE_GAIN = 1.4


class TwoStageModel(Protocol):
    """The members of `SarNet` that decoding uses."""

    nms_iou: ClassVar[float]
    final_iou: float
    max_detections: int
    label_shift: float
    max_score_gain: float | None
    score_calibration: tuple[float, float] | None
    is_oriented: bool
    refiner: Refiner | None

    def __call__(self, inputs: Inputs, /) -> Any: ...

    def candidates(self, outputs: Any, image: Tensor) -> tuple[Tensor, Tensor]: ...


def fuse_scores(model: TwoStageModel, logits: Tensor, finder_scores: Tensor) -> Tensor:
    """Return (..., C) final scores from the refiner's (..., C) logits and the finder's (..., 1) scores.

    `compute_max_scores` requires that equal logits of `MAX_LOGIT` give the highest result.
    """
    # The refiner rejects unfamiliar shapes, so a confident proposal keeps a small minimum score.
    min_scores = UNCONFIRMED_SCORE * finder_scores.square() * logits.softmax(dim=-1)
    scores = torch.maximum(logits.sigmoid() * finder_scores.sqrt(), min_scores)
    if model.max_score_gain is not None:
        scores = scores.minimum(model.max_score_gain * finder_scores)
    if model.score_calibration is not None:  # Platt scaling, with a positive slope
        slope, intercept = model.score_calibration
        scores = scores.clamp(MIN_CALIBRATED_SCORE, 1 - MIN_CALIBRATED_SCORE)
        scores = (slope * (scores / (1 - scores)).log() + intercept).sigmoid()
    return scores


def compute_max_scores(model: TwoStageModel, finder_scores: Tensor) -> Tensor:
    """Return the highest final score that each of the finder's scores can lead to."""
    logits = torch.full_like(finder_scores[..., None], MAX_LOGIT)
    return fuse_scores(model, logits, finder_scores[..., None])[..., 0]


def find_true_rows(mask: Tensor) -> Tensor:
    """Return the indices where the (N,) `mask` is true, and always index 0, so that no layer gets an empty batch."""
    rows = (mask | (torch.arange(mask.shape[0], device=mask.device) == 0)).nonzero()[:, 0]
    torch._check(rows.shape[0] > 0)
    return rows


def _apply_to_rows(function: Callable[[Tensor], Sequence[Tensor]], mask: Tensor, is_padded: bool) -> list[Tensor]:
    """Call `function` on `find_true_rows(mask)`, and scatter its outputs into (N, ...) zeros.

    With `is_padded`, each call gets a power of two of indices, because cuDNN builds a plan for every new shape.
    """
    rows = find_true_rows(mask)
    if torch.compiler.is_exporting():
        outputs = function(rows)
    else:
        chunks = list(rows.split(MAX_CPU_CHIPS if mask.device.type == "cpu" else MAX_GPU_CHIPS))
        if is_padded:
            padded_count = max(round_up_to_power_of_two(len(chunks[-1])), MIN_PADDED_CHIPS)
            chunks[-1] = torch.cat([chunks[-1], rows[:1].expand(padded_count - len(chunks[-1]))])
        outputs = [torch.cat(parts)[: len(rows)] for parts in zip(*map(function, chunks), strict=True)]
    return [values.new_zeros(mask.shape[0], *values.shape[1:]).index_put((rows,), values) for values in outputs]


def propose_candidates(model: TwoStageModel, inputs: Inputs) -> Instances:
    """Return the finder's boxes after class-agnostic NMS.

    They do not depend on a score threshold, so that `predict` gives exactly the best of `eval`'s detections.
    """
    boxes, class_scores = model.candidates(model(inputs), inputs.image)
    scores = class_scores.amax(dim=2, keepdim=True)
    return select_detections(boxes.clamp(min=0), scores, MIN_CANDIDATE_SCORE, model.nms_iou, model.max_detections)


def refine_candidates(
    model: TwoStageModel, image: Tensor, candidates: Instances, min_score: Tensor | float
) -> Instances:
    """Return the detections that score at least `min_score`. Candidates that cannot reach it are not refined.

    Those over `SECOND_PASS_SCORE` get a second, mirrored pass from the box of the first, and the two are averaged.
    """
    refiner, shape = model.refiner, candidates.scores.shape
    assert refiner is not None
    proposals, finder_scores = candidates.boxes.flatten(0, 1), candidates.scores.flatten()
    image_indices = torch.arange(shape[0], device=image.device)[:, None].expand(shape).flatten()
    is_padded = image.device.type != "cpu" or shape[0] > 1

    is_refined = (finder_scores > 0) & (compute_max_scores(model, finder_scores) >= min_score)
    first = _apply_to_rows(lambda rows: refiner(image, proposals[rows], image_indices[rows]), is_refined, is_padded)
    first_boxes = enforce_min_size(first[0])
    has_second_pass = is_refined & (first[1].amax(1).sigmoid() > SECOND_PASS_SCORE)
    second = _apply_to_rows(
        lambda rows: refiner.refine_mirrored(image, first_boxes[rows], image_indices[rows], model.label_shift),
        has_second_pass,
        is_padded,
    )
    boxes, logits, oriented = (
        torch.where(has_second_pass[:, None], (first_values + second_values) / 2, first_values)
        for first_values, second_values in zip(first, second, strict=True)
    )
    scores = fuse_scores(model, logits, finder_scores[:, None]) * is_refined[:, None]

    corners = None
    if model.is_oriented:
        unaligned, chip_boxes = Gaussians.decode(oriented, boxes).compute_corners(), enforce_min_size(boxes)

        def align_corners(rows: Tensor) -> list[Tensor]:
            chips = extract_chips(image, chip_boxes[rows], image_indices[rows], ALIGNMENT_CHIP_SIZE)
            return [align_to_bright_pixels(unaligned[rows], chips, compute_chip_windows(chip_boxes[rows]))]

        (aligned,) = _apply_to_rows(align_corners, has_second_pass, is_padded=False)
        corners = torch.where(has_second_pass[:, None, None], aligned, unaligned).view(*shape, 4, 2)
    boxes = clip_boxes((1 - FINDER_BOX_WEIGHT) * boxes + FINDER_BOX_WEIGHT * proposals, *image.shape[2:])
    return select_detections(
        boxes.view(*shape, 4), scores.view(*shape, -1), min_score, model.final_iou, model.max_detections, corners
    )


def detect_objects(model: TwoStageModel, inputs: Inputs, min_score: float) -> Instances:
    return refine_candidates(model, inputs.image, propose_candidates(model, inputs), min_score)
