import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import sartrain
from sarprep import UserError
from sartrain.cli import app
from sartrain.data.training_data import open_training_data
from sartrain.inference.engine import Engine
from sartrain.inference.tiling import ArraySource, Tiler
from sartrain.inference.torch_backend import TorchBackend
from sartrain.onnx import tracing
from sartrain.runs import onnx_export
from sartrain.runs.checkpoints import save_tensors
from sartrain.structures.instances import Instances
from sartrain.training.validation import Validator
from tests.support import ROOT, create_speckled_image, flip_byte, format_dota, invoke_app, write_file


@pytest.fixture(scope="module")
def images(demo_cache):
    crowded = [sample.image for sample in demo_cache if len(sample.boxes) > 2][:6]
    return [
        *crowded,
        np.hstack([crowded[0][:157, :155], crowded[1][:157]]),
        crowded[2][:9, :33],
        np.ones((70, 40), np.uint8),
    ]


def detect_dense(run, backend, images, min_score):
    return Engine(backend, Tiler(run.settings, run.fitted, dense=True)).detect(map(ArraySource, images), min_score)


def assert_matches_torch(run, images, results, min_score):
    settings = run.settings.model_copy(update={"precision": "fp32"})
    expected_results = detect_dense(
        run, TorchBackend(run.load_model(), settings, torch.device("cpu")), images, min_score
    )
    for actual, expected in zip(results, expected_results, strict=True):
        for name, tolerance in {"boxes": 0.2, "scores": 0.01, "labels": 0, "outlines": 0.5}.items():
            np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=tolerance)
    assert sum(map(len, expected_results)) > 6 and len(expected_results[-1]) == 0


def copy_as_two_band_run(run, run_directory):
    """Return a calibrated copy of `run` whose first layers read a weighted mean of two bands."""
    shutil.copytree(run.folder, run_directory)
    normalisation = {"image": tuple(2 * values for values in run.fitted.normalisation["image"])}
    update = {"bands": ["VV", "VH"], "normalisation": normalisation, "score_calibration": (1.3, 0.4)}
    weights, parameter_count = run.load_weights(), run.outcome.parameters
    for name, values in weights.items():
        if values.ndim == 4 and values.shape[1] == 1:
            weights[name] = torch.cat([0.75 * values, 0.25 * values], dim=1)
            parameter_count += values.numel()
    outcome = run.outcome.model_copy(update={"parameters": parameter_count})
    run.record.model_copy(update={"fitted": run.fitted.model_copy(update=update), "outcome": outcome}).save(
        run_directory
    )
    save_tensors(run_directory / "best.safetensors", weights)
    return sartrain.open_run(run_directory)


def test_added_two_band_graph_matches_torch_and_holds_no_weights_or_paths(oriented_run, images):
    run = copy_as_two_band_run(oriented_run, Path("run"))
    assert run.onnx_backend is None  # it trained for less than MIN_TRAINING_SECONDS
    onnx_export.add_graph(run)
    backend, images = run.onnx_backend, [np.stack([image, image // 2]) for image in images]
    assert_matches_torch(run, images, detect_dense(run, backend, images, 0.2), 0.2)
    assert str(ROOT).encode() not in backend.graph
    assert not any(array.tobytes() in backend.graph for array in backend.weights.values() if array.size > 100)


def test_pretrained_graph_matches_current_decoding(images):
    """Stored graphs have no version, so a change in decoding must be enabled by a new field of `Fitted`."""
    run = sartrain.open_run("ships")
    assert_matches_torch(run, images, detect_dense(run, run.onnx_backend, images, 0.2), 0.2)


def test_fine_tuned_run_reuses_the_graph_with_the_new_weights(build_cache, images):
    source = Path("source")
    for seed in range(10):
        image, objects = create_speckled_image(seed)
        write_file(source / f"{seed}.png", image)
        write_file(source / f"{seed}.txt", format_dota([("ship", box) for _, box in objects]))
    cache, settings = build_cache(source), {"init": "ships", "steps": 2, "batch_size": 2, "device": "cpu"}
    run = sartrain.fit(cache, **settings)
    assert run.onnx_backend.graph == sartrain.open_run("ships").onnx_backend.graph
    assert run.weights_digest != sartrain.open_run("ships").weights_digest
    assert_matches_torch(run, images, detect_dense(run, run.onnx_backend, images, 0.2), 0.2)
    validator = Validator(run.load_model(), open_training_data(cache), run.settings, run.fitted)
    (expected,) = validator.match_detections()
    validator.graph = run.onnx_backend.graph
    (actual,) = validator.match_detections()
    assert len(expected.detections) and actual.detections.scores == pytest.approx(expected.detections.scores, abs=1e-3)
    assert sartrain.fit(cache, image_size=128, **settings).onnx_backend is None  # the graph holds the zoom


def assert_exported_file_matches_torch(run, images):
    path = write_file(Path("a.onnx"), "another model")
    invoke_app(app, "export", run.name, "--out", path, "--overwrite")
    session = onnxruntime.InferenceSession(path)
    assert [(value.name, value.shape) for value in session.get_inputs()] == [("image", ["height", "width"])]
    results = [Instances(*session.run(None, {"image": image})) for image in images]
    assert_matches_torch(run, images, results, run.threshold)


def test_export_of_a_stored_graph_matches_torch(images):
    assert_exported_file_matches_torch(sartrain.open_run("ships"), images)


@pytest.mark.slow
def test_export_of_a_run_without_a_graph_matches_torch(oriented_run, images):
    assert_exported_file_matches_torch(oriented_run, images)


def test_stale_or_corrupt_graph_is_ignored():
    original = ROOT / "tests/formats/2/run"
    run = Path(shutil.copytree(original, "run"))
    assert sartrain.open_run(run).onnx_backend
    write_file(run / "run.json", (run / "run.json").read_text().replace('"image_size": ', '"image_size": 1'))
    assert sartrain.open_run(run).onnx_backend is None
    shutil.copy(original / "run.json", run)
    flip_byte(next(run.glob("*.onnx")), offset=5000)
    assert sartrain.open_run(run).onnx_backend is None


def test_export_rejects_prior_models_and_foreign_files(trained_run):
    with pytest.raises(UserError, match="reads a prior map"):
        sartrain.export(trained_run, "a.onnx")
    with pytest.raises(UserError, match="--overwrite"):
        sartrain.export("ships", write_file(Path("theirs.onnx"), "another model"))


def test_exporter_failure_is_reported_and_keeps_the_run(demo_cache, tiny_settings, monkeypatch, caplog):
    def fail_export(*_args, **_kwargs):
        raise RuntimeError("step 1 of 3 failed") from NotImplementedError("aten.example has no translation")

    monkeypatch.setattr(torch.export, "export", fail_export)
    monkeypatch.setattr(onnx_export, "MIN_TRAINING_SECONDS", 0)
    run = sartrain.fit(demo_cache, steps=2, **tiny_settings)
    assert "NotImplementedError: aten.example has no translation" in caplog.text
    assert run.is_finished and run.onnx_backend is None and len(sartrain.predict(run, demo_cache[0].image)) == 1
    with pytest.raises(UserError, match="has no translation"):
        sartrain.export(run, "a.onnx")
    assert not Path("a.onnx").exists()


def test_graph_that_fixes_the_traced_size_fails_verification():
    class SizeDependent(torch.nn.Module):
        def forward(self, image):
            scores = image.float()[: 96 if torch.compiler.is_exporting() else None].amax(dim=1)
            return scores + 1, scores, scores + 2

    graph = tracing._trace_module(SizeDependent().eval(), {}, is_oriented=False).SerializeToString()
    with pytest.raises(ValueError, match=r"torch's 240"):
        tracing._verify_graph(graph, {}, SizeDependent(), {})
