import pickle

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

from sartrain.structures.instances import Instances
from tests.sartrain.support import create_batch


def create_instances(convert=np.asarray):
    return Instances(convert(np.arange(12.0).reshape(3, 4)), convert([0.9, 0.5, 0.7]), image_ids=convert([7, 8, 9]))


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
def test_indexing_and_concatenation_apply_to_every_field(convert):
    instances = create_instances(convert)
    result = Instances.concatenate([instances[instances.scores < 0.8], instances[:0], instances[0]])
    assert result.image_ids.tolist() == [8, 9, 7] and result.boxes[:, 0].tolist() == [4, 8, 0]
    assert type(result.boxes) is type(instances.boxes) and len(result) == 3 and result.corners is None


def test_replace_adds_and_removes_fields_without_changing_the_original():
    instances = create_instances()
    replaced = pickle.loads(pickle.dumps(instances.replace(image_ids=None, areas=np.ones(3))))
    assert list(replaced.get_fields()) == ["boxes", "scores", "areas"]
    assert list(instances.get_fields()) == ["boxes", "scores", "image_ids"]


def test_inconsistent_fields_are_rejected():
    instances = create_instances()
    with pytest.raises(ValueError, match="areas has 2 rows, but boxes has 3"):
        instances.replace(areas=np.ones(2))
    with pytest.raises(ValueError, match="cannot concatenate"):
        Instances.concatenate([instances, instances.replace(image_ids=None)])


def test_concatenating_empty_parts_keeps_the_corners_field():
    parts = [Instances.create_empty(), Instances.create_empty(is_oriented=True)]
    assert Instances.concatenate(parts).corners.shape == (0, 4, 2)
    assert Instances.concatenate([]).boxes.shape == (0, 4)


def test_transform_scales_and_then_shifts_boxes_and_corners():
    instances = create_instances()
    transformed = instances.replace(corners=instances.outlines).transform(offset=(10, 20), scale=(2, 3))
    assert transformed.boxes[0].tolist() == [10, 23, 14, 29] and transformed.image_ids.tolist() == [7, 8, 9]
    np.testing.assert_array_equal(transformed.corners, transformed.replace(corners=None).outlines)


def test_targets_are_a_pytree_node():
    _, targets = create_batch()
    copy = pytree.tree_map(torch.clone, targets.replace(has_box=targets.valid))
    assert copy.boxes is not targets.boxes and torch.equal(copy.has_box, targets.valid) and copy.datasets is None
    assert copy[1:].valid.shape == (1, 8)
