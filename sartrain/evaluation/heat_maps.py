"""Heat maps of a detector's backbone activations and of its first attention gate."""

import cv2
import matplotlib
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from sarprep import Cache
from sarprep.geometry.windows import Window
from sarprep.report.drawing import Panels, create_thumbnail
from sartrain.evaluation.cache_detections import read_input_image
from sartrain.inference.tiling import Tiler
from sartrain.inference.torch_backend import TorchBackend
from sartrain.runs.run import Run

OPACITY = 0.6


def _overlay_heat_map(image: np.ndarray, heat_map: np.ndarray, size: int) -> Image.Image:
    """Colour `heat_map` from black at its minimum to yellow at its maximum, and blend it with `image`."""
    thumbnail, _ = create_thumbnail(image, size)
    normalized = cv2.resize((heat_map - heat_map.min()) / max(float(np.ptp(heat_map)), 1e-9), thumbnail.size)
    colors = matplotlib.colormaps["inferno"](normalized, bytes=True)[..., :3]
    return Image.blend(thumbnail, Image.fromarray(colors), OPACITY)


def draw_heat_maps(run: Run, cache: Cache, indices: list[int], size: int) -> list[Panels]:
    """Return, for each image in `indices`, the panel of the features and, with attention, that of the first gate."""
    settings, model = run.settings.model_copy(update={"precision": "fp32"}), run.load_model()
    activations: dict[str, Tensor] = {}

    def record_features(_module: nn.Module, _inputs: tuple, levels: list[Tensor]) -> None:
        activations["features"] = levels[0][0].abs().mean(dim=0)

    def record_gate(_module: nn.Module, inputs: tuple, output: Tensor) -> None:
        activations["gate"] = output[0].abs().sum(dim=0) / inputs[0][0].abs().sum(dim=0).clamp(min=1e-9)

    model.backbone.register_forward_hook(record_features)  # `model` is a private copy
    for gate in model.backbone.gates[:1]:
        gate.register_forward_hook(record_gate)
    backend, tiler = TorchBackend(model, settings, torch.device("cpu")), Tiler(settings, run.fitted, dense=True)
    rows = []
    for index in indices:
        image, source = cache[index].image, read_input_image(run, cache, index)
        (tile,) = tiler.create_tiles(source, Window(0, 0, *image.shape), source.pixels)
        backend.detect([tile], 1)
        (height, width), canvas_size = tile.zoomed_shape, backend.get_canvas_shape(tile)[::-1]
        heat_maps = {
            name: cv2.resize(activations[name].numpy(), canvas_size)[:height, :width] for name in sorted(activations)
        }
        rows.append([(name, _overlay_heat_map(image, heat_map, size)) for name, heat_map in heat_maps.items()])
    return rows
