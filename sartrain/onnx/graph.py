"""sarnet's prediction on one image of any size, as a module for `torch.export`."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sartrain.config.sections import CANVAS_MULTIPLE
from sartrain.config.settings import Fitted, Settings, compute_zoom
from sartrain.inference.torch_backend import resize_planes
from sartrain.models.sarnet import SarNet
from sartrain.models.sarnet_decoding import compute_max_scores, propose_candidates, refine_candidates
from sartrain.onnx.sizes import compute_image_sizes, get_shape
from sartrain.ops.boxes import compute_centres
from sartrain.structures.batch import Inputs


def _read_sizes(values: Tensor) -> list[int]:
    """Return a tensor's positive integers as symbolic sizes."""
    sizes = values.tolist()
    for size in sizes:
        torch._check(size > 0)
    return sizes


class CanvasGraph(nn.Module):
    """Maps an (H, W) uint8 image and the minimum score to the fields of `Instances` on the image's canvas.

    The image of a model with several bands is (bands, H, W). The outputs are padded with rows of score 0.
    """

    def __init__(self, model: SarNet, settings: Settings, fitted: Fitted) -> None:
        super().__init__()
        self.model, self.settings, self.fitted = model, settings, fitted
        self.band_count = model.backbone.band_count

    def _build_canvas(self, image: Tensor, zoomed_size: Tensor) -> Tensor:
        planes = (image[None, None] if image.ndim == 2 else image[None]).float()
        if self.settings.resize_each or compute_zoom(self.settings, self.fitted) != 1:
            planes = resize_planes(planes, _read_sizes(zoomed_size)).round()
        # As multiples of a symbol, the sizes of all pyramid levels are known to match.
        rows, columns = _read_sizes((zoomed_size + CANVAS_MULTIPLE - 1) // CANVAS_MULTIPLE)
        height, width = CANVAS_MULTIPLE * rows, CANVAS_MULTIPLE * columns
        return functional.pad(planes, (0, width - planes.shape[3], 0, height - planes.shape[2]))

    def forward(self, image: Tensor, min_score: Tensor, min_scores: Tensor) -> tuple[Tensor, ...]:
        """`min_scores` is a map over the image, as in `Tile.min_scores`."""
        _, zoomed_size = compute_image_sizes(image, self.settings, self.fitted)
        inputs = Inputs(self._build_canvas(image, zoomed_size), None, {})
        if self.model.refiner is None:
            detections = self.model.detect(inputs, min_score)  # type: ignore[arg-type]
        else:
            candidates, cells = propose_candidates(self.model, inputs), get_shape(min_scores)
            positions = compute_centres(candidates.boxes[0]) * (cells / zoomed_size).flip(0)
            column, row = positions.minimum(cells.flip(0) - 1).long().unbind(1)
            is_needed = compute_max_scores(self.model, candidates.scores) >= min_scores[row, column]
            candidates = candidates.replace(scores=candidates.scores * is_needed)
            detections = refine_candidates(self.model, inputs.image, candidates, min_score)
        return tuple(values[0] for values in detections.get_fields().values())
