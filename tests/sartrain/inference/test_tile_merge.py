import numpy as np
import pytest

from sarprep.geometry.oriented import compute_polygon_iou, convert_corners_to_boxes, measure_rectangles
from sarprep.geometry.windows import compute_tile_windows
from sartrain.inference.tile_merge import merge_tiles
from sartrain.structures.instances import Instances
from tests.sartrain.ops.support import create_oriented_box


def simulate_tile_detections(boxes, size, rng):
    """Return the windows, and an accurate detector's boxes in each, fragments included."""
    windows, parts = compute_tile_windows(size, size, 200, 40), []
    for top, left, height, width in windows:
        frame = [left, top] * 2, [left + width, top + height] * 2
        visible_boxes = boxes.clip(*frame)
        visible_boxes = visible_boxes[(visible_boxes[:, 2:] - visible_boxes[:, :2] >= 3).all(axis=1)]
        visible_boxes = (visible_boxes + rng.uniform(-0.4, 0.4, visible_boxes.shape)).clip(*frame)
        parts.append(
            Instances(
                visible_boxes.astype("f4"),
                rng.uniform(0.5, 1, len(visible_boxes)).astype("f4"),
                np.zeros(len(visible_boxes), int),
            )
        )
    return windows, parts


def create_detections(corners, scores=None):
    corners = np.array(corners, "f4").reshape(-1, 4, 2)
    scores = np.linspace(0.9, 0.6, len(corners)) if scores is None else np.array(scores)
    return Instances(convert_corners_to_boxes(corners), scores, np.zeros(len(corners), int), corners)


@pytest.mark.parametrize("seed", range(10))
def test_adjacent_boxes_across_tile_edges_are_merged_once(seed):
    rng = np.random.default_rng(seed)
    ships = []
    for corner in rng.uniform(0, 40, 2) + np.argwhere(np.ones((3, 3))) * 190:
        length, beam = rng.uniform(10, 150), rng.uniform(8, 14)
        for row_index in range(3):  # moored side by side, with boxes that touch
            box = np.array([0, row_index * beam, length, (row_index + 1) * beam + 1])
            ships.append(np.tile(corner, 2) + (box if seed % 2 else box[[1, 0, 3, 2]]))
    ships = np.array(ships)
    actual = merge_tiles(*simulate_tile_detections(ships, 600, rng))
    assert len(actual.boxes) == len(ships) and abs(actual.boxes[:, None] - ships).max(axis=2).min(axis=0).max() < 4


def test_boxes_of_different_classes_are_not_merged():
    windows, box = compute_tile_windows(200, 360, 200, 40), np.array([[170, 50, 190, 90]], "f4")
    parts = [Instances(box, np.array([0.9], "f4"), np.array([label])) for label in (0, 1)]
    assert sorted(merge_tiles(windows, parts).labels) == [0, 1]
    assert merge_tiles(windows, [parts[0], parts[0]]).labels.tolist() == [0]


def test_box_longer_than_a_tile_is_merged():
    box = np.array([[50.0, 150, 560, 190]])
    actual = merge_tiles(*simulate_tile_detections(box, 600, np.random.default_rng(0)))
    np.testing.assert_allclose(actual.boxes, box, atol=1)


def test_parallel_oriented_boxes_stay_separate():
    ships = [create_oriented_box(300 + 9 * row_index, 300 - 9 * row_index, 150, 12, 45) for row_index in range(3)]
    assert len(create_detections([*ships, ships[0] + 1]).apply_oriented_nms().scores) == 3
    windows = compute_tile_windows(600, 600, 400, 200)
    parts = [create_detections(np.roll(ships, number, axis=0) + 0.3 * number) for number in range(len(windows))]
    merged = merge_tiles(windows, parts)
    assert len(merged.scores) == 3 and compute_polygon_iou(merged.corners, np.array(ships)).max(axis=0).min() > 0.8


def test_oriented_fragments_are_merged():
    parts = [create_detections(create_oriented_box(x, 100, 190, 14, 0)) for x in (205, 355)]
    (joined,) = merge_tiles(compute_tile_windows(300, 560, 300, 40), parts).corners
    assert np.ravel(measure_rectangles(joined[None])) == pytest.approx([340, 14, 90], abs=0.01)


def test_extra_fields_follow_their_detections():
    boxes = np.array([[10, 10, 30, 30], [300, 50, 320, 70]], "f4")
    detections = Instances(boxes, np.array([0.5, 0.9], "f4"), np.zeros(2, int), contrast_db=np.array([11.0, 22]))
    windows = compute_tile_windows(200, 520, 200, 40)
    merged = merge_tiles(windows, [detections[0], detections[1], Instances.create_empty()])
    assert merged.contrast_db.tolist() == [22, 11]
