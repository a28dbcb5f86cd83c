"""Each detector decodes outputs that are computed by hand, from its paper's formulas, to the expected box."""

import math

import pytest
import torch
from scipy.special import expit, logit

from sartrain.models import sarnet_decoding
from sartrain.models.registry import DETECTORS
from sartrain.structures.batch import Inputs
from tests.sartrain.support import FITTED, create_test_detector

HEIGHT, WIDTH = 128, 256  # unequal, so that a swap of rows and columns shows
INPUTS = Inputs(torch.full((1, 1, HEIGHT, WIDTH), 30.0), None, {})
BOX = [150.0, 62.0, 184.0, 83.0]
ROW, COLUMN, STRIDE = 4, 10, 16  # the cell that holds the box's centre
X, Y = (COLUMN + 0.5) * STRIDE, (ROW + 0.5) * STRIDE
DISTANCES = torch.tensor([X - BOX[0], Y - BOX[1], BOX[2] - X, BOX[3] - Y])
BACKGROUND_LOGIT = -20.0


def get_anchor_row(finer_strides, shapes=1, shape=0):
    row_offset = sum(HEIGHT * WIDTH // stride**2 for stride in finer_strides)
    return (row_offset + ROW * WIDTH // STRIDE + COLUMN) * shapes + shape


def create_box(x, y, width, height):
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def compute_deltas(box, anchor, scales=(1, 1)):
    (x, y, w, h), (ax, ay, aw, ah) = (
        ((b[0] + b[2]) / 2, (b[1] + b[3]) / 2, b[2] - b[0], b[3] - b[1]) for b in (box, anchor)
    )
    shift, log_scale = [(x - ax) / aw, (y - ay) / ah], [math.log(w / aw), math.log(h / ah)]
    return torch.tensor([value / scales[0] for value in shift] + [value / scales[1] for value in log_scale])


def set_constant_output(layer, values):
    layer.weight.zero_()
    layer.bias.copy_(torch.as_tensor(values))


def write_retinanet(model, outputs):
    logits, offsets = outputs
    row = get_anchor_row([8], 9, 3)  # the second size, half as tall as wide
    side = 32 * 2 ** (1 / 3)
    logits.fill_(BACKGROUND_LOGIT)[0, row, 1] = logit(0.9)
    offsets[0, row] = compute_deltas(BOX, create_box(X, Y, side * 2**0.5, side / 2**0.5))
    return 0.9


def write_ssd(model, outputs):
    logits, offsets = outputs
    row = get_anchor_row([8], 6, 1)  # twice as tall as wide
    logits[:] = torch.tensor([0, BACKGROUND_LOGIT, BACKGROUND_LOGIT])
    logits[0, row, 2] = logit(0.9)
    offsets[0, row] = compute_deltas(BOX, create_box(X, Y, 32 / 2**0.5, 32 * 2**0.5), (0.1, 0.2))
    return 0.9


def write_fcos(model, outputs):
    logits, distances, centredness = outputs
    row = get_anchor_row([8])
    logits.fill_(BACKGROUND_LOGIT)[0, row, 1] = logit(0.9)
    centredness[0, row] = logit(0.4)
    distances[0, row] = DISTANCES / STRIDE
    return 0.6


def write_yolov4(model, outputs):
    raw, logits = outputs
    row, (width, height) = get_anchor_row([8], 3, 2), FITTED.anchors[5]
    shift = [logit((centre - cell) / STRIDE / 1.1 + 0.5) for centre, cell in ((167, X), (72.5, Y))]
    raw[..., 4] = BACKGROUND_LOGIT
    raw[0, row] = torch.tensor([*shift, math.log(34 / width), math.log(21 / height), logit(0.9)])
    logits[0, row] = torch.tensor([BACKGROUND_LOGIT, logit(0.8)])
    return 0.72


def write_rcnn(model, outputs):
    _, objectness, offsets = outputs
    row, proposal, halfway = get_anchor_row([4, 8], 3, 1), [140, 60, 190, 90], [148, 60, 186, 85]
    objectness.fill_(BACKGROUND_LOGIT)[0, row] = 5
    offsets[:] = torch.tensor([1e4, 1e4, 0, 0])  # off the image, so that no other anchor is proposed
    offsets[0, row] = compute_deltas(proposal, create_box(X, Y, 64, 64))
    set_constant_output(model.first.scores, [0, BACKGROUND_LOGIT, 1])
    if not hasattr(model, "second"):
        set_constant_output(model.first.deltas, compute_deltas(BOX, proposal, (0.1, 0.2)))
        return expit(1)
    set_constant_output(model.first.deltas, compute_deltas(halfway, proposal, (0.1, 0.2)))
    set_constant_output(model.second.deltas, compute_deltas(BOX, halfway, (0.05, 0.1)))
    set_constant_output(model.second.scores, [0, BACKGROUND_LOGIT, 3])
    return expit(2)


def write_sarnet(model, outputs):
    logits, distances = outputs
    row, box_error = get_anchor_row([4, 8]), torch.tensor([3.0, 1, 2, 4])
    logits.fill_(BACKGROUND_LOGIT)[0, row, 0] = logit(0.64)  # the refiner decides the class
    distances[0, row] = ((DISTANCES + box_error) / (2 * STRIDE)).log()
    half_window = (1.45 * torch.tensor([39.0, 26, 39, 26]) + 0.15 * 39 + 8) / 2
    set_constant_output(
        model.refiner.offsets,
        box_error * torch.tensor([1, 1, -1, -1]) / (0.25 * half_window * (1 - sarnet_decoding.FINDER_BOX_WEIGHT)),
    )
    set_constant_output(model.refiner.scores, [BACKGROUND_LOGIT, logit(0.15)])  # too low for a second pass
    return 0.12


def write_yolox(model, outputs):
    offsets, objectness, logits = outputs
    row = get_anchor_row([8])
    offsets[0, row] = compute_deltas(BOX, create_box(X, Y, STRIDE, STRIDE))
    objectness.fill_(BACKGROUND_LOGIT)[0, row], logits[0, row] = (
        logit(0.9),
        torch.tensor([BACKGROUND_LOGIT, logit(0.8)]),
    )
    return 0.72


def write_detr(model, outputs):
    logits, normalized_boxes = outputs
    logits[:] = torch.tensor([0, BACKGROUND_LOGIT, BACKGROUND_LOGIT])
    logits[-1, 0, 7, 2] = logit(0.9)
    normalized_boxes[-1, 0, 7] = torch.tensor([167 / WIDTH, 72.5 / HEIGHT, 34 / WIDTH, 21 / HEIGHT])
    return 0.9


WRITERS = {
    "yolox": write_yolox,
    "detr": write_detr,
    "sarnet": write_sarnet,
    "retinanet": write_retinanet,
    "ssd": write_ssd,
    "fcos": write_fcos,
}
WRITERS |= {"yolov4": write_yolov4} | dict.fromkeys(["faster-rcnn", "cascade-rcnn", "reasoning-rcnn"], write_rcnn)


@pytest.mark.parametrize("name", DETECTORS)
@torch.no_grad()
def test_known_outputs_decode_to_expected_box(name):
    model = create_test_detector(model=name).eval()
    outputs = model(INPUTS)
    score = WRITERS[name](model, outputs)
    model.forward = lambda _: outputs
    boxes, scores, labels = (values[0] for values in model.detect(INPUTS, 0.05).get_fields().values())
    assert scores[scores > 0].tolist() == pytest.approx([score], abs=1e-4) and labels[0] == 1
    assert boxes[0].tolist() == pytest.approx(BOX, abs=1e-2)
