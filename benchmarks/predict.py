"""Whole scenes beside YOLO under SAHI, and single images beside YOLO: the faster of YOLO26n and YOLO11n.

The single-image benchmarks take all of a dataset's test files: from `--files` (a directory, or a text file of paths),
else from `--cache`, else from a cache that they build. `--images N` takes N of them, evenly spread.
"""

import json
import os
import shutil
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
from common import PEERS, measure_seconds, print_metrics, run_benchmarks, run_command

import sarprep
import sartrain

MATCH_DISTANCE_M = 200


def _find_product(options):
    """`--scene` is a directory with a full-size .SAFE, and ships.csv with the longitude and latitude of its ships."""
    return next(Path(options.scene).glob("*.SAFE"))


def _find_measurement(options):
    return next(_find_product(options).glob("measurement/*-vv-*"))


def _predict_scene(options, source, *flags):
    """The whole command, and the longitude and latitude of each detection."""
    out = options.work_directory / "ships.geojson"
    result = run_command("sartrain", "predict", "ships", source, "--out", out, "--device", options.device, *flags)
    rows = [feature["properties"] for feature in json.loads(out.read_text())["features"]]
    return result, np.array([(row["longitude"], row["latitude"]) for row in rows]).reshape(-1, 2)


def _compute_position_errors(options, lonlats):
    """The metres from each true ship to the nearest detection."""
    import pyproj  # the benchmarks on single images run without the geospatial libraries

    truth = np.loadtxt(Path(options.scene, "ships.csv"), delimiter=",", skiprows=1, usecols=(2, 3))
    pairs = np.broadcast_arrays(*lonlats.T[:, :, None], *truth.T[:, None])
    return pyproj.Geod(ellps="WGS84").inv(*pairs)[2].min(axis=0)


def _print_scene_metrics(options, name, result, lonlats, **extra_metrics):
    errors = _compute_position_errors(options, lonlats)
    is_detected = errors < MATCH_DISTANCE_M
    metrics = {
        "ships": f"{is_detected.sum()} of {len(is_detected)}",
        "false_positives": int(len(lonlats) - is_detected.sum()),
    }
    print_metrics(
        name,
        seconds=result.seconds,
        GB=result.peak_gb,
        **metrics,
        median_metres=float(np.median(errors[is_detected])),
        **extra_metrics,
    )


def benchmark_scene(options):
    """On an H100 the target is 15 s."""
    _predict_scene(options, _find_product(options))  # the files are then in memory, as they are for the peer
    _print_scene_metrics(options, "scene", *_predict_scene(options, _find_product(options)))
    _print_scene_metrics(
        options,
        "with --report",
        *_predict_scene(options, _find_product(options), "--report", options.work_directory / "ships.html"),
    )


def benchmark_dense(options):
    (_, screened), (result, lonlats) = (
        _predict_scene(options, _find_product(options), *flags) for flags in ((), ["--dense"])
    )
    in_dense, in_screened = (
        _compute_position_errors(options, lonlats) < MATCH_DISTANCE_M for lonlats in (lonlats, screened)
    )
    _print_scene_metrics(options, "--dense", result, lonlats, ships_only_in_dense=int((in_dense & ~in_screened).sum()))


def benchmark_zipped(options):
    archive, measurement = options.work_directory / f"{_find_product(options).stem}.zip", _find_measurement(options)
    member = str(measurement.relative_to(options.scene))
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.write(measurement, member)
    with zipfile.ZipFile(archive) as file, open(os.devnull, "wb") as null_file:
        inflating = measure_seconds(lambda: shutil.copyfileobj(file.open(member), null_file, 1 << 20))
    _print_scene_metrics(
        options,
        "zip",
        *_predict_scene(options, archive, "--report", options.work_directory / "ships.html"),
        inflating=inflating,
    )


def benchmark_rough_sea_and_land(options):
    """A full-size scene of spiky single-look clutter, laid on the open Atlantic and then on Mali."""
    import rasterio
    from rasterio.control import GroundControlPoint

    with rasterio.open(_find_measurement(options)) as original:
        profile, (points, crs) = original.profile, original.gcps
    rng, (height, width) = np.random.default_rng(0), (profile["height"], profile["width"])
    swell = np.kron(rng.gamma(3, 1 / 3, (256, width // 4 + 1)), np.ones((4, 4)))[:, :width]
    band = (150 * np.sqrt(swell * rng.exponential(size=swell.shape)) + 1).astype(np.uint16)
    path = options.work_directory / _find_measurement(options).name
    with rasterio.open(path, "w", **profile) as file:
        for top in range(0, height, len(band)):
            file.write(
                np.roll(band, top, axis=1)[: height - top], 1, window=((top, min(top + len(band), height)), (0, width))
            )
    for name, east, north in (("rough sea", -35, 0), ("all land", -5, -32)):
        with rasterio.open(path, "r+") as file:
            file.gcps = [GroundControlPoint(p.row, p.col, p.x + east, p.y + north, p.z) for p in points], crs
        result, lonlats = _predict_scene(options, path)
        print_metrics(name, seconds=result.seconds, GB=result.peak_gb, detections=len(lonlats))


def benchmark_sahi(options):
    """Both whole, from the product's file."""
    ours, _ = _predict_scene(options, _find_product(options))
    peer = run_command(
        options.yolo_python,
        PEERS / "yolo_sahi.py",
        _find_measurement(options).resolve(),
        options.device,
        cwd=options.work_directory,
    )
    print_metrics("YOLO under SAHI", **peer.json, ours=ours.seconds, ratio=peer.json["seconds"] / ours.seconds)


def _list_test_files(options, name):
    if options.files:
        source = Path(options.files)
        files = sorted(source.iterdir()) if source.is_dir() else source.read_text().splitlines()
    else:
        build = partial(
            sarprep.build, name, options.data / name, options.work_directory / f"{name}.zarr", features="none"
        )
        cache = sarprep.open_cache(options.cache) if options.cache else build()
        files = [
            Path(cache.manifest.source.folder, cache.get_column("file")[p]) for p in cache.get_split_indices("test")
        ]
    count = min(int(options.images) or len(files), len(files))
    return [os.path.abspath(files[index * len(files) // count]) for index in range(count)]


def _compare_with_yolo(options, name, run, size):
    """Images per second from a test split's JPEG files, each side after its warm-up, on the same cores."""
    run, files, rates = sartrain.open_run(run), _list_test_files(options, name), {}
    for label, dense in ((name, False), (f"{name} --dense", True)):
        predict = partial(sartrain.predict, run, device=options.device, dense=dense)
        # A GPU has to see each shape once. On a CPU, the warm-up only loads the model.
        warm_up = measure_seconds(partial(predict, files[:4] if options.device == "cpu" else files))
        rates[label] = len(files) / measure_seconds(partial(predict, files), options.repeats)
        print_metrics(label, files=len(files), images_per_second=rates[label], warm_up_seconds=warm_up)
    (listing := options.work_directory / "files.txt").write_text("\n".join(files))
    arguments = listing, size, options.device, "--gpu-processes", options.gpu_processes
    for category, peer in run_command(
        options.yolo_python, PEERS / "yolo.py", *arguments, cwd=options.work_directory
    ).json.items():
        ratios = {f"ratio of {label}": rate / peer["rate"] for label, rate in rates.items()}
        print_metrics(f"YOLO {category}", configuration=peer["configuration"], images_per_second=peer["rate"], **ratios)


def benchmark_yolo_ssdd(options):
    _compare_with_yolo(options, "ssdd", options.run, 640)


def benchmark_yolo_hrsid(options):
    _compare_with_yolo(options, "hrsid", options.hrsid_run, 800)


def benchmark_oriented(options):
    """`ships` beside the upright `--run`, on SSDD's test files."""
    files = _list_test_files(options, "ssdd")
    functions = [
        partial(sartrain.predict, sartrain.open_run(run), files, device=options.device)
        for run in (options.run, "ships")
    ]
    upright, oriented = np.min([[measure_seconds(function) for function in functions] for _ in range(3)], axis=0)
    print_metrics(
        "oriented",
        images_per_second=len(files) / oriented,
        upright=len(files) / upright,
        times_slower=oriented / upright,
    )


if __name__ == "__main__":
    runs = {"run": "runs/ssdd-sarnet", "hrsid_run": "runs/hrsid-sarnet"}
    benchmarks = [
        benchmark_scene,
        benchmark_dense,
        benchmark_zipped,
        benchmark_rough_sea_and_land,
        benchmark_sahi,
        benchmark_yolo_ssdd,
        benchmark_yolo_hrsid,
        benchmark_oriented,
    ]
    inputs = {"scene": "data/scene", "files": "", "cache": "", "images": 0}
    run_benchmarks(
        __doc__, benchmarks, device="cpu", yolo_python=sys.executable, gpu_processes=1, repeats=3, **inputs, **runs
    )
