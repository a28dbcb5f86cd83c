"""The statistics and parameters that a run computes from its training split before the first step."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from sarprep import Cache
from sarprep.features.compute import compute_feature
from sarprep.features.registry import FEATURES
from sarprep.geometry.oriented import has_corners
from sarprep.priors.brightness import compute_pixel_bounds
from sartrain.config.budget import TrainingStatistics
from sartrain.config.sections import GREY_BANDS, split_names
from sartrain.config.settings import Fitted, Settings, compute_zoom
from sartrain.data.sampler import AugmentationSampler
from sartrain.data.training_data import CacheSource, TrainingData, open_training_data
from sartrain.inference.skipping import compute_cell_peaks, fit_skip_threshold
from sartrain.models.registry import get_detector_class

NORMALISATION_IMAGE_COUNT = 32
NORMALISATION_CROP_SIDE = 512
SHIFT_IMAGE_COUNT = 1000
MIN_SHIFT_OBJECT_COUNT = 100
SKIPPING_IMAGE_COUNT = 500  # per class
SAMPLED_CANVAS_COUNT = 256
# The sampled crops may be dark sea without any edge, which would normalise ships to extreme values.
MIN_DEVIATIONS = {"image": 32, "canny": 0.1}


def _subsample_evenly(indices: np.ndarray, count: int) -> list[int]:
    return indices[:: max(len(indices) // count, 1)][:count].tolist()


def compute_training_statistics(data: CacheSource | TrainingData, train_share: float = 1) -> TrainingStatistics:
    data = open_training_data(data)
    objects = data.get_objects("train")
    sizes = objects.boxes[:, 2:] - objects.boxes[:, :2]
    small, typical = np.percentile(np.sqrt(sizes.prod(axis=1)), [10, 50]).tolist()
    return TrainingStatistics(
        images_with_objects=math.ceil(train_share * len(np.unique(objects.images))),
        typical_side=float(np.median(data.sizes[data.get_split_indices("train")].max(axis=1))),
        small_object=small,
        typical_object=typical,
        long_object=float(np.percentile(sizes.max(axis=1), 95)),
    )


def has_oriented_boxes(data: TrainingData) -> bool:
    corners = data.get_objects("train").corners
    return corners is not None and bool(has_corners(corners).any())


def _compute_normalisation(
    data: TrainingData, bands: Sequence[str], features: Sequence[str], device: torch.device
) -> dict[str, tuple[list[float], list[float]]]:
    moments: dict[str, list[torch.Tensor]] = {name: [] for name in ("image", *features)}
    for index in _subsample_evenly(data.get_split_indices("train"), NORMALISATION_IMAGE_COUNT):
        crop = data.read_bands(index, bands)[:, :NORMALISATION_CROP_SIDE, :NORMALISATION_CROP_SIDE]
        image = torch.tensor(crop, device=device)[None]
        for name, samples in moments.items():
            values = (image if name == "image" else compute_feature(name, image[:, :1]))[0].flatten(1).cpu().double()
            samples.append(torch.stack([values.mean(dim=1), values.square().mean(dim=1)]))
    normalisation = {}
    for name, samples in moments.items():
        mean, mean_square = torch.stack(samples).mean(dim=0)
        deviation = (mean_square - mean**2).clamp(min=MIN_DEVIATIONS.get(name, 1e-5) ** 2).sqrt()
        normalisation[name] = mean.float().tolist(), deviation.float().tolist()
    return normalisation


def _compute_centroid(weights: np.ndarray) -> np.ndarray:
    """Return the x and y of a patch's centre of mass."""
    profiles = weights.sum(axis=0), weights.sum(axis=1)
    return np.array([np.average(np.arange(len(profile)) + 0.5, weights=profile) for profile in profiles])


def estimate_label_shift(cache: Cache) -> tuple[float, float]:
    """Return the median x and y offset of the boxes' centres from their brightness centroids.

    One-based coordinates or an inclusive corner offset all labels in one direction, which a flip would reverse.
    """
    shifts = []
    for index in _subsample_evenly(cache.get_nonempty_indices("train"), SHIFT_IMAGE_COUNT):
        image, boxes = cache.read_layer("image", index), cache[index].boxes[:8]
        for box, (x0, y0, x1, y1) in zip(boxes, compute_pixel_bounds(boxes).tolist(), strict=True):
            left, top = max(x0 - 2, 0), max(y0 - 2, 0)
            patch = image[top : y1 + 2, left : x1 + 2].astype(np.float32)
            power = np.maximum(patch - patch.mean(), 0)
            if power.any() and max(patch.shape) < 64:
                shifts.append((box[:2] + box[2:]) / 2 - (_compute_centroid(power) + np.array([left, top])))
    x, y = np.median(shifts, axis=0).round(2).tolist() if len(shifts) >= MIN_SHIFT_OBJECT_COUNT else (0, 0)
    return x, y


def _fit_skip_threshold(data: TrainingData, bands: Sequence[str]) -> float | None:
    objects = data.get_objects("train")
    by_class = (np.unique(objects.images[objects.labels == label]) for label in range(len(data.classes)))
    labelled = sorted({index for images in by_class for index in _subsample_evenly(images, SKIPPING_IMAGE_COUNT)})
    typical = _subsample_evenly(data.get_split_indices("train"), SKIPPING_IMAGE_COUNT)
    peaks = {index: compute_cell_peaks(data.read_bands(index, bands[:1])[0]) for index in {*labelled, *typical}}
    examples = [(peaks[index], objects[objects.images == index]) for index in labelled]
    return fit_skip_threshold(
        [(image_peaks, image_objects.boxes, image_objects.labels) for image_peaks, image_objects in examples],
        [peaks[index] for index in typical],
    )


def _estimate_objects_per_canvas(data: TrainingData, settings: Settings, fitted: Fitted) -> float:
    sampler = AugmentationSampler(data, settings.model_copy(update={"batch_size": SAMPLED_CANVAS_COUNT}), fitted)
    return max(np.count_nonzero(~sampler.sample_batch(0).instances.ignored) / SAMPLED_CANVAS_COUNT, 1)


def fit_parameters(
    data: CacheSource | TrainingData, settings: Settings, statistics: TrainingStatistics, device: torch.device
) -> Fitted:
    data = open_training_data(data)
    cache, objects = data.main_cache, data.get_objects("train")
    sizes = objects.boxes[:, 2:] - objects.boxes[:, :2]
    bands = [] if settings.bands == GREY_BANDS else list(split_names(settings.bands))
    needs_shift = settings.turns or settings.recipe == "fast"
    label_shifts = [estimate_label_shift(source) if needs_shift else (0, 0) for source in data.caches]
    fitted = Fitted(
        classes=data.classes,
        bands=bands,
        box_conventions=[name for name in data.names if name not in settings.oriented_only] if data.names[1:] else [],
        grey=cache.manifest.grey,
        prior=cache.manifest.fit.rule,
        contrast=cache.contrast_rule if settings.clutter or settings.prior == "contrast" else None,
        skip_below=_fit_skip_threshold(data, bands) if settings.skip else None,
        adjacency=cache.manifest.adjacency,
        normalisation=_compute_normalisation(data, bands, settings.features, device),
        feature_definitions={name: FEATURES[name].definition for name in settings.features},
        label_shift=label_shifts[0],
        other_label_shifts=label_shifts[1:],
        typical_side=statistics.typical_side,
        largest_side=int(data.sizes[data.get_split_indices("train")].max()),
        object_side=float(np.percentile(sizes.max(axis=1), 99)),
        most_objects=int(np.bincount(objects.images).max()),
    )
    zooms = np.array([compute_zoom(settings, fitted, side) for side in data.sizes[objects.images].max(axis=1).tolist()])
    detector_parameters = get_detector_class(settings).fit(settings, fitted, sizes * zooms[:, None])
    objects_per_canvas = _estimate_objects_per_canvas(data, settings, fitted)
    return fitted.model_copy(update={"objects_per_canvas": objects_per_canvas, **detector_parameters})
