import json
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from rasterio import Affine
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import sarprep
import sartrain
from sarprep import UserError
from sarprep.utils.terminal import describe_error
from sartrain.cli import app
from sartrain.config.sections import BUILT_IN_NAMES
from sartrain.evaluation.metrics import Matches
from sartrain.runs.record import read_record
from tests.sartrain.support import MINIMAL_SETTINGS, fit_until_step, format_set_options, hash_weights_and_logs
from tests.support import (
    ROOT,
    create_speckled_image,
    format_voc,
    hash_files,
    make_dataset,
    start_command,
    wait_until,
    write_file,
    write_tiff,
)


def fit_minimal(*arguments, **overrides):
    return sartrain.fit(*arguments, **MINIMAL_SETTINGS | overrides)


def test_run_stores_its_validation_metrics_and_tensorboard_log(trained_run):
    assert {path.name for path in trained_run.folder.iterdir()} >= {"run.json", "best.safetensors", "last.safetensors"}
    metrics = sartrain.evaluate(trained_run, split="val")
    assert (metrics["ap"], metrics["threshold"]) == (trained_run.outcome.validation["ap"], trained_run.threshold)
    events = EventAccumulator(str(trained_run.folder / "tensorboard")).Reload().Scalars("loss")
    expected = [row["loss"] for row in trained_run.log() if "loss" in row]
    assert [event.value for event in events] == pytest.approx(expected) and expected[-1] < expected[0]


def test_killed_run_resumes_to_identical_files(small_cache):
    settings = MINIMAL_SETTINGS | {"model": "faster-rcnn", "epochs": 5, "optimizer": "sgd", "validations": 1}
    process = start_command("sartrain", "fit", "--cache", small_cache.url, "--out=run", *format_set_options(settings))
    wait_until(Path("run/resume.safetensors").exists)
    process.send_signal(signal.SIGKILL)
    process.communicate()
    assert read_record(Path("run")).outcome is None
    with pytest.raises(UserError, match="epochs 5, not 6"):
        sartrain.fit(out="run", resume=True, epochs=6)
    resumed = sartrain.fit(out="run", resume=True)
    assert hash_weights_and_logs(resumed) == hash_weights_and_logs(sartrain.fit(small_cache, **settings))


def test_run_resumes_after_a_full_disk(small_cache):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    expected = hash_weights_and_logs(fit_minimal(small_cache, epochs=2))
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(OSError) as error:
            fit_minimal(small_cache, "run", epochs=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "space" in describe_error(error.value)
    assert hash_weights_and_logs(sartrain.fit(out="run", resume=True)) == expected


def test_best_weights_are_those_of_the_best_validation(small_cache, monkeypatch):
    compute_metrics, aps = Matches.compute_metrics, iter([0.2, 0.6, 0.4])
    monkeypatch.setattr(Matches, "compute_metrics", lambda *args: compute_metrics(*args) | {"ap_uncapped": next(aps)})
    run = fit_minimal(small_cache, epochs=3, validations=3)
    assert run.outcome.epoch == 2
    best, last = (load_file(run.folder / f"{name}.safetensors") for name in ("best", "last"))
    assert any(not np.array_equal(best[name], last[name]) for name in last)


def test_fit_replaces_a_run_only_with_overwrite_and_leaves_none_of_its_files(small_cache):
    first, second = (fit_minimal(small_cache, steps=1, seed=seed) for seed in (0, 1))
    assert (str(first.folder), str(second.folder)) == ("runs/small-sarnet", "runs/small-sarnet-2")
    assert hash_weights_and_logs(first) != hash_weights_and_logs(second)
    with pytest.raises(UserError, match="already holds a run"):
        fit_minimal(small_cache, first.folder)
    with pytest.raises(UserError, match="not sartrain's"):
        fit_minimal(small_cache, write_file(Path("other/run.json"), "{}").parent, overwrite=True)
    with pytest.raises(UserError, match="not a run"):
        fit_minimal(small_cache, "runs", overwrite=True)
    for name in ("tensorboard/events.old", "scores/old.npz", "report-test.html", "graph-old.onnx"):
        write_file(second.folder / name, "")
    replaced = fit_minimal(small_cache, second.folder, overwrite=True, steps=1)
    assert hash_weights_and_logs(replaced) == hash_weights_and_logs(first)
    names = [sorted(name.partition("tfevents")[0] for name in hash_files(run.folder)) for run in (first, replaced)]
    assert names[0] == names[1]


def test_oriented_boxes_require_sarnet_and_oriented_labels(small_cache):
    with pytest.raises(UserError, match="cannot be combined with --model fcos"):
        sartrain.fit(small_cache, model="fcos", boxes="oriented")
    with pytest.raises(UserError, match="requires rotated labels or outlines"):
        sartrain.fit(small_cache, boxes="oriented")


def test_non_finite_loss_stops_training(small_cache):
    with pytest.raises(UserError, match="non-finite"):
        fit_minimal(small_cache, "run", learning_rate=1e30, epochs=3)
    assert not list(Path("run").glob("*.safetensors"))


def test_unfinished_run_is_usable_and_resumes_after_the_cache_is_retuned(small_cache, caplog):
    cache, settings = shutil.copytree(small_cache.url, "copy.zarr"), MINIMAL_SETTINGS | {"attention": "bdam"}
    fit_until_step(1, cache, "early", epochs=2, **settings)
    with pytest.raises(UserError, match="has not yet saved any weights"):
        sartrain.evaluate("early")
    fit_until_step(6, cache, "run", epochs=2, **settings)
    for use_run in (
        lambda: sartrain.evaluate("run"),
        lambda: sartrain.predict("run", small_cache[0].image),
        lambda: sartrain.fit(cache, "next", init="run", steps=1, crop=64),
    ):
        caplog.clear()
        use_run()
        assert "run is unfinished: using its best weights so far, of epoch 1" in caplog.text
    assert not Path("run/scores").exists()

    complete = sartrain.fit(cache, "complete", epochs=2, **settings)
    assert sarprep.tune_dbscan(cache, "1", "40").dbscan != small_cache.dbscan
    resumed = sartrain.fit(out="run", resume=True, speedup="none")
    assert hash_weights_and_logs(resumed) == hash_weights_and_logs(complete)
    with pytest.raises(UserError, match="another prior"):
        sartrain.fit(out="complete", resume=True)


def test_bdam_reads_the_contrast_prior_of_a_format_1_cache(monkeypatch):
    from sartrain.models.attention import BDAM

    cache = sarprep.open_cache(ROOT / "tests/formats/1/cache.zarr")
    run = fit_minimal(cache, attention="bdam", prior="contrast", steps=1, image_size=int(cache.sizes.max()))
    priors, forward = [], BDAM.forward
    monkeypatch.setattr(BDAM, "forward", lambda *arguments: priors.append(arguments[2]) or forward(*arguments))
    run.fitted = run.fitted.model_copy(update={"typical_side": run.settings.image_size})
    sartrain.predict(run, cache[0].image, dense=True)
    height, width = cache[0].image.shape
    assert np.array_equal(priors[0][0, 0, :height, :width], cache[0].contrast_prior)
    assert not np.array_equal(cache[0].prior, cache[0].contrast_prior)


def test_train_on_validation_marks_the_validation_images_as_leaked(small_cache):
    runs = [fit_minimal(small_cache, epochs=1, train_on=splits) for splits in ("train", "train+val")]
    assert [run.log()[-1]["step"] for run in runs] == [4, 5] and runs[1].settings.validations == 1
    assert [sartrain.evaluate(run, split="val")["leaked_images"] for run in runs] == [0, 1]


def test_fit_on_two_caches_validates_on_both_and_resumes(small_cache, build_cache, tmp_path):
    other = build_cache(make_dataset(tmp_path / "other", "dota", count=14, size=(64, 64)), "other")
    settings = MINIMAL_SETTINGS | {"boxes": "oriented", "epochs": 2, "oriented_only": "other"}
    options = ["fit", "--cache", small_cache.url, "--cache", other.url, "--json", *format_set_options(settings)]
    run = sartrain.open_run(json.loads(CliRunner().invoke(app, options, catch_exceptions=False).stdout)["run"])
    assert run.folder.name == "small-other-sarnet" and run.fitted.box_conventions == ["small"]
    assert {"ap", "other/ap"} <= run.outcome.validation.keys()
    assert len(run.read_training_images()) == sum(sample.split != "test" for sample in [*small_cache, *other])

    fit_until_step(12, [small_cache, other], "interrupted", **settings)
    with pytest.raises(UserError, match="other images or labels"):
        sartrain.fit(small_cache, "interrupted", resume=True)
    assert hash_weights_and_logs(sartrain.fit(out="interrupted", resume=True)) == hash_weights_and_logs(run)
    with pytest.raises(UserError, match="'small' for oriented_only"):
        sartrain.fit([small_cache, other], **settings | {"oriented_only": "small"})


def test_fit_takes_bands_and_pixel_size_from_the_cache_after_its_source_is_removed(build_cache, tmp_path):
    import rasterio

    for index in range(10):
        image, objects = create_speckled_image(index)
        power = (image / 255).astype(np.float32) ** 2 + 1e-4
        georeference = {"crs": "EPSG:32631", "transform": Affine(20, 0, 5e5 + 1e4 * index, 0, -20, 6e6)}
        path = write_tiff(tmp_path / f"dataset/{index}.tif", np.stack([power, power[::-1] / 4]), **georeference)
        with rasterio.open(path, "r+") as dataset:
            dataset.descriptions = "VV", "VH"
        write_file(path.with_suffix(".xml"), format_voc([("0", box) for _, box in objects]))
    cache = build_cache(tmp_path / "dataset", units="power")
    shutil.rmtree(tmp_path / "dataset")

    run = fit_minimal(cache, steps=2, crowds=1, degrade=1, maritime=True)
    assert run.fitted.bands == ["VV", "VH"] and run.settings.maritime
    assert run.settings.pixel_size == pytest.approx(20 / 0.9996, abs=0.01)  # UTM's scale factor
    assert len(run.fitted.normalisation["image"][0]) == 2 and sartrain.evaluate(run)["images"] == 1
    single_band = fit_minimal(cache, steps=1, bands="VH")
    assert single_band.fitted.bands == ["VH"] and not single_band.settings.maritime
    assert single_band.fitted.normalisation["image"][0] == run.fitted.normalisation["image"][0][1:]
    with pytest.raises(UserError, match=r"'HH' for bands: .* has VV, VH, grey"):
        fit_minimal(cache, bands="HH")
    with pytest.raises(UserError, match="1 input band"):
        sartrain.fit(cache, init=single_band.folder, bands="VV,VH", steps=1)


@pytest.mark.parametrize(("name", "class_count"), [("aircraft", 6), ("roboflow", 1)])
def test_real_samples_train_with_oriented_boxes(name, class_count, real_data, build_cache, tiny_settings):
    run = sartrain.fit(build_cache(real_data / name), steps=4, boxes="oriented", image_size=256, **tiny_settings)
    assert len(run.fitted.classes) >= class_count and max(row.get("loss/refiner_oriented", 0) for row in run.log()) > 0
    assert "oriented_ap50" in sartrain.evaluate(run)


@pytest.mark.slow
@pytest.mark.parametrize("model", BUILT_IN_NAMES["model"])
def test_every_detector_overfits_a_few_real_images(model, real_data, tmp_path):
    root = real_data / "ssdd/BBox_SSDD/voc_style"
    for name in ("000002", "000003", "000004", "000006"):
        for file in (f"JPEGImages/{name}.jpg", f"Annotations/{name}.xml"):
            write_file(tmp_path / "subset" / file, (root / file).read_bytes())
    cache = sarprep.build("ssdd", tmp_path / "subset", features="none")
    no_augmentation = {
        "turns": False,
        "mosaic": 0,
        "mixup": 0,
        "scale_jitter": 0,
        "gain_jitter": 0,
        "resize_each": True,
    }
    side = 512 if model in ("retinanet", "fcos") else 256  # their finest cells are wider than a halved ship
    model_settings = {"backbone": "resnet18.tv_in1k", "width": 64, "image_size": side, "crop": side, "batch_size": 2}
    epochs = {"detr": 170, "yolox": 300}.get(model, 100)
    if model == "detr":  # its COCO weights set its size
        model_settings |= {"backbone": "resnet50.tv_in1k", "width": 256}
    run = sartrain.fit(
        cache, model=model, attention="bdam", epochs=epochs, frozen_norm=True, **no_augmentation | model_settings
    )
    assert sartrain.evaluate(run, split="train")["ap50"] > 0.9
