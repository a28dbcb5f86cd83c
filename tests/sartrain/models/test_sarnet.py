import numpy as np
import pytest
import torch
from scipy.special import expit
from torchvision import ops
from torchvision.ops import box_iou

import sartrain
from sartrain.models import finder, refiner
from tests.sartrain.support import (
    FITTED,
    create_batch,
    create_test_detector,
)


def test_chips_sample_their_windows():
    y, x = torch.meshgrid(torch.arange(300) + 0.5, torch.arange(400) + 0.5, indexing="ij")
    boxes = torch.tensor([[100.0, 120, 300, 160], [50, 60, 60, 80]])
    chips = refiner.extract_chips(torch.stack([y, x])[:, None], boxes, torch.tensor([1, 0]), 64)
    steps = (torch.arange(64) + 0.5) / 64 - 0.5
    torch.testing.assert_close(chips[0, 0, 7], 200 + steps * (1.45 * 200 + 30 + 8))
    torch.testing.assert_close(chips[1, 0, :, 7], 70 + steps * (1.45 * 20 + 3 + 8))


@torch.no_grad()
def test_refiner_samples_ground_truth_and_false_positives():
    (inputs, targets), model = create_batch((1,)), create_test_detector(chips=12, finest_stride=8)
    targets.boxes[0, 0] = torch.tensor([10.0, 10, 40, 30])
    logits, distances = model(inputs)
    logits.fill_(-9)[0, 12 * 16 + 12] = 0  # one false positive at (100, 100), as likely to be sampled as the object
    sampled_boxes = model.sample_candidates((logits, distances * 0), inputs.image, targets)[0]
    near = box_iou(sampled_boxes, torch.tensor([[10.0, 10, 40, 30], [84, 84, 116, 116]])) > 0.3
    assert near.sum(dim=0).tolist() == [6, 6] and len(sampled_boxes.unique(dim=0)) == 12
    targets.ignored[0, 20:, 20:] = True
    sampled_boxes = model.sample_candidates((logits, distances * 0), inputs.image, targets)[0]
    assert (box_iou(sampled_boxes, targets.boxes[0, :1]) > 0.3).all()


@pytest.mark.parametrize("stride", [4, 8])
def test_finder_assigns_disjoint_points_to_every_object(stride):
    (inputs, targets), model = create_batch((3,)), create_test_detector(finest_stride=stride)
    targets.boxes[0, :3] = torch.tensor([[3.5, 3.5, 4.5, 4.5], [40, 40, 70, 48], [40, 46, 70, 54]])
    cells = model.cells(inputs.image)
    rows, quality = (values.view(8, -1) for values in model.assign_targets(cells[None], inputs.image, targets))
    assert (quality[:3] > 0).any(dim=1).all() and not quality[3:].any()
    assert not set(rows[1, quality[1] > 0].tolist()) & set(rows[2, quality[2] > 0].tolist())
    torch.testing.assert_close(quality[1], ops.box_iou(targets.boxes[0, 1:2], cells[rows[1]])[0] * (quality[1] > 0))


def test_finder_box_loss_weights_small_and_large_objects_equally(monkeypatch):
    monkeypatch.setattr(finder, "compute_giou_loss", lambda boxes, _: torch.ones(boxes.shape[:2]))
    (inputs, targets), model, losses = create_batch((1,)), create_test_detector(refiner_width=0, finest_stride=8), []
    for box in ([34.0, 34, 46, 46], [20.0, 20, 80, 80]):  # they hold 5 points and over 10
        targets.boxes[0, 0] = torch.tensor(box)
        losses.append(model.losses(model(inputs), inputs.image, targets)["box"].item())
    assert losses[0] == pytest.approx(losses[1]) and losses[0] > 0


def test_missing_oriented_label_affects_only_oriented_loss():
    model, (inputs, targets) = create_test_detector(boxes="oriented"), create_batch()
    labelled, unlabelled = (
        model.losses(model(inputs), inputs.image, targets.replace(has_corners=known))
        for known in (targets.valid, torch.zeros_like(targets.valid))
    )
    assert labelled.pop("refiner_oriented") > 0 == unlabelled.pop("refiner_oriented") and labelled == unlabelled


def test_short_run_reaches_minimum_test_ap(trained_run):
    metrics = sartrain.evaluate(trained_run)
    assert metrics["split"] == "test" and metrics["leaked_images"] == 0
    assert metrics["ap50"] > 0.7 and metrics["ap"] > 0.35


def test_short_oriented_run_reaches_minimum_test_ap(oriented_run):
    metrics = sartrain.evaluate(oriented_run)
    assert metrics["oriented_ap50"] > 0.5 and metrics["axis_error_deg"] < 15


@torch.no_grad()
def test_score_calibration_applies_platt_scaling():
    inputs, _ = create_batch((1,))
    calibrated_fit = FITTED.model_copy(update={"score_calibration": (1.5, 0.7)})
    results = []
    for fitted in (FITTED, calibrated_fit):
        model = create_test_detector(fitted).eval()
        for head in model.heads:
            head.scores.bias.fill_(0)
        results.append(model.detect(inputs, 0.01))
    raw, calibrated = (detections.scores[detections.scores > 0] for detections in results)
    assert len(raw) > 10
    np.testing.assert_allclose(calibrated, expit(1.5 * raw.logit().numpy() + 0.7), atol=1e-5)
