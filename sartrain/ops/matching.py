"""Assignment of ground-truth objects to anchors and regions."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sartrain.ops.boxes import compute_centres, compute_iou
from sartrain.structures.batch import Targets, gather_rows

OBJECT_CHUNK_SIZE = 16  # bounds the (B, objects, A) tensors of a crowded image


class Assignment(NamedTuple):
    boxes: Tensor  # (B, A, 4), meaningful where positive
    labels: Tensor  # (B, A), likewise
    positive: Tensor  # (B, A) bool
    negative: Tensor  # (B, A) bool; an anchor may be neither

    @classmethod
    def create(
        cls, targets: Targets, object_indices: Tensor, positive: Tensor, negative: Tensor, anchors: Tensor
    ) -> "Assignment":
        negative = negative & ~positive & ~targets.is_ignored_at(compute_centres(anchors))
        return cls(
            gather_rows(targets.boxes, object_indices),
            gather_rows(targets.labels, object_indices).clamp(min=0),
            positive,
            negative,
        )

    def select_rows(self, rows: Tensor) -> "Assignment":
        return Assignment(*(gather_rows(values, rows) for values in self))

    def encode_one_hot(self, class_count: int) -> Tensor:
        is_class = self.labels[..., None] == torch.arange(class_count, device=self.labels.device)
        return (is_class & self.positive[..., None]).float()

    @property
    def labels_with_background(self) -> Tensor:
        """The labels plus 1, and 0 for background."""
        return (self.labels + 1) * self.positive


def find_best_objects(targets: Targets, compute_quality: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return each anchor's best quality, the index of that object, and whether it is some object's best anchor.

    `compute_quality` maps (B, m, 1, 4) boxes to (B, m, A) values of at least 0.
    """
    chunks = []
    for start in range(0, targets.labels.shape[1], OBJECT_CHUNK_SIZE):
        rows = slice(start, start + OBJECT_CHUNK_SIZE)
        values = compute_quality(targets.boxes[:, rows, None]) * targets.valid[:, rows, None]
        best_quality, object_indices = values.max(dim=1)
        is_best_anchor = (values >= values.amax(dim=2, keepdim=True).clamp(min=1e-9)).any(dim=1)
        chunks.append((best_quality, object_indices + start, is_best_anchor))
    best_qualities, all_object_indices, best_anchor_masks = (
        torch.stack(column) for column in zip(*chunks, strict=True)
    )
    best_quality, chunk_index = best_qualities.max(dim=0)
    return best_quality, all_object_indices.gather(0, chunk_index[None])[0], best_anchor_masks.any(dim=0)


def match_anchors(
    anchors: Tensor, targets: Targets, positive_iou: float, negative_iou: float, allow_low_quality_matches: bool = True
) -> Assignment:
    """Assign anchors by IoU: positive from `positive_iou`, and negative below `negative_iou`.

    With `allow_low_quality_matches`, each object's best anchors are positive whatever their IoU.
    """
    best_quality, object_indices, is_best_anchor = find_best_objects(
        targets, lambda boxes: compute_iou(boxes, anchors.unsqueeze(-3))
    )
    positive = best_quality >= positive_iou
    if allow_low_quality_matches:
        positive = positive | is_best_anchor
    return Assignment.create(targets, object_indices, positive, best_quality < negative_iou, anchors)


def sample_anchors(assignment: Assignment, count: int, positive_fraction: float) -> tuple[Tensor, Assignment]:
    """Return `count` random rows of each image, at most `positive_fraction` of them positive, and their assignment."""
    random_keys = torch.rand(assignment.positive.shape, device=assignment.positive.device)
    count = min(count, random_keys.shape[1])
    positive_rows = (
        torch.where(assignment.positive, random_keys, -1).topk(int(count * positive_fraction), sorted=False).indices
    )
    positive = torch.zeros_like(assignment.positive).scatter_(1, positive_rows, True) & assignment.positive
    # The sampled positives rank first, and negatives fill the rest.
    rows = torch.where(positive | assignment.negative, random_keys + 2 * positive, -1).topk(count, sorted=False).indices
    return rows, assignment._replace(positive=positive).select_rows(rows)
