from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional
from torchvision.models.detection import _utils, fcos, retinanet, roi_heads, rpn, ssd
from torchvision.ops import box_iou

from sartrain.models import region_proposal
from sartrain.models.yolox import assign_simota
from sartrain.ops.boxes import AnchorGrid
from sartrain.ops.matching import match_anchors
from tests.sartrain.ops.support import create_random_boxes, match_with_torchvision
from tests.sartrain.support import convert_to_torchvision_targets, create_batch, create_test_detector


def create_random_outputs(model, inputs):
    return [torch.randn_like(output) for output in model(inputs)]


def assert_losses_equal(actual, expected):
    assert [loss.item() for loss in actual] == pytest.approx([loss.item() for loss in expected], rel=1e-4)


def test_region_proposals_match_torchvision(monkeypatch):
    (inputs, targets), model = create_batch((3, 2), side=64), create_test_detector(model="faster-rcnn")
    _, logits, deltas = model(inputs)
    logits = torch.randn_like(logits)
    deltas = 0.3 * torch.randn_like(deltas)
    levels = model.proposer.anchors.get_levels(inputs.image)
    anchors, counts = [torch.cat(levels)] * 2, {"training": 50, "testing": 50}
    oracle = rpn.RegionProposalNetwork(None, None, 0.7, 0.3, 10**6, 0.5, counts, counts, 0.7)
    monkeypatch.setattr(region_proposal, "SAMPLED_ANCHOR_COUNT", 10**6)  # both sides use every anchor
    labels, ground_truth = oracle.assign_targets_to_anchors(anchors, convert_to_torchvision_targets(targets))
    expected = oracle.compute_loss(logits, deltas.flatten(0, 1), labels, oracle.box_coder.encode(ground_truth, anchors))
    assert_losses_equal(model.proposer.compute_losses(logits, deltas, inputs.image, targets).values(), expected)

    decoded = oracle.box_coder.decode(deltas.flatten(0, 1), anchors).view(2, -1, 4)
    kept, _ = oracle.filter_proposals(decoded, logits, [(64, 64)] * 2, [len(level) for level in levels])
    proposed, is_valid = model.proposer.propose_regions(logits, deltas, inputs.image, 50)
    for image in range(2):
        torch.testing.assert_close(proposed[image, is_valid[image]], kept[image], atol=1e-3, rtol=0)


def test_box_stage_losses_match_torchvision():
    (_, targets), stage = create_batch((3, 2)), create_test_detector(model="faster-rcnn").first
    pooled = torch.cat([targets.boxes[:, :2] + torch.rand(2, 2, 4), create_random_boxes(2, 30)], dim=1)
    predictions = stage(pooled, 100 * torch.randn(2, 32, 128))
    assignment = match_anchors(pooled, targets, 0.5, 0.5, False)
    gt_deltas = _utils.BoxCoder((10, 10, 5, 5)).encode(list(assignment.boxes), list(pooled))
    same_for_each_class = predictions.deltas.flatten(0, 1).repeat(1, 3)
    expected = roi_heads.fastrcnn_loss(
        predictions.logits.flatten(0, 1), same_for_each_class, list(assignment.labels_with_background), gt_deltas
    )
    assert_losses_equal(stage.compute_losses(predictions, assignment), expected)


def test_retinanet_losses_match_torchvision():
    (inputs, targets), model = create_batch((4, 0, 1)), create_test_detector(model="retinanet")
    outputs, anchors = create_random_outputs(model, inputs), model.anchors(inputs.image)
    matches = [
        match_with_torchvision(anchors, ground_truth["boxes"], 0.5, 0.4)
        for ground_truth in convert_to_torchvision_targets(targets)
    ]
    outputs_by_name = dict(zip(("cls_logits", "bbox_regression"), outputs, strict=True))
    head = retinanet.RetinaNetHead(8, 9, 2)
    expected = head.compute_loss(convert_to_torchvision_targets(targets), outputs_by_name, [anchors] * 3, matches)
    assert_losses_equal(model.losses(outputs, inputs.image, targets).values(), expected.values())


def test_fcos_losses_match_torchvision():
    (inputs, targets), model = create_batch((1, 0, 1, 1), side=256), create_test_detector(model="fcos")
    targets.boxes[0, 0] = torch.tensor([10.0, 20, 230, 200])
    logits, distances, centredness = create_random_outputs(model, inputs)
    outputs_by_name = {"cls_logits": logits, "bbox_regression": distances.abs(), "bbox_ctrness": centredness}
    levels = model.cells.get_levels(inputs.image)
    oracle = SimpleNamespace(center_sampling_radius=1.5, head=fcos.FCOSHead(32, 1, 2))
    expected = fcos.FCOS.compute_loss(
        oracle,
        convert_to_torchvision_targets(targets),
        outputs_by_name,
        [torch.cat(levels)] * 4,
        list(map(len, levels)),
    )
    assert_losses_equal(
        model.losses(tuple(outputs_by_name.values()), inputs.image, targets).values(), expected.values()
    )


def test_ssd_losses_match_torchvision():
    (inputs, targets), model = create_batch((4, 1)), create_test_detector(model="ssd")
    outputs, anchors = create_random_outputs(model, inputs), model.anchors(inputs.image)
    matches = [
        match_with_torchvision(anchors, ground_truth["boxes"], 0.5, 0.5)
        for ground_truth in convert_to_torchvision_targets(targets)
    ]
    oracle = SimpleNamespace(box_coder=_utils.BoxCoder((10, 10, 5, 5)), neg_to_pos_ratio=3)
    outputs_by_name = dict(zip(("cls_logits", "bbox_regression"), outputs, strict=True))
    expected = ssd.SSD.compute_loss(
        oracle, convert_to_torchvision_targets(targets, 1), outputs_by_name, [anchors] * 2, matches
    )
    assert_losses_equal(model.losses(outputs, inputs.image, targets).values(), reversed(expected.values()))


def test_yolov4_assigns_best_anchor_in_centre_cell():
    (inputs, targets), model = create_batch((1,)), create_test_detector(model="yolov4")
    targets.boxes[0, 0] = torch.tensor([41.0, 60, 43, 63])  # too small for any anchor but the first
    anchors = model.anchors(inputs.image)
    assert anchors[model.assign_targets(anchors[None], inputs.image, targets).positive[0]].tolist() == [
        [41, 55, 47, 65]
    ]


@pytest.mark.parametrize("seed", range(5))
def test_simota_matches_reference_loop(seed):
    (inputs, targets), cells = create_batch((6,), seed=seed), AnchorGrid((8, 16, 32))
    cells, gt_boxes = cells(inputs.image), targets.boxes[0, :6]
    points, strides = (cells[:, :2] + cells[:, 2:]) / 2, cells[:, 2] - cells[:, 0]
    boxes = torch.cat([points - 30 * torch.rand(len(cells), 2), points + 30 * torch.rand(len(cells), 2)], dim=1)
    scores = torch.rand(len(cells), 2) * 0.98 + 0.01
    in_box = ((points > gt_boxes[:, None, :2]) & (points < gt_boxes[:, None, 2:])).all(dim=2)
    in_centre = (points - (gt_boxes[:, None, :2] + gt_boxes[:, None, 2:]) / 2).abs().amax(dim=2) < 2.5 * strides
    candidates, assignments = (in_box | in_centre).any(dim=0).nonzero()[:, 0], {}
    for row, label in enumerate(targets.labels[0, :6]):
        ious, one_hot = box_iou(gt_boxes[[row]], boxes[candidates])[0], torch.eye(2)[label].expand(len(candidates), 2)
        cost = functional.binary_cross_entropy(scores[candidates].sqrt(), one_hot, reduction="none").sum(dim=1)
        cost = cost - 3 * (ious + 1e-8).log() + 1e5 * ~(in_box & in_centre)[row, candidates]
        for column in cost.argsort()[: max(int(ious.topk(10).values.sum()), 1)]:
            point = int(candidates[column])
            assignments[point] = min(assignments.get(point, (np.inf,)), (float(cost[column]), row))
    assignment = assign_simota(boxes[None], scores[None], cells, targets)
    assert assignment.positive[0].nonzero()[:, 0].tolist() == sorted(assignments)
    assert all(torch.equal(assignment.boxes[0, point], gt_boxes[row]) for point, (_, row) in assignments.items())
