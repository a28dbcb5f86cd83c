"""RetinaNet (Lin et al., 2017): nine anchors a cell on five pyramid levels, and the focal loss."""

from torch import Tensor, nn
from torchvision.ops import sigmoid_focal_loss

from sartrain.config.settings import Fitted, Settings
from sartrain.models.detector import Detector
from sartrain.models.layers import PRIOR_LOGIT, FeaturePyramid, create_prediction_conv, create_tower, mark_class_rows
from sartrain.ops.boxes import AnchorGrid, compute_anchor_shapes, decode_boxes, encode_boxes, flatten_levels
from sartrain.ops.matching import Assignment, match_anchors
from sartrain.structures.batch import Inputs, Targets

STRIDES = (8, 16, 32, 64, 128)


def compute_focal_loss(logits: Tensor, assignment: Assignment) -> Tensor:
    """Return (B,) sums over the anchors that are positive or negative."""
    cls_loss = sigmoid_focal_loss(logits, assignment.encode_one_hot(logits.shape[2])).sum(dim=2)
    return (cls_loss * (assignment.positive | assignment.negative)).sum(dim=1)


class RetinaNet(Detector):
    architecture = ("width", "anchor_size")

    def __init__(self, settings: Settings, fitted: Fitted) -> None:
        super().__init__(settings, fitted, STRIDES[:3])
        width = settings.width
        sides = [[settings.anchor_size * stride / 8 * 2 ** (step / 3) for step in range(3)] for stride in STRIDES]
        self.anchors = AnchorGrid(STRIDES, [compute_anchor_shapes(level) for level in sides])
        self.pyramid = FeaturePyramid(self.backbone.channels, width, extra_level_count=2)
        self.scores = nn.Sequential(
            create_tower(width), mark_class_rows(create_prediction_conv(width, 9 * self.classes, bias=PRIOR_LOGIT))
        )
        self.deltas = nn.Sequential(create_tower(width), create_prediction_conv(width, 9 * 4))

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        levels = self.pyramid(self.backbone(inputs))
        logits = flatten_levels([self.scores(level) for level in levels], self.classes)
        return logits, flatten_levels([self.deltas(level) for level in levels], 4)

    def losses(self, outputs: tuple[Tensor, Tensor], image: Tensor, targets: Targets) -> dict[str, Tensor]:
        (logits, deltas), anchors = outputs, self.anchors(image)
        assignment = match_anchors(anchors, targets, 0.5, 0.4)
        count = assignment.positive.sum(dim=1).clamp(min=1)
        box_loss = ((deltas - encode_boxes(assignment.boxes, anchors)).abs().sum(dim=2) * assignment.positive).sum(
            dim=1
        )
        return {"score": (compute_focal_loss(logits, assignment) / count).mean(), "box": (box_loss / count).mean()}

    def candidates(self, outputs: tuple[Tensor, Tensor], image: Tensor) -> tuple[Tensor, Tensor]:
        return decode_boxes(outputs[1], self.anchors(image)), outputs[0].sigmoid()
