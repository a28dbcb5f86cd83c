"""The batched tensors that detectors take.

B images share a canvas of H×W pixels. M is the capacity for boxes in each image, A the number of anchors or points,
K the number of retained boxes, and C the number of classes. Boxes are x0 y0 x1 y1 on the canvas.
"""

from typing import NamedTuple

from torch import Tensor
from torch.utils import _pytree as pytree

from sartrain.structures.instances import Instances

IGNORE_STRIDE = 4
RANDOM_VALUE_COUNT = 256


class Targets(Instances):
    """The ground truth of a batch. Indexing selects images.

    Args:
        boxes: (B, M, 4); padding rows hold a unit box.
        labels: (B, M) class indices, and -1 in padding rows.
        ignored: (B, H / 4, W / 4) bool: neither object nor background.
        random_values: (B, RANDOM_VALUE_COUNT) uniform values, seeded by the canvas and not by the process.
        corners: (B, M, 4, 2) oriented boxes in any cyclic order, or the upright box where `has_corners` is false.
        has_corners: (B, M) bool.
        datasets: (B, M) indices in `Fitted.box_conventions`. Without it, every box follows the first convention.
        has_box: (B, M) bool, false where the upright box is only derived from an oriented label.
    """

    datasets: Tensor | None = None
    has_box: Tensor | None = None

    def __init__(
        self,
        boxes: Tensor,
        labels: Tensor,
        ignored: Tensor,
        random_values: Tensor,
        corners: Tensor,
        has_corners: Tensor,
        datasets: Tensor | None = None,
        has_box: Tensor | None = None,
    ) -> None:
        super().__init__(
            boxes,
            labels=labels,
            ignored=ignored,
            random_values=random_values,
            corners=corners,
            has_corners=has_corners,
            datasets=datasets,
            has_box=has_box,
        )

    @property
    def valid(self) -> Tensor:
        return self.labels >= 0

    def is_ignored_at(self, points: Tensor) -> Tensor:
        """Return (B, A) bool for (A, 2) or (B, A, 2) points."""
        image_count, row_count, column_count = self.ignored.shape
        x, y = (points / IGNORE_STRIDE).long().unbind(-1)
        cells = y.clamp(0, row_count - 1) * column_count + x.clamp(0, column_count - 1)
        return self.ignored.flatten(1).gather(1, cells.expand(image_count, -1))


# CUDA graph capture copies every tensor of a batch through pytree.
pytree.register_pytree_node(
    Targets,
    lambda targets: (list(vars(targets).values()), tuple(vars(targets))),
    lambda values, names: Targets(**dict(zip(names, values, strict=True))),
)


class Inputs(NamedTuple):
    image: Tensor  # (B, bands, H, W) grey levels as floats
    prior: Tensor | None  # (B, 1, H, W) in 0..1, if the model reads it
    features: dict[str, Tensor]  # each (B, channels, H / stride, W / stride)


Batch = tuple[Inputs, Targets]


def slice_batch(batch: Batch, rows: slice) -> Batch:
    (image, prior, features), targets = batch
    sliced_features = {name: values[rows] for name, values in features.items()}
    return Inputs(image[rows], None if prior is None else prior[rows], sliced_features), targets[rows]


def gather_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Return values[b, rows[b]] for each image b."""
    indices = rows.reshape(*rows.shape, *[1] * (values.ndim - 2))
    return values.gather(1, indices.expand(-1, -1, *values.shape[2:]))
