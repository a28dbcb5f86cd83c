"""Shared by a cache's report and its figures: an image's panels, and the DBSCAN tuning surface."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from sarprep.report.drawing import PRIOR_COLOR, THUMBNAIL_SIZE, Panels, create_thumbnail, draw_labels
from sarprep.store.cache import Cache, Sample

if TYPE_CHECKING:
    from matplotlib.axes import Axes

SURFACE_COLOR_COUNT = 16


def draw_label_panel(sample: Sample, side: int = THUMBNAIL_SIZE) -> tuple[str, Image.Image]:
    thumbnail, scale = create_thumbnail(sample.image, side)
    draw_labels(thumbnail, sample.boxes, sample.oriented_boxes, 0, scale)
    return "image and labels", thumbnail


def draw_prior_panels(sample: Sample, side: int = THUMBNAIL_SIZE) -> Panels:
    panels = []
    for caption, prior in (("prior", sample.prior), ("contrast prior", sample.contrast_prior)):
        thumbnail, _ = create_thumbnail(sample.image, side)
        mask = create_thumbnail(prior * np.uint8(255), side)[0].convert("L").point(lambda value: 255 * (value > 0))
        thumbnail.paste(PRIOR_COLOR, mask=mask)
        panels.append((caption, thumbnail))
    return panels


def draw_feature_panels(cache: Cache, index: int, names: Sequence[str], side: int = THUMBNAIL_SIZE) -> Panels:
    """Return one panel for each feature in `names`, with its channels reduced to one plane."""
    panels = []
    for name in names:
        values = cache.load_feature(name, index).astype(np.float32)
        if name == "hog":  # every cell has unit norm, so show the excess of the dominant orientation
            plane = values.max(axis=0) - values.mean(axis=0)
        elif name.endswith("wst"):  # channel 0 of a scattering transform is the local mean
            plane = values[1:].mean(axis=0)
        else:
            plane = np.abs(values).mean(axis=0)
        grey = 255 * (plane / max(float(np.percentile(plane, 99.9)), 1e-9)).clip(0, 1)
        panels.append((name, create_thumbnail(grey.astype(np.uint8), side)[0]))
    return panels


def draw_tuning_surface(axes: "Axes", cache: Cache) -> None:
    """Draw the IoU of each Eps × MinPts. The colour levels are quantiles, which resolves the flat maximum."""
    from matplotlib.colors import BoundaryNorm

    assert cache.grid
    ious = np.array(cache.grid.iou)
    bounds = np.unique(np.quantile(ious, np.linspace(0, 1, SURFACE_COLOR_COUNT + 1)))
    norm = BoundaryNorm(bounds, 256) if len(bounds) > 2 else None
    mesh = axes.pcolormesh(cache.grid.min_pts, cache.grid.eps, ious, shading="nearest", norm=norm, rasterized=True)
    axes.figure.colorbar(mesh, label="IoU", format="%.3f")
    axes.plot(cache.dbscan.min_pts, cache.dbscan.eps, "x", color="red")
    axes.set(xlabel="MinPts", ylabel="Eps")
