"""Detectors by name."""

from sartrain.config.settings import Fitted, Settings
from sartrain.models.detector import Detector
from sartrain.models.detr import Detr
from sartrain.models.fcos import Fcos
from sartrain.models.rcnn import CascadeRcnn, FasterRcnn, ReasoningRcnn
from sartrain.models.retinanet import RetinaNet
from sartrain.models.sarnet import SarNet
from sartrain.models.ssd import Ssd
from sartrain.models.yolov4 import YoloV4
from sartrain.models.yolox import YoloX

DETECTORS: dict[str, type[Detector]] = {
    "sarnet": SarNet,
    "faster-rcnn": FasterRcnn,
    "retinanet": RetinaNet,
    "ssd": Ssd,
    "yolov4": YoloV4,
    "fcos": Fcos,
    "cascade-rcnn": CascadeRcnn,
    "reasoning-rcnn": ReasoningRcnn,
    "yolox": YoloX,
    "detr": Detr,
}


def get_detector_class(settings: Settings) -> type[Detector]:
    if settings.model_plugin:
        assert settings.model_plugin.code, "the plug-in has not been attached"
        return settings.model_plugin.code
    return DETECTORS[settings.model]


def create_detector(settings: Settings, fitted: Fitted) -> Detector:
    """Return a new detector, with the backbone weights that `settings.weights` names."""
    return get_detector_class(settings)(settings, fitted)  # type: ignore[call-arg]  # each class names its own strides
