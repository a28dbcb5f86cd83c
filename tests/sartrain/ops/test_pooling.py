import torch
from torchvision import ops

from sartrain.ops import boxes, pooling


def test_roi_pooler_equals_per_level_roi_align(monkeypatch):
    torch.manual_seed(0)
    pyramid = [torch.randn(2, 3, 640 // stride, 704 // stride) for stride in (4, 8, 16, 32)]
    ground_truth = boxes.clip_boxes(
        boxes.convert_cxcywh_to_xyxy(torch.rand(2, 300, 2) * 640, 8 * 100 ** torch.rand(2, 300, 1).expand(-1, -1, 2)),
        640,
        704,
    )
    levels = ops.poolers.LevelMapper(2, 5)([ground_truth.flatten(0, 1)])
    item = [
        ops.roi_align(level, list(ground_truth), 7, 0.25 / 2**k, 2, aligned=True) for k, level in enumerate(pyramid)
    ]
    expected = torch.stack(item)[levels, torch.arange(600)].view(2, 300, -1)
    assert len(levels.unique()) == 4
    pooler = pooling.RoiPooler(pyramid)
    torch.testing.assert_close(pooler.pool(ground_truth), expected, atol=1e-3, rtol=1e-3)
    monkeypatch.setattr(pooling, "_apply_roi_align_by_lookup", pooling._apply_roi_align)  # as on a GPU
    torch.testing.assert_close(pooler.pool(ground_truth), expected, atol=1e-3, rtol=1e-3)
