"""Image chips that show one label or detection among its neighbours."""

import numpy as np
from PIL import Image

from sarprep.report.drawing import DETECTION_COLOR, ERROR_COLOR, LABEL_COLOR, create_thumbnail, draw_outlines
from sartrain.evaluation.result import EvaluationResult

MIN_CROP_SIZE = 96  # image pixels
CHIP_SIZE = 256


def draw_chip(result: EvaluationResult, object_row: int = -1, detection_row: int = -1) -> Image.Image:
    """Draw one object, or else one detection, in `ERROR_COLOR`. Every outline is drawn once, in one colour.

    Args:
        result: Its other labels are drawn too, and its other detections above the threshold.
        object_row: A row of `result.matches.ground_truth`, or -1.
        detection_row: A row of `result.matches.detections`, or -1. It is drawn whatever its score.
    """
    objects, detections = result.matches.ground_truth, result.matches.detections
    subject = objects[object_row] if object_row >= 0 else detections[detection_row]
    image_index, box = subject.images[0], subject.boxes[0]
    image = result.cache.read_layer("image", result.image_indices[image_index])
    image_size = np.array(image.shape[::-1])
    crop_size = np.minimum(max(MIN_CROP_SIZE, 2 * (box[2:] - box[:2]).max()), image_size).astype(int)
    left, top = origin = ((box[:2] + box[2:] - crop_size) / 2).clip(0, image_size - crop_size).astype(int)
    chip, scale = create_thumbnail(image[top : top + crop_size[1], left : left + crop_size[0]], CHIP_SIZE)

    is_other_object = (objects.images == image_index) & ~objects.ignored
    is_other_detection = (detections.images == image_index) & result.is_above_threshold
    if object_row >= 0:
        is_other_object[object_row] = False
    if detection_row >= 0:
        is_other_detection[detection_row] = object_row >= 0
    layers = {
        LABEL_COLOR: objects[is_other_object],
        DETECTION_COLOR: detections[is_other_detection],
        ERROR_COLOR: subject,
    }
    for color, instances in layers.items():
        # Errors are defined on upright boxes.
        outlines = instances.replace(corners=None).outlines
        draw_outlines(chip, (outlines - origin) * scale, color)
    return chip
