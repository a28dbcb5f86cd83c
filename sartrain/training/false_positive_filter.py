"""A classifier that removes the kinds of false positives that a reviewer rejected, in open water.

A review has too few ships to show what the detector must keep, and the detector does not judge faint echoes at all.
So this is a copy of the open-water classifier, trained on the hard negatives against the accepted ships and
simulated ones.
"""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sarprep.raster.radiometry import invert_grey
from sarprep.utils.files import write_atomically
from sarprep.utils.hashing import hash_bytes
from sartrain.data.training_data import TrainingData
from sartrain.runs.record import RunRecord
from sartrain.runs.run import FILTER_PATTERN, Run
from sartrain.scenes.clutter import convert_to_db, smooth_power
from sartrain.simulation import networks
from sartrain.simulation.chips import add_ship
from sartrain.simulation.sea import estimate_background
from sartrain.simulation.ships import SimulatedShip, sample_length, simulate_ship
from sartrain.structures.instances import Instances

if TYPE_CHECKING:
    import onnx

logger = logging.getLogger(__name__)

SOURCE_SIZE = 64  # of the chips from which rotated inputs are sampled
MAX_CHIP_COUNT = 2000  # of each of the rejected and the accepted detections
HULL_COUNT, SIMULATED_COUNT, HELD_OUT_COUNT = 400, 3000, 1000
HULL_RADIUS_PX, MAX_BLUR_PX = 20, 1
STEP_COUNT, LEARNING_RATE = 500, 2e-3
BATCH_COUNTS = (24, 8, 32)  # rejected, accepted and simulated chips
JITTER_PX, SCALE_JITTER, CONTRAST_JITTER = 1.5, 0.1, 0.2
# The threshold is as high as these allow: real ships differ from simulated ones, and need the margin.
MAX_REJECTED_SHIP_FRACTION, MIN_KEPT_NEGATIVE_FRACTION = 0.003, 0.05
Weights = dict[str, Tensor]


def _read_contrast(data: TrainingData, image: int) -> np.ndarray:
    """Return the first band's power over the local sea's, with 0 for no-data, padded by half of `SOURCE_SIZE`."""
    cache, _ = data.locate_image(image)
    grey = data.read_bands(image, cache.band_names[:1])[0]
    power = invert_grey(grey, cache.manifest.grey)
    power /= np.median(power[grey > 0]) if grey.any() else 1
    return np.pad(power / estimate_background(np.where(grey > 0, power, 1)), SOURCE_SIZE // 2)


def _crop_at_peak(contrast: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Return the chip around the highest 3×3 mean in `box`, which is in the pixels of the unpadded image."""
    x0, y0, x1, y1 = box.astype(int).tolist()
    region = contrast[y0 : y1 + SOURCE_SIZE, x0 : x1 + SOURCE_SIZE]
    inner = smooth_power(region)[SOURCE_SIZE // 2 : 1 - SOURCE_SIZE // 2, SOURCE_SIZE // 2 : 1 - SOURCE_SIZE // 2]
    top, left = np.unravel_index(inner.argmax(), inner.shape)
    return region[top : top + SOURCE_SIZE, left : left + SOURCE_SIZE].copy()


def _read_chips(data: TrainingData, objects: Instances, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a chip at each of `objects`, and chips of the emptier sea in their images."""
    objects, chips, sea_chips = objects[rng.permutation(len(objects))[:MAX_CHIP_COUNT]], [], []
    for image in np.unique(objects.images).tolist():
        contrast = _read_contrast(data, image)
        chips += [_crop_at_peak(contrast, box) for box in objects.boxes[objects.images == image]]
        windows = np.lib.stride_tricks.sliding_window_view(contrast, (SOURCE_SIZE, SOURCE_SIZE))
        candidates = windows[tuple(rng.integers(windows.shape[:2], size=(16, 2)).T)]
        sea_chips += [*candidates[np.argsort(np.abs(candidates - 1).mean(axis=(1, 2)))[:4]]]
    return np.array(chips, np.float32), np.array(sea_chips, np.float32)


def _blur_ship(ship: SimulatedShip, rng: np.random.Generator) -> SimulatedShip:
    """Real echoes are often smoother than simulated ones, which must not make them look like false positives."""
    sigma = rng.uniform(0.1, MAX_BLUR_PX)
    compressed = ship.amplitude.astype(np.float32) ** rng.uniform(0.8, 1.2)
    amplitude = np.stack([cv2.GaussianBlur(band, (0, 0), sigma) for band in compressed])
    return ship._replace(amplitude=amplitude / amplitude.max(axis=(1, 2), keepdims=True))


def _simulate_chips(sea_chips: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return training and held-out chips of simulated ships on the real sea, which is thus no cue to the class."""
    hulls = [simulate_ship(rng, sample_length(rng, large_fraction=0.5)) for _ in range(HULL_COUNT)]
    hull_box = SOURCE_SIZE // 2 + HULL_RADIUS_PX * np.array([-1, -1, 1, 1])
    chips = []
    for index in range(SIMULATED_COUNT):
        power = sea_chips[rng.integers(len(sea_chips))][None].repeat(2, axis=0)
        add_ship(rng, power, _blur_ship(hulls[index * HULL_COUNT // SIMULATED_COUNT], rng), (0, 0))
        chips.append(_crop_at_peak(np.pad(power[rng.integers(2)].clip(0), SOURCE_SIZE // 2, "reflect"), hull_box))
    return np.array(chips[HELD_OUT_COUNT:]), np.array(chips[:HELD_OUT_COUNT])


def _augment_chips(chips: np.ndarray, rng: np.random.Generator) -> Tensor:
    """Return the network's input for rotated, scaled and shifted copies. Nearest neighbours preserve the speckle."""
    count, size = len(chips), networks.CLASSIFIER_CHIP_SIZE
    steps = np.arange(size) - size // 2
    # Half of the chips keep their range and azimuth axes, along which sidelobes lie.
    turns = np.where(rng.random(count) < 0.5, rng.random(count), rng.integers(2, size=count) / 2)
    factors = np.exp(rng.uniform(-SCALE_JITTER, SCALE_JITTER, count) + 2j * np.pi * turns)
    points = factors[:, None, None] * (steps + 1j * steps[:, None] * rng.choice([-1, 1], (count, 1, 1)))
    offsets = SOURCE_SIZE // 2 + rng.uniform(-JITTER_PX, JITTER_PX, (2, count, 1, 1))
    columns, rows = np.rint(offsets + np.array([points.real, points.imag])).astype(int)
    power = chips[np.arange(count)[:, None, None], rows, columns]
    chips_db = np.where(power > 0, convert_to_db(power), np.nan)
    chips_db += (chips_db - 3).clip(0) * rng.uniform(-CONTRAST_JITTER, CONTRAST_JITTER, (count, 1, 1))
    return torch.from_numpy(networks.encode_filter_chips(chips_db))


def _run_graph(graph: "onnx.GraphProto", weights: Weights, values: Tensor) -> Tensor:
    """Return the (N,) logits of the classifier's graph, which is a chain of layers, as a differentiable function."""
    for node in graph.node:
        parameters = [weights[name] for name in node.input if name in weights]
        if node.op_type == "Conv":
            options = {attribute.name: attribute.ints[:2] for attribute in node.attribute}
            values = functional.conv2d(values, parameters[0], parameters[1], options["strides"], options["pads"])
        elif node.op_type == "Gemm":
            values = functional.linear(values.flatten(1), *parameters)
        elif node.op_type == "Relu":
            values = values.relu()
    return values[:, 0]


def _train_graph(data: TrainingData, negatives: Instances, ships: Instances, rng: np.random.Generator) -> bytes:
    """Return an ONNX graph whose output is the log-odds that a chip shows a rejected kind."""
    import onnx  # not at module level, where every fit would load it

    (rejected, sea_chips), (accepted, _) = (_read_chips(data, objects, rng) for objects in (negatives, ships))
    simulated, held_out = _simulate_chips(sea_chips, rng)
    model = onnx.load(networks.WEIGHTS_DIRECTORY / networks.CLASSIFIER_FILE)
    initializers = [each for each in model.graph.initializer if each.data_type == onnx.TensorProto.FLOAT]
    weights = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in initializers}
    _, output_bias = (weights[name].zero_() for name in model.graph.node[-1].input[1:])
    optimizer = torch.optim.Adam([tensor.requires_grad_() for tensor in weights.values()], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, STEP_COUNT, pct_start=0.1)
    targets = (torch.arange(sum(BATCH_COUNTS)) < BATCH_COUNTS[0]).float()
    for _ in range(STEP_COUNT):
        parts = [rng.choice(*each) for each in zip((rejected, accepted, simulated), BATCH_COUNTS, strict=True)]
        optimizer.zero_grad()
        logits = _run_graph(model.graph, weights, _augment_chips(np.concatenate(parts), rng))
        functional.binary_cross_entropy_with_logits(logits, targets).backward()
        optimizer.step()
        schedule.step()

    with torch.no_grad():
        ship_logits = _run_graph(model.graph, weights, _augment_chips(held_out, rng))
        rejected_logits = _run_graph(model.graph, weights, _augment_chips(rng.choice(rejected, HELD_OUT_COUNT), rng))
        threshold = max(
            ship_logits.quantile(1 - MAX_REJECTED_SHIP_FRACTION), rejected_logits.quantile(MIN_KEPT_NEGATIVE_FRACTION)
        )
        output_bias -= threshold
        removed_fraction = (rejected_logits > threshold).float().mean()
    logger.info(f"The open-water filter removes {removed_fraction:.0%} of the hard negatives that it was trained on.")
    for each in initializers:
        each.CopyFrom(onnx.numpy_helper.from_array(weights[each.name].detach().numpy(), each.name))
    return model.SerializeToString()


def create_filter_graphs(data: TrainingData, record: RunRecord, previous_run: Run | None) -> dict[str, bytes]:
    """Return a new run's filters by digest: those of the run that it fine-tunes, and one for its hard negatives."""
    settings, splits = record.settings, record.settings.training_splits
    graphs = list(previous_run.filter_graphs) if previous_run and record.baseline else []
    is_measurement = np.array([cache.manifest.grey.reference_db is not None for cache in data.caches])
    images = np.intersect1d(data.get_split_indices(*splits), np.flatnonzero(is_measurement[data.cache_indices]))
    negatives, ships = (each[np.isin(each.images, images)] for each in (data.negatives, data.get_objects(*splits)))
    if len(negatives) and len(ships) and len(data.classes) == 1 and settings.open_water_threshold is not None:
        graphs.append(_train_graph(data, negatives, ships, np.random.default_rng(settings.seed)))
    return {hash_bytes(graph): graph for graph in graphs}


def save_filter_graphs(run_directory: Path, graphs: dict[str, bytes]) -> None:
    for digest, graph in graphs.items():
        with write_atomically(run_directory / FILTER_PATTERN.replace("*", digest)) as temporary_path:
            temporary_path.write_bytes(graph)
