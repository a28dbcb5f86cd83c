import pytest
import torch

from sartrain.ops import boxes
from sartrain.ops.matching import match_anchors, sample_anchors
from tests.sartrain.ops.support import create_random_boxes, match_with_torchvision
from tests.sartrain.support import convert_to_torchvision_targets, create_batch


@pytest.mark.parametrize("allow_low_quality_matches", [True, False])
def test_matching_equals_torchvision_and_sampling_is_balanced(allow_low_quality_matches):
    _, targets = create_batch((40, 3, 0), capacity=64)
    anchors = create_random_boxes(3000)
    actual = match_anchors(anchors, targets, 0.5, 0.3, allow_low_quality_matches)
    for image, ground_truth in enumerate(convert_to_torchvision_targets(targets)):
        expected = match_with_torchvision(anchors, ground_truth["boxes"], 0.5, 0.3, allow_low_quality_matches)
        assert torch.equal(actual.positive[image], expected >= 0) and torch.equal(
            actual.negative[image], expected == -1
        )
        assert torch.equal(actual.boxes[image, expected >= 0], ground_truth["boxes"][expected[expected >= 0]])
    rows, sampled = sample_anchors(actual, 64, 0.25)
    assert torch.equal(sampled.positive.sum(1), actual.positive.sum(1).clamp(max=16))
    assert (sampled.positive ^ sampled.negative).all() and all(len(row.unique()) == 64 for row in rows)


def test_anchors_in_ignored_areas_are_not_negative():
    _, targets = create_batch((0,))
    targets.ignored[0, :, :16] = True
    anchors = create_random_boxes(200)
    assert torch.equal(
        match_anchors(anchors, targets, 0.5, 0.3).negative[0], boxes.compute_centres(anchors)[:, 0] >= 64
    )
