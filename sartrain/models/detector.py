"""The interface between a detector and the recipes, the training loop and the backends."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from sartrain.config.budget import CPU_BUDGET, GPU_BUDGET, Budget
from sartrain.config.settings import Fitted, Settings
from sartrain.models.backbone import Backbone
from sartrain.ops.boxes import clip_boxes
from sartrain.ops.nms import select_detections
from sartrain.structures.batch import Inputs, Targets
from sartrain.structures.instances import Instances

MIN_DETECTIONS = 300
BDAM_PAPER_RECIPE = {
    "optimizer": "sgd",
    "learning_rate": 0.005,
    "momentum": 0.937,
    "weight_decay": 1e-4,
    "clip_norm": None,
    "epochs": 25,
}
MFT_PAPER_RECIPE = {"optimizer": "adamw", "learning_rate": 1e-4, "weight_decay": 0.05, "clip_norm": 35, "epochs": 12}


class Detector(nn.Module, ABC):
    """A detector's class defines its recipes, its fitted values, its layers and its decoding.

    A subclass is constructed as `cls(settings, fitted)`. It calls this `__init__` with the strides that it needs,
    and then has `self.backbone`, with the run's attention and features, and the number of `self.classes`.
    """

    name: ClassVar[str]  # of a plug-in, for `--model`; by default the class's name in lower case
    # Its overrides of `--recipe paper` and `--recipe fast`, and the latter's compute budgets.
    paper_recipe: ClassVar[dict[str, Any]] = BDAM_PAPER_RECIPE
    fast_recipe: ClassVar[dict[str, Any]] = {}
    cpu_budget: ClassVar[Budget] = CPU_BUDGET
    gpu_budget: ClassVar[Budget] = GPU_BUDGET
    # The settings that its weights depend on, besides the backbone's. `--init` inherits them.
    architecture: ClassVar[tuple[str, ...]] = ("width",)
    # Whether `forward` and `losses` never synchronise with the host or take a shape from a tensor's values.
    # Only then is the step replayed as a CUDA graph.
    fixed_shapes: ClassVar[bool] = True
    supports_oriented_boxes: ClassVar[bool] = False
    nms_iou: ClassVar[float] = 0.5

    def __init__(self, settings: Settings, fitted: Fitted, strides: Sequence[int]) -> None:
        super().__init__()
        self.backbone = Backbone(settings, fitted, strides)
        self.classes = len(fitted.classes)
        self.min_canvas_side = 0  # smaller images are padded to this side
        self.max_detections = max(MIN_DETECTIONS, 2 * fitted.most_objects)

    @classmethod
    def fit(cls, settings: Settings, fitted: Fitted, box_sizes: np.ndarray) -> dict[str, Any]:
        """Return the fields of `Fitted` that this detector computes from the training split.

        Args:
            settings: The run's.
            fitted: The values that are common to all detectors.
            box_sizes: (n, 2) width and height of the training objects, on the canvas.
        """
        return {}

    @abstractmethod
    def forward(self, inputs: Inputs) -> Any:
        """Run the dense layers."""

    @abstractmethod
    def losses(self, outputs: Any, image: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Return named scalars, whose sum is minimised."""

    @abstractmethod
    def candidates(self, outputs: Any, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return (B, A, 4) boxes and their (B, A, C) scores."""

    def move_to_device(self, device: torch.device) -> Self:
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def detect(self, inputs: Inputs, min_score: float) -> Instances:
        """Return the candidates of at least `min_score` after NMS, as (B, K, ...) fields padded with score 0."""
        boxes, scores = self.candidates(self(inputs), inputs.image)
        return select_detections(
            clip_boxes(boxes, *inputs.image.shape[2:]), scores, min_score, self.nms_iou, self.max_detections
        )
