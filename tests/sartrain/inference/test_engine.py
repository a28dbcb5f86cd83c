from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

from sarprep import UserError
from sarprep.geometry.windows import Window
from sartrain.inference.engine import Engine
from sartrain.inference.tiling import ArraySource, Tiler
from sartrain.inference.torch_backend import TorchBackend
from sartrain.models.folding import optimize_for_inference
from sartrain.structures.instances import Instances


@pytest.fixture(scope="module")
def wide_image(demo_cache):
    return np.hstack([sample.image[:160, :160] for sample in list(demo_cache)[:8]])


def create_torch_engine(run, batch_pixels):
    cpu, create_settings = torch.device("cpu"), run.settings.model_copy(update={"precision": "fp32"})
    backend = TorchBackend(optimize_for_inference(run.load_model(), "fp32"), create_settings, cpu)
    backend.batch_pixels = batch_pixels
    return Engine(backend, Tiler(create_settings, run.fitted))


@pytest.mark.parametrize("name", ["trained_run", "oriented_run"])
def test_batched_results_equal_single_image_results(name, request, wide_image, monkeypatch):
    engine = create_torch_engine(request.getfixturevalue(name), 8 * 256 * 256)
    sizes = [(160, 200), (150, 230), (170, 210), (90, 100), (165, 220), (165, 220), (60, 110)]
    tall = np.vstack([wide_image, wide_image[:, ::-1]])
    sources = [ArraySource(tall[:h, 150 * n : 150 * n + w]) for n, (h, w) in enumerate(sizes)]
    expected = [engine.detect([source], 0.1)[0] for source in sources]

    batch_shapes, detect = [], engine.backend.detect
    monkeypatch.setattr(engine.backend, "count_loader_threads", lambda: 3)
    monkeypatch.setattr(
        engine.backend,
        "detect",
        lambda tiles, *args: batch_shapes.append({tile.planes.shape for tile in tiles}) or detect(tiles, *args),
    )
    items = [source if index == 3 else partial(nullcontext, source) for index, source in enumerate(sources)]
    for actual, single in zip(engine.detect(items, 0.1), expected, strict=True):
        np.testing.assert_allclose(actual.scores, single.scores, atol=1e-3)
        np.testing.assert_allclose(actual.outlines, single.outlines, atol=0.05)
    assert max(map(len, batch_shapes)) > 1 and sum(len(detections) for detections in expected) > 5


def test_score_cap_skips_candidates_without_changing_detections(trained_run, wide_image):
    engine, source, chip_counts = create_torch_engine(trained_run, 0), ArraySource(wide_image), []
    model = engine.backend.model
    model.refiner.register_forward_hook(lambda _module, arguments, _outputs: chip_counts.append(len(arguments[1])))
    (complete,), (pruned,) = (engine.detect([source], min_score) for min_score in (0.02, 0.4))
    np.testing.assert_allclose(pruned.boxes, complete.boxes[complete.scores >= 0.4], atol=1e-3)
    assert len(pruned.boxes) and model.max_score_gain
    capped_count, model.max_score_gain = chip_counts[-1], None
    engine.detect([source], 0.4)
    assert capped_count < chip_counts[-1]


@pytest.mark.parametrize("layer", ["heads", "refiner"])
@pytest.mark.parametrize("value", [torch.nan, 1e30])
def test_diverged_weights_give_no_invalid_detection(trained_run, wide_image, layer, value):
    engine = create_torch_engine(trained_run, 0)
    for name, parameter in getattr(engine.backend.model, layer).named_parameters():
        if "distances" in name or "offsets" in name:
            parameter.fill_(value)
    (detections,) = engine.detect([ArraySource(wide_image[:, :160])], 0.1)
    assert np.isfinite(detections.boxes).all() and np.isfinite(detections.scores).all()


def test_bucket_padding_keeps_detections(trained_run, demo_cache):
    sources = [ArraySource(sample.image) for sample in list(demo_cache)[:12]]
    single, batched = (create_torch_engine(trained_run, pixels).detect(sources, 0.1) for pixels in (0, 4 * 256**2))
    distances = [
        abs(expected.boxes[expected.scores > 0.3, None] - actual.boxes).max(axis=2).min(axis=1, initial=99)
        for expected, actual in zip(single, batched, strict=True)
    ]
    assert sum(map(len, distances)) > 8 and (np.concatenate(distances) < 2).mean() > 0.9


def test_tiled_detections_match_untiled_ones(trained_run, wide_image):
    backend, source = create_torch_engine(trained_run, 0).backend, ArraySource(np.pad(wide_image, ((0, 0), (0, 600))))
    untiled, tiled = (
        Engine(backend, Tiler(trained_run.settings, trained_run.fitted, size, 64)).detect([source], 0.2)[0]
        for size in (4000, 256)
    )
    best_boxes = untiled.boxes[: len(untiled) // 2]
    assert len(best_boxes) > 3 and (abs(best_boxes[:, None] - tiled.boxes).max(axis=2).min(axis=1) < 5).mean() > 0.8


def test_no_data_windows_do_not_reach_the_backend(trained_run, monkeypatch):
    engine = create_torch_engine(trained_run, 0)
    monkeypatch.delattr(TorchBackend, "_upload_canvases")
    assert len(engine.detect([ArraySource(np.zeros((3000, 3000), np.uint8))], 0)[0]) == 0


def test_wrong_band_count_is_rejected(trained_run):
    with pytest.raises(UserError, match=r"takes 1 band\(s\), but the image has 2"):
        create_torch_engine(trained_run, 0).detect([ArraySource(np.ones((2, 64, 64), np.uint8))], 0)


def test_source_hooks_select_windows_and_add_detections(trained_run):
    class MarkingSource(ArraySource):
        def list_windows(self, tiler):
            return [Window(0, 0, 100, 100), Window(0, 200, 100, 100)][: self.window_count]

        def select_regions(self, window, pixels, tiler):
            return []

        def filter_detections(self, window, pixels, detections):
            return Instances(np.array([[40.0, 40, 60, 60]]), np.ones(1), np.zeros(1, int), level=pixels[0, 0, :1])

    sources = [MarkingSource(np.tile(np.arange(300) // 2 + 1, (100, 1)).astype(np.uint8)) for _ in range(2)]
    sources[0].window_count, sources[1].window_count = 2, 0
    marked, empty = create_torch_engine(trained_run, 0).detect(sources, 0.1)
    assert marked.boxes[:, 0].tolist() == [40, 240] and marked.level.tolist() == [1, 101] and len(empty) == 0
