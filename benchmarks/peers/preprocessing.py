"""The peers of `prepare.py`: scikit-learn's DBSCAN, SciPy's filters and kymatio's scattering."""

import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import cv2
import numpy as np
from common import CORES, Timing, measure_seconds

import sarprep
from sarprep.stages.fitting import DEFAULT_EPS, DEFAULT_MIN_PTS


def _time_scikit_learn(url, jobs):
    """Return the CPU seconds in DBSCAN alone for (position, Eps, MinPts) jobs. Reading and scoring are not timed."""
    import sklearn
    from sklearn.cluster import DBSCAN
    from threadpoolctl import threadpool_limits

    cache, cpu_seconds = sarprep.open_cache(url), 0.0
    with threadpool_limits(1), sklearn.config_context(assume_finite=True, skip_parameter_validation=True):
        DBSCAN().fit(np.zeros((1, 2)))
        for index, eps, min_pts in jobs:
            if len(points := np.argwhere(cache[index].image >= cache.brightness.low)):
                started = time.process_time()
                DBSCAN(eps=eps, min_samples=min_pts).fit(points)
                cpu_seconds += time.process_time() - started
    return cpu_seconds


def estimate_scikit_learn_grid(url):
    """Return scikit-learn's CPU seconds for the default grid, extrapolated from one cell for every tuning image.

    The sample is stratified: each ten images of similar kept pixel count get the ten Eps in a random order.
    """
    cache, rng = sarprep.open_cache(url), np.random.default_rng(0)
    indices = sorted(
        cache.get_nonempty_indices("train").tolist(),
        key=lambda index: -np.count_nonzero(cache[index].image >= cache.brightness.low),
    )
    eps = rng.permuted(np.tile(DEFAULT_EPS, (len(indices), 1)), axis=1).ravel()[: len(indices)]
    jobs = list(zip(indices, eps.tolist(), rng.choice(DEFAULT_MIN_PTS, len(indices)).tolist(), strict=True))
    with ProcessPoolExecutor(CORES, get_context("spawn")) as pool:
        cpu_seconds = sum(pool.map(partial(_time_scikit_learn, url), [jobs[core::CORES] for core in range(CORES)]))
    return len(DEFAULT_EPS) * len(DEFAULT_MIN_PTS) * cpu_seconds


def compute_scipy_gre(image):
    from scipy.ndimage import correlate1d

    full = np.exp(-abs(np.arange(-4, 5)) / 2)
    half = full * (np.arange(9) > 4) / full[5:].sum()
    ratios = []
    for axis in (0, 1):
        smooth = correlate1d(image, full / full.sum(), 1 - axis, mode="mirror") + 1e-4
        forward, backward = (correlate1d(smooth, side, axis, mode="mirror") for side in (half, half[::-1]))
        ratios.append(np.log(forward / backward))
    return np.sqrt(ratios[0] ** 2 + ratios[1] ** 2)


def compute_scipy_haar(image):
    """Each row filter runs once, and only every fourth row goes on to the columns."""
    from scipy.ndimage import correlate1d

    flat, edge, command_line = np.ones(8), np.repeat([-1.0, 1], 4), np.repeat([-1.0, 1, 1, -1], 2)
    rows = [correlate1d(image, weights / 32, 0, mode="mirror")[2::4] for weights in (flat, edge, command_line)]
    pairs = (0, edge), (1, flat), (0, command_line), (2, flat), (1, edge)
    return [correlate1d(rows[row], weights, 1, mode="mirror")[:, 2::4] for row, weights in pairs]


def time_kymatio(files):
    """Return the time for one image, computing only: the best of torch's threads and of one image on each core."""
    import torch
    from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D

    scattering = ScatteringTorch2D(2, (800, 800))
    images = [torch.from_numpy(cv2.imread(str(file), cv2.IMREAD_GRAYSCALE)) / 255 for file in files]

    def time_mapping(map_function):
        list(map_function(scattering, images[:CORES]))
        started = time.process_time()
        wall_seconds = measure_seconds(lambda: list(map_function(scattering, images)))
        return wall_seconds / len(images), (time.process_time() - started) / len(images)

    timings = [time_mapping(map)]
    with ThreadPoolExecutor(CORES, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        timings.append(time_mapping(pool.map))
    torch.set_num_threads(CORES)
    return Timing(*np.min(timings, axis=0).tolist())
