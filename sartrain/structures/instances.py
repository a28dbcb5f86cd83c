"""The container of boxes and their named fields."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from sarprep.geometry.nms import compute_nms_mask
from sarprep.geometry.oriented import convert_boxes_to_corners

ORIENTED_NMS_IOU = 0.45
UPRIGHT_NMS_IOU = 0.6  # at least the threshold of a detector's own NMS
Array = Any  # a NumPy array or a torch tensor


class Instances:
    """NumPy arrays or torch tensors that share their first dimension. Each field is an attribute.

    On the host, the first dimension has a row per object. A model's inputs and outputs are padded batches, whose
    fields are (B, K, ...). A field that is given as None is absent. `outlines`, `transform` and the NMS methods
    require NumPy arrays.

    Args:
        boxes: (n, 4) x0 y0 x1 y1 in pixels.
        scores: (n,).
        labels: (n,) indices in the class list.
        corners: (n, 4, 2) oriented boxes. The attribute is None if the field is absent.
        fields: Any others.
    """

    boxes: Array
    scores: Array
    labels: Array
    corners: Array = None
    __iter__ = None  # `__getitem__` would otherwise make it iterable, by rows that lack their first dimension

    def __init__(
        self, boxes: Array, scores: Array = None, labels: Array = None, corners: Array = None, **fields: Array
    ) -> None:
        for name, values in {"boxes": boxes, "scores": scores, "labels": labels, "corners": corners, **fields}.items():
            if values is not None:
                if values.shape[0] != boxes.shape[0]:
                    raise ValueError(f"the field {name} has {values.shape[0]} rows, but boxes has {boxes.shape[0]}")
                setattr(self, name, values)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Array: ...

    @classmethod
    def create_empty(cls, is_oriented: bool = False) -> Self:
        corners = np.zeros((0, 4, 2), np.float32) if is_oriented else None
        return cls(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64), corners)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join `parts` along the first dimension. Those that are not empty must have the same fields."""
        populated = [part.get_fields() for part in parts if len(part)]
        if not populated:
            return max(parts, key=lambda part: len(part.get_fields())) if parts else cls.create_empty()
        if mismatch := next((fields for fields in populated if fields.keys() != populated[0].keys()), None):
            raise ValueError(f"cannot concatenate the fields {list(populated[0])} with {list(mismatch)}")
        concatenate: Any = np.concatenate
        if not isinstance(populated[0]["boxes"], np.ndarray):
            from torch import cat as concatenate
        return cls(**{name: concatenate([fields[name] for fields in populated]) for name in populated[0]})

    def get_fields(self) -> dict[str, Array]:
        return dict(vars(self))

    def replace(self, **fields: Array) -> Self:
        """Return a shallow copy with `fields` replaced or added. None removes a field."""
        return type(self)(**vars(self) | fields)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, rows: Array | slice) -> Self:
        """Select the same `rows` of every field, by a slice, a mask or indices."""
        if isinstance(rows, int | np.integer):
            rows = [rows]
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={values!r}' for name, values in vars(self).items())})"

    @property
    def centres(self) -> Array:
        return (self.boxes[..., :2] + self.boxes[..., 2:]) / 2

    @property
    def outlines(self) -> np.ndarray:
        """(n, 4, 2) corners of the oriented boxes, or else of the upright ones."""
        return convert_boxes_to_corners(self.boxes) if self.corners is None else self.corners

    def transform(self, offset: ArrayLike = 0, scale: ArrayLike = 1) -> Self:
        """Return the instances scaled and then shifted, in float32. Each is an x and a y; `offset` may be (n, 2)."""
        offsets = np.broadcast_to(offset, (len(self), 2))[:, None]
        boxes = (self.boxes.reshape(-1, 2, 2) * scale + offsets).reshape(-1, 4).astype(np.float32)
        corners = None if self.corners is None else (self.corners * scale + offsets).astype(np.float32)
        return self.replace(boxes=boxes, corners=corners)

    def apply_nms(self) -> Self:
        """Apply per-class NMS by the exact IoU of `outlines`. Rows must be sorted by descending score."""
        if self.corners is None:
            return self[compute_nms_mask(self.boxes, self.labels, UPRIGHT_NMS_IOU)]
        return self[compute_nms_mask(self.corners, self.labels, ORIENTED_NMS_IOU)]

    def apply_oriented_nms(self) -> Self:
        """Apply NMS if the boxes are oriented. A detector suppresses only upright boxes itself."""
        return self if self.corners is None else self.apply_nms()
