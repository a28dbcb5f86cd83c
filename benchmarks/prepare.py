"""sarprep beside its peers. Both sides get every core."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from common import CORES, Timing, measure_seconds, print_metrics, read_peak_gb, run_benchmarks, run_command
from generated import write_coco_set
from peers.preprocessing import compute_scipy_gre, compute_scipy_haar, estimate_scikit_learn_grid, time_kymatio

import sarprep

FIXED = "--eps", 5, "--min-pts", 5


def _time_sarprep(*arguments):
    """Time a whole command. Bytecode caching is enabled, as it is by default: a peer's imports are never timed."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    before = os.times()
    wall_seconds = run_command("sarprep", *arguments, env=environment).seconds
    after = os.times()
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Timing(wall_seconds, cpu_seconds)


def _compute_median_timing(timings):
    return Timing(*np.median(timings, axis=0).tolist())


def _benchmark_tuning(options, dataset):
    """The whole command, which also rewrites every prior map. The peer is credited with perfect scaling."""
    built, timings = options.work_directory / "built.zarr", []
    source = options.data / dataset
    _time_sarprep("build", "--dataset", dataset, "--source", source, "--cache", built, "--features=none", *FIXED)
    for repeat in range(3):
        copy = shutil.copytree(
            built, options.work_directory / str(repeat), copy_function=os.link
        )  # stored files never change
        timings.append(_time_sarprep("tune-dbscan", "--cache", copy))
        assert sarprep.open_cache(copy).dbscan != sarprep.open_cache(built).dbscan
    ours, peer_cpu_seconds = _compute_median_timing(timings), estimate_scikit_learn_grid(built)
    print_metrics(
        f"tune-dbscan {dataset}",
        **ours._asdict(),
        scikit_learn_cpu_seconds=round(peer_cpu_seconds),
        ratio=peer_cpu_seconds / CORES / ours.seconds,
        cpu_ratio=peer_cpu_seconds / ours.cpu_seconds,
    )


def benchmark_tune_ssdd(options):
    _benchmark_tuning(options, "ssdd")


def benchmark_tune_hrsid(options):
    _benchmark_tuning(options, "hrsid")


def _score_against_outlines(cache, layer):
    """On the validation images with outlines: IoU with them, weighted by the box count, and the ships kept."""
    from sarprep.priors.brightness import compute_pixel_bounds
    from sarprep.priors.grid import rasterize_outlines

    ious, kept = [], []
    for index in cache.get_nonempty_indices("val"):
        outlines = [cache.objects.get_outline(row) for row in cache.objects.get_counted_rows(index)]
        if all(outlines):
            prior = cache.read_layer(layer, index)
            ships = rasterize_outlines(prior.shape, [ring for outline in outlines for ring in outline])
            ious += [(prior & ships).sum() / (prior | ships).sum()] * len(outlines)
            kept += [prior[y0:y1, x0:x1].any() for x0, y0, x1, y1 in compute_pixel_bounds(cache[index].boxes)]
    return np.mean(ious), np.mean(kept), len(kept)


def benchmark_priors(options):
    """The contrast prior against the paper's, both fitted on the training split. Times are on one core."""
    from sarprep.priors.contrast import compute_contrast_prior, compute_peak_contrast

    for name in ("ssdd", "hrsid"):
        cache = sarprep.build(name, options.data / name, options.work_directory / f"{name}.zarr", features="none")
        paper_iou, paper_kept, ships = _score_against_outlines(cache, "prior")
        iou, kept, _ = _score_against_outlines(cache, "contrast")
        print_metrics(
            f"priors {name}, {ships} ships",
            contrast_IoU=iou,
            paper_IoU=paper_iou,
            ratio=iou / paper_iou,
            contrast_keeps=kept,
            paper_keeps=paper_kept,
        )
    images = [cache[index].image for index in range(100)]
    cv2.setNumThreads(1)
    mapping = measure_seconds(lambda: [compute_contrast_prior(image, cache.contrast_rule) for image in images], 5)
    peaks = measure_seconds(lambda: [compute_peak_contrast(image, 32) for image in images], 5)
    cv2.setNumThreads(CORES)
    print_metrics("contrast on 800×800", map_ms=1e3 * mapping / len(images), peaks_ms=1e3 * peaks / len(images))


def _list_hrsid_files(options, count):
    return sorted((options.data / "hrsid").rglob("*.jpg"))[:count]


def benchmark_filters(options):
    """Computing only, from 8-bit pixels, one image on one core for both sides."""
    import torch
    from skimage.feature import hog

    from sarprep.features.compute import compute_feature
    from sarprep.features.devices import select_device

    select_device("cpu")
    torch.set_num_threads(1)
    images = [cv2.imread(str(file), cv2.IMREAD_GRAYSCALE) for file in _list_hrsid_files(options, 10)]
    peers = {
        "hog": lambda x: hog(x, 9, (8, 8), (1, 1), block_norm="L2"),
        "gre": compute_scipy_gre,
        "haar": compute_scipy_haar,
    }
    for name, peer in peers.items():
        ours = measure_seconds(lambda n=name: [compute_feature(n, torch.from_numpy(x)[None, None]) for x in images], 5)
        peer_seconds = measure_seconds(lambda p=peer: [p(x / np.float32(255)) for x in images], 3)
        print_metrics(name, ms=100 * ours, peer_ms=100 * peer_seconds, ratio=peer_seconds / ours)
    torch.set_num_threads(CORES)


def _write_hrsid_subset(options):
    """Return a directory with `--images` evenly spaced images of HRSID and their labels, or all of HRSID."""
    files, subset = _list_hrsid_files(options, None), options.work_directory / "hrsid"
    if options.images >= len(files):
        return options.data / "hrsid"
    files = [files[index * len(files) // options.images] for index in range(options.images)]
    names = {file.name for file in files}
    (subset / "JPEGImages").mkdir(parents=True)
    (subset / "annotations").mkdir()
    for file in files:
        shutil.copy(file, subset / "JPEGImages")
    for label_name in ("train2017.json", "test2017.json"):
        labels = json.loads(next((options.data / "hrsid").rglob(label_name)).read_text())
        labels["images"] = [image for image in labels["images"] if image["file_name"] in names]
        image_ids = {image["id"] for image in labels["images"]}
        labels["annotations"] = [row for row in labels["annotations"] if row["image_id"] in image_ids]
        (subset / "annotations" / label_name).write_text(json.dumps(labels))
    return subset


def benchmark_build_hrsid(options):
    """The whole command with `--features`, against kymatio's WST alone; then the same command again.

    It takes all of HRSID, or `--images` of them. A build of the demo first fills numba's cache.
    """
    source, cache = _write_hrsid_subset(options), options.work_directory / "a.zarr"
    build = partial(_time_sarprep, "build", f"--features={options.features}", "--device=cpu")
    build("--dataset=demo", "--cache", options.work_directory / "demo.zarr")
    first = build("--dataset=hrsid", "--source", source, "--cache", cache)
    image_count, peer = len(sarprep.open_cache(cache)), time_kymatio(_list_hrsid_files(options, 3 * CORES))
    print_metrics(
        f"build of {image_count} images",
        **first._asdict(),
        ms_per_image=1e3 * first.seconds / image_count,
        kymatio_ms=1e3 * peer.seconds,
        kymatio_cpu_ms=1e3 * peer.cpu_seconds,
        ratio=peer.seconds * image_count / first.seconds,
        cpu_ratio=peer.cpu_seconds * image_count / first.cpu_seconds,
        MB_per_image=_compute_size_mb(cache) / image_count,
    )
    timings = [_time_sarprep("build", "--dataset=hrsid", "--source", source, "--cache", cache) for _ in range(3)]
    print_metrics("second build", **_compute_median_timing(timings)._asdict())


def _compute_size_mb(directory):
    return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file()) / 1e6


def _decode_image(file):
    return cv2.imread(file, cv2.IMREAD_GRAYSCALE).shape


def benchmark_reading(options):
    for name in ("ssdd", "hrsid"):
        cache = sarprep.build(name, options.data / name, options.work_directory / f"{name}.zarr", features="none")
        order = np.random.default_rng(0).permutation(len(cache)).tolist()
        files = [f"{cache.manifest.source.folder}/{cache.get_column('file')[index]}" for index in order]
        ours = measure_seconds(
            lambda c=cache, o=order: [(s.image.shape, s.prior.shape) for s in map(c.__getitem__, o)], 3
        )
        peer_seconds = measure_seconds(lambda f=files: list(map(_decode_image, f)), 3)
        print_metrics(
            f"reading {name}",
            ms=1e3 * ours / len(order),
            jpeg_ms=1e3 * peer_seconds / len(order),
            ratio=peer_seconds / ours,
        )


def _build_lsssdd(options, features):
    source = options.lsssdd or options.data / "lsssdd"
    return run_command(
        "sarprep",
        "build",
        "--dataset=lsssdd",
        "--source",
        source,
        "--cache",
        options.work_directory / "a.zarr",
        features,
    )


def benchmark_lsssdd(options):
    files = [str(file) for file in Path(options.lsssdd or options.data / "lsssdd").rglob("*_*_*.jpg")]
    with ThreadPoolExecutor(CORES) as pool:
        decoding = measure_seconds(lambda: list(pool.map(_decode_image, files)), 3)
    builds = []
    for _ in range(3):  # writing 5.8 GB makes single times vary
        builds.append(_build_lsssdd(options, "--features=none"))
        shutil.rmtree(options.work_directory / "a.zarr")
    fastest, built, slowest = sorted(builds)
    spread = f"{fastest.seconds:.1f} to {slowest.seconds:.1f}"
    print_metrics(
        "lsssdd",
        seconds=built.seconds,
        spread=spread,
        decoding=decoding,
        times=built.seconds / decoding,
        GB=built.peak_gb,
    )


def benchmark_lsssdd_features(options):
    built, count = _build_lsssdd(options, "--features=all"), len(sarprep.open_cache(options.work_directory / "a.zarr"))
    print_metrics(
        "lsssdd, all features",
        seconds=built.seconds,
        GB=built.peak_gb,
        MB_per_image=_compute_size_mb(options.work_directory) / count,
    )


def _time_first_checkpoint(cache, run):
    started = time.perf_counter()
    command_line = [Path(sys.executable).with_name("sartrain"), "fit", "--cache", cache, "--out", run]
    process, peak = subprocess.Popen(command_line, stderr=subprocess.DEVNULL), 0
    while not (run / "resume.safetensors").exists():
        assert process.poll() is None
        peak = max(peak, read_peak_gb(process.pid))
        time.sleep(0.05)
    process.kill()
    return time.perf_counter() - started, peak


def benchmark_scale(options):
    """A generated set as numerous as SARDet-100K, and a tenth of it."""
    for count in (11_600, 116_000):
        source = write_coco_set(options.work_directory / str(count), count, [48, 64, 64, 80, 96, 128])
        cache = options.work_directory / f"{count}.zarr"
        build = partial(
            run_command, "sarprep", "build", "--source", source, "--cache", cache, f"--features={options.features}"
        )
        first, rebuild = build(), build()
        opening = measure_seconds(lambda c=cache: sarprep.open_cache(c)["0000007"].image, 3)
        files = sum(path.is_file() for path in cache.rglob("*"))
        print_metrics(
            f"{count} images",
            seconds=first.seconds,
            GB=first.peak_gb,
            again=rebuild.seconds,
            opening=opening,
            files=files,
        )
    elapsed_seconds, peak = _time_first_checkpoint(cache, options.work_directory / "run")
    print_metrics("training on them", seconds_to_step_50=elapsed_seconds, GB=peak)


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        [
            benchmark_tune_ssdd,
            benchmark_tune_hrsid,
            benchmark_build_hrsid,
            benchmark_priors,
            benchmark_filters,
            benchmark_reading,
            benchmark_lsssdd,
            benchmark_lsssdd_features,
            benchmark_scale,
        ],
        lsssdd=None,
        features="all",
        images=5604,
    )
