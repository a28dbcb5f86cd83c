"""Seconds for every command, from the shell and then from Python, on inputs of very different kinds."""

import importlib
import shutil
from pathlib import Path

from common import measure_seconds, print_metrics, run_benchmarks, run_command
from generated import write_coco_set

import sarprep
import sartrain


def _time_commands(options, name, source, dataset=None):
    for module in ("sarprep.stages.build", "sarprep.report.dataset", "sartrain.training.fitting"):
        importlib.import_module(module)  # a Python program pays for imports once
    images = options.work_directory / "inputs"
    images.mkdir()
    for file in sorted(source.rglob("*.jpg"))[:10]:
        shutil.copy(file, images)
    for file in filter(Path.is_file, source.rglob("*")):  # both interfaces find the files in memory
        file.read_bytes()
    features = "none" if dataset else "all"
    dataset_flags = ["--dataset", dataset] if dataset else []
    # Each command takes the cache and the run that its own interface made.
    cache, run, python_cache, python_run = (options.work_directory / name for name in ("a.zarr", "a", "b.zarr", "b"))
    for directory in (run, python_run):  # a trained model, since an untrained one's speed says nothing
        shutil.copytree(sartrain.open_run("ships").folder, directory)
    build = "sarprep", "build", *dataset_flags, "--source", source, "--cache", cache, "--features", features
    steps = {
        "build": (build, lambda: sarprep.build(dataset, source, python_cache, features=features)),
        "build again": (build, lambda: sarprep.build(dataset, source, python_cache, features=features)),
        "tune": (
            ("sarprep", "tune-dbscan", "--cache", cache, "--min-pts=1-49"),
            lambda: sarprep.tune_dbscan(python_cache, min_pts="1-49"),
        ),
        "info": (("sarprep", "info", cache), lambda: sarprep.open_cache(python_cache)),
        "verify": (("sarprep", "verify", cache), lambda: sarprep.verify(python_cache)),
        "report": (("sarprep", "report", cache), lambda: sarprep.write_report(python_cache)),
        "fit": (
            ("sartrain", "fit", "--cache", cache, "--out", run / "fit", "--init=ships", "--set=steps=5"),
            lambda: sartrain.fit(python_cache, python_run / "fit", init="ships", steps=5),
        ),
        "eval": (
            ("sartrain", "eval", run, "--cache", cache, "--report"),
            lambda: sartrain.evaluate(python_run, python_cache, report=True),
        ),
        "compare": (
            ("sartrain", "compare", run, "--cache", cache),
            lambda: sartrain.compare([python_run], python_cache),
        ),
        "audit": (
            ("sartrain", "audit", run, "--cache", cache, "--split=test", "--out", run / "audit.csv"),
            lambda: sartrain.audit(python_run, python_cache, python_run / "audit.csv", split="test"),
        ),
        "predict": (
            ("sartrain", "predict", run, images, "--out", run / "a.csv"),
            lambda: sartrain.predict(python_run, images),
        ),
        "export": (
            ("sarprep", "export", cache, "--format=yolo", "--out", run / "yolo"),
            lambda: sarprep.export(python_cache, "yolo", python_run / "yolo"),
        ),
        "plot priors": (
            ("sarprep", "plot", cache, "priors", "--out", run / "a.png"),
            lambda: sarprep.plot(python_cache, "priors", python_run / "a.png"),
        ),
        "plot pr": (
            ("sartrain", "plot", run, "--cache", cache, "--kind=pr", "--out", run / "a.pdf"),
            lambda: sartrain.plot(python_run, "pr", python_run / "a.pdf", cache=python_cache),
        ),
    }
    _time_steps(name, steps)


def _time_steps(name, steps):
    for step, (command_line, call) in steps.items():
        result = run_command(*command_line)
        print_metrics(f"{name}, {step}", shell=result.seconds, python=measure_seconds(call), GB=result.peak_gb)


def benchmark_model(options):
    """The commands whose time does not depend on a dataset's size."""
    for name in ("sarprep", "sartrain"):
        print_metrics(f"{name} --help", shell=run_command(name, "--help").seconds)
    directory = options.work_directory
    cache = sarprep.build(
        source=write_coco_set(directory / "set", 10, [256]), cache=directory / "a.zarr", features="none"
    )
    steps = {
        "profile": (("sartrain", "profile", "ships", "--cache", cache.url), lambda: sartrain.profile("ships", cache)),
        "export": (
            ("sartrain", "export", "ships", "--out", directory / "a.onnx"),
            lambda: sartrain.export("ships", directory / "b.onnx"),
        ),
    }
    _time_steps("ships", steps)


def benchmark_small(options):
    _time_commands(options, "ten of 256 px", write_coco_set(options.work_directory / "set", 10, [256]))


def benchmark_large(options):
    _time_commands(options, "three of 4,000 px", write_coco_set(options.work_directory / "set", 3, [4000], boxes=20))


def benchmark_land(options):
    _time_commands(
        options, "ten of bright land", write_coco_set(options.work_directory / "set", 10, [800], sea_level=420)
    )


def benchmark_crowded(options):
    _time_commands(options, "ten of 1,000 boxes", write_coco_set(options.work_directory / "set", 10, [800], boxes=1000))


def benchmark_dataset(options):
    """All of `--dataset`, without features: `prepare.py build_hrsid` times those."""
    _time_commands(options, options.dataset, options.data / options.dataset, options.dataset)


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        [benchmark_model, benchmark_small, benchmark_large, benchmark_land, benchmark_crowded, benchmark_dataset],
        dataset="ssdd",
    )
