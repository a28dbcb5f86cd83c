"""Accuracy for the time spent on a CPU, in fp32, on the official test sets."""

import resource

import cv2
import numpy as np
from common import PEERS, print_metrics, run_benchmarks, run_command

import sarprep
import sartrain

METRICS = ("ap", "ap50", "ap_inshore", "ap_offshore", "ap_without_leaks")


def _build_cache(options, name="ssdd"):
    return sarprep.build(name, options.data / name, options.work_directory / f"{name}.zarr", features="none")


def _compute_metrics(run, cache, **options):
    metrics = sartrain.evaluate(run, cache, device="cpu", **options)
    return {name: metrics[name] for name in METRICS if metrics[name] is not None}


def _fit_and_evaluate(options, *flags, name="ssdd"):
    cache, run = _build_cache(options, name), options.out or options.work_directory / "run"
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    result = run_command(
        "sartrain", "fit", "--cache", cache.url, "--out", run, "--device=cpu", "--precision=fp32", *flags
    )
    core_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return {"seconds": result.seconds, "core_minutes": core_seconds / 60} | _compute_metrics(run, cache)


def benchmark_sarnet(options):
    print_metrics("sarnet", **_fit_and_evaluate(options))


def benchmark_oriented(options):
    """The pretrained model, which `pipelines/ships.toml` trains."""
    metrics = sartrain.evaluate("ships", _build_cache(options), device="cpu")
    names = [*METRICS, *(name for name in metrics if name.startswith(("oriented", "length", "axis")))]
    print_metrics("ships", **{name: metrics[name] for name in names})


def benchmark_minutes(options):
    print_metrics(
        f"sarnet --minutes {options.minutes}",
        **_fit_and_evaluate(options, "--minutes", options.minutes, name=options.dataset),
    )


def benchmark_skipping(options):
    """`--run`, trained on `--dataset`, with and without skipping empty sea."""
    cache = _build_cache(options, options.dataset)
    print_metrics("skipping", **_compute_metrics(options.run, cache))
    print_metrics("--dense", **_compute_metrics(options.run, cache, dense=True))


def benchmark_other_sensors(options):
    """`--run`, trained on SSDD: on HRSID, and on SSDD's test images with their power times single-look speckle."""
    print_metrics("hrsid", **_compute_metrics(options.run, _build_cache(options, "hrsid")))
    ssdd, rng, directory = _build_cache(options), np.random.default_rng(0), options.work_directory / "speckled"
    directory.mkdir()
    template = "<object><name>ship</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"  # noqa: E501
    for sample in ssdd:
        speckled = sample.image * np.sqrt(rng.exponential(size=sample.image.shape))
        cv2.imwrite(str(directory / f"{sample.name}.bmp"), speckled.round().clip(0, 255).astype(np.uint8))
        objects = "".join(template.format(*box) for box in sample.boxes.tolist())
        (directory / f"{sample.name}.xml").write_text(f"<annotation>{objects}</annotation>")
    cache = sarprep.build(
        "ssdd", directory, options.work_directory / "speckled.zarr", features="none", eps=5, min_pts=5
    )
    print_metrics("single-look speckle", **_compute_metrics(options.run, cache))


def benchmark_faster_rcnn(options):
    print_metrics(
        "faster-rcnn + bdam", **_fit_and_evaluate(options, "--model=faster-rcnn", "--attention=bdam", "--epochs=8")
    )


def benchmark_torchvision(options):
    print_metrics("torchvision", **run_command("python", PEERS / "torchvision_ssdd.py", options.data / "ssdd").json)


if __name__ == "__main__":
    benchmarks = [
        benchmark_sarnet,
        benchmark_oriented,
        benchmark_minutes,
        benchmark_skipping,
        benchmark_other_sensors,
        benchmark_faster_rcnn,
        benchmark_torchvision,
    ]
    run_benchmarks(__doc__, benchmarks, out=None, run="runs/ssdd-sarnet", dataset="ssdd", minutes=8.0)
