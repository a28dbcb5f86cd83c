"""DETR (Carion et al., 2020). The transformer, its loss and its COCO weights are those of `transformers`."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sarprep import UserError
from sartrain.config.settings import Fitted, Settings
from sartrain.models.detector import MFT_PAPER_RECIPE, Detector
from sartrain.models.layers import mark_class_rows
from sartrain.ops.boxes import clip_boxes, compute_centres, compute_sizes, convert_cxcywh_to_xyxy
from sartrain.structures.batch import Inputs, Targets, gather_rows
from sartrain.structures.instances import Instances

CHECKPOINT = "facebook/detr-resnet-50"
COCO_BACKBONE, COCO_WIDTH, COCO_BOAT = "resnet50", 256, 9
RECIPE = {
    "weights": "coco",
    "backbone": "resnet50.tv_in1k",
    "width": COCO_WIDTH,
    "frozen_norm": True,
    "learning_rate": 1e-4,
    "backbone_rate": 0.1,
    "weight_decay": 1e-4,
    "clip_norm": 0.1,
}
Outputs = tuple[Tensor, Tensor]  # for each decoder layer: (L, B, Q, 1 + C) logits, and (L, B, Q, 4) normalised boxes


class _PassThroughBackbone(nn.Module):
    """Replaces DETR's own backbone, so that `Backbone`, with its attention and features, supplies the input."""

    def forward(self, features: Tensor, mask: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [(features, mask.bool())]


@contextmanager
def _suppress_logging() -> Iterator[None]:
    """Loading would draw a progress bar, and report the checkpoint's batch counters as unexpected."""
    from transformers.utils import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def _create_transformer(settings: Settings) -> Any:
    try:
        from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig
    except ImportError:
        raise UserError("detr needs the transformers package. Install sarprep with its extra: sarprep[detr].") from None
    if settings.weights != "coco":
        placeholder_backbone = ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
        widths = {f"{part}_ffn_dim": 8 * settings.width for part in ("encoder", "decoder")}
        config = DetrConfig(backbone_config=placeholder_backbone, d_model=settings.width, auxiliary_loss=True, **widths)  # type: ignore[arg-type]
        return DetrForObjectDetection(config)
    if settings.backbone.partition(".")[0] != COCO_BACKBONE or settings.width != COCO_WIDTH:
        raise UserError(f"DETR's COCO weights are for {COCO_BACKBONE} and width {COCO_WIDTH}. Give --weights imagenet.")
    try:
        with _suppress_logging():
            return DetrForObjectDetection.from_pretrained(CHECKPOINT, auxiliary_loss=True)
    except Exception as error:  # the hub, HTTP and file readers share no base class
        reason = textwrap.shorten(str(error), 140)
        raise UserError(f"Cannot load {CHECKPOINT} ({reason}). Give --weights imagenet or none.") from None


class Detr(Detector):
    paper_recipe = MFT_PAPER_RECIPE | RECIPE | {"weight_decay": MFT_PAPER_RECIPE["weight_decay"]}
    fast_recipe: ClassVar[dict[str, Any]] = RECIPE
    fixed_shapes = False  # the Hungarian matching runs on the host

    def __init__(self, settings: Settings, fitted: Fitted) -> None:
        from_coco = settings.weights == "coco"
        super().__init__(settings.model_copy(update={"weights": "none"}) if from_coco else settings, fitted, [32])
        self.min_canvas_side = settings.crop  # its coordinates are relative to the training canvas
        detr = _create_transformer(settings)
        self.scores = mark_class_rows(nn.Linear(settings.width, 1 + self.classes), background=True)
        if from_coco:
            self._load_coco_weights(detr)
        else:
            detr.model.input_projection = nn.Conv2d(self.backbone.channels[0], settings.width, 1)
        detr.model.backbone = _PassThroughBackbone()
        self.transformer, self.boxes, self.config = detr.model.train(), detr.bbox_predictor, detr.config
        self.config.num_labels = self.classes

    @torch.no_grad()
    def _load_coco_weights(self, detr: Any) -> None:
        """Load the backbone, summed over RGB, and the classifier rows of no object and, for every class, of boat."""
        weights = detr.model.backbone.model.state_dict()
        band_count = self.backbone.band_count
        weights["conv1.weight"] = (
            weights["conv1.weight"].sum(dim=1, keepdim=True).repeat(1, band_count, 1, 1) / band_count
        )
        self.backbone.body.load_state_dict(self.backbone.body.state_dict() | weights)
        rows = [-1] + [COCO_BOAT] * self.classes
        self.scores.weight.copy_(detr.class_labels_classifier.weight[rows])
        self.scores.bias.copy_(detr.class_labels_classifier.bias[rows])

    def forward(self, inputs: Inputs) -> Outputs:
        hidden = self.transformer(self.backbone(inputs)[0]).intermediate_hidden_states
        return self.scores(hidden).float(), self.boxes(hidden).float().sigmoid()

    def losses(self, outputs: Outputs, image: Tensor, targets: Targets) -> dict[str, Tensor]:
        from transformers.loss.loss_for_object_detection import ForObjectDetectionLoss

        logits, boxes = outputs[0].roll(-1, dims=3), outputs[1]  # in transformers, no object is the last class
        if not boxes.isfinite().all():  # the matcher would raise, and the training loop reports divergence
            return {"set": boxes.sum()}
        image_size = image.new_tensor([image.shape[3], image.shape[2]] * 2)
        normalized_boxes = torch.cat([compute_centres(targets.boxes), compute_sizes(targets.boxes)], dim=2) / image_size
        rows = zip(normalized_boxes, targets.labels, targets.valid, strict=True)
        labels = [{"boxes": image_boxes[valid], "class_labels": classes[valid]} for image_boxes, classes, valid in rows]
        with torch.autocast(image.device.type, enabled=False):
            loss, _, _ = ForObjectDetectionLoss(logits[-1], labels, image.device, boxes[-1], self.config, logits, boxes)
        return {"set": loss}

    def candidates(self, outputs: Outputs, image: Tensor) -> tuple[Tensor, Tensor]:
        logits, normalized_boxes = outputs[0][-1], outputs[1][-1]
        image_size = image.new_tensor([image.shape[3], image.shape[2]])
        return convert_cxcywh_to_xyxy(
            normalized_boxes[..., :2] * image_size, normalized_boxes[..., 2:] * image_size
        ), logits.softmax(dim=2)[..., 1:]

    def detect(self, inputs: Inputs, min_score: float) -> Instances:
        """Return one detection for each query, without NMS."""
        boxes, class_scores = self.candidates(self(inputs), inputs.image)
        scores, labels = class_scores.max(dim=2)
        scores, rows = (scores * (scores >= min_score)).sort(descending=True)
        return Instances(
            gather_rows(clip_boxes(boxes, *inputs.image.shape[2:]), rows), scores, gather_rows(labels, rows)
        )
