"""`sarprep report`: one page on a cache's data, priors, features, label problems and leaks."""

import os
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from sarprep.datasets.records import SPLITS
from sarprep.priors.brightness import compute_pixel_bounds
from sarprep.report.drawing import PRIOR_COLOR
from sarprep.report.page import Section, write_page
from sarprep.report.panels import draw_feature_panels, draw_label_panel, draw_prior_panels, draw_tuning_surface
from sarprep.store.cache import Cache, open_cache
from sarprep.store.summary import format_contrast_fit, format_selection, format_summary_rows, summarize_cache
from sarprep.store.tables import iterate_rows
from sarprep.utils.outputs import check_output_paths

WORST_IMAGE_COUNT, OTHER_IMAGE_COUNT = 12, 4
MAX_SAMPLED_PIXELS = 1.5e9
HISTOGRAM_STRIDE = 4
COCO_SIZE_EDGES = [0, 32, 96, np.inf]


def _make_class_section(cache: Cache) -> Section:
    section, objects = Section("Classes and sizes"), cache.objects
    splits, sizes = np.array(cache.get_column("split"))[objects.images], np.sqrt(objects.areas)
    rows = []
    for label, name in enumerate(cache.classes):
        is_in_class = (objects.labels == label) & ~objects.ignored
        split_counts = [int((splits[is_in_class] == split).sum()) for split in SPLITS]
        rows.append([name, *split_counts, *np.histogram(sizes[is_in_class], COCO_SIZE_EDGES)[0].tolist()])
    section.add_table(["class", *SPLITS, "small", "medium", "large"], rows, "Boxes")
    size_counts = Counter(f"{width}×{height}" for height, width in cache.sizes.tolist())
    section.add_table(["size", "images"], size_counts.most_common(8), "Most common image sizes")
    with section.add_chart("Object sizes", "square root of the area, pixels", "objects") as axes:
        edges = np.linspace(0, np.percentile(sizes, 99.5), 50).tolist()
        sizes_by_split = [sizes[splits == split] for split in SPLITS]
        axes.hist(sizes_by_split, edges, histtype="stepfilled", stacked=True, label=SPLITS)
        axes.legend()
    return section


def _compute_prior_statistics(cache: Cache) -> tuple[dict[int, float], np.ndarray]:
    """Return the prior's IoU by training image index, and histograms of grey levels outside and inside boxes."""
    indices, (low, high) = cache.get_nonempty_indices("train"), cache.brightness.levels
    step = int(cache.sizes[indices].prod(axis=1).sum() // MAX_SAMPLED_PIXELS) + 1
    ious, histograms = {}, np.zeros((2, 256))
    for index in indices[::step].tolist():
        image, prior = cache.read_layer("image", index), cache.read_layer("prior", index)
        is_in_box = np.zeros(image.shape, bool)
        for x0, y0, x1, y1 in compute_pixel_bounds(cache[index].boxes).tolist():
            is_in_box[y0:y1, x0:x1] = True
        strided = np.s_[::HISTOGRAM_STRIDE, ::HISTOGRAM_STRIDE]
        inside, outside = image[is_in_box], image[strided][~is_in_box[strided]]
        intersection = np.count_nonzero(prior & is_in_box)
        ship_area = np.count_nonzero((inside >= low) & (inside <= high))
        ious[index] = float(intersection / max(int(np.count_nonzero(prior) + ship_area - intersection), 1))
        histograms += [np.bincount(values, minlength=256) for values in (outside, inside)]
    return ious, histograms


def _make_prior_section(cache: Cache, histograms: np.ndarray) -> Section:
    section = Section("Prior", f"Fitted on the training split. {format_selection(cache.dbscan.model_dump())}.")
    with section.add_chart("Brightness and the interval", "grey level", "fraction of pixels") as axes:
        for counts, name in zip(histograms, ("outside boxes", "inside boxes"), strict=True):
            axes.stairs(counts / max(counts.sum(), 1), label=name)
        low, high = cache.brightness.levels
        axes.axvspan(low, high + 1, color=PRIOR_COLOR, alpha=0.15, label="kept")
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.legend()
    if cache.grid:
        with section.add_chart("IoU of each Eps × MinPts") as axes:
            draw_tuning_surface(axes, cache)
    return section


def _make_contrast_section(cache: Cache) -> Section:
    description = format_contrast_fit(cache.contrast_fit.model_dump())
    return Section("Contrast prior", f"Fitted on a sample of the training split. Local contrast {description}.")


def _make_adjacency_section(cache: Cache) -> Section:
    section = Section("Adjacency", "Normalised co-occurrence of classes in the training images.")
    rows = zip(cache.classes, cache.adjacency[1:, 1:], strict=True)
    section.add_table(["", *cache.classes], [[name, *(f"{value:.2f}" for value in row)] for name, row in rows])
    return section


def _group_identical_images(cache: Cache) -> dict[str, list[list[str]]]:
    """Return the groups of identical images that span splits, under the last split of each: "test" or "val"."""
    images_by_digest = defaultdict(list)
    for name, split, digest in iterate_rows(cache.read_table("images"), "name", "split", "digest"):
        images_by_digest[digest].append((split, name))
    groups: dict[str, list[list[str]]] = {"test": [], "val": []}
    for images in images_by_digest.values():
        splits = {split for split, _ in images}
        if len(splits) > 1:
            groups["test" if "test" in splits else "val"].append([f"{name} ({split})" for split, name in images])
    return groups


def _make_leak_section(identical_groups: dict[str, list[list[str]]], overlaps: list[tuple[str, ...]]) -> Section:
    note = "These images share pixels with an earlier split. `sartrain eval` also gives the AP without them."
    section = Section("Leaks between splits", note if any(identical_groups.values()) or overlaps else "None was found.")
    for split, title in (("test", "across train and test"), ("val", "across train and validation")):
        rows = [[", ".join(group)] for group in identical_groups[split]]
        section.add_table([], rows, f"{len(rows)} groups of identical images {title}")
    section.add_table(["image", "split", "overlaps"], overlaps, f"{len(overlaps)} overlapping images")
    return section


def _make_problem_section(cache: Cache) -> Section:
    rows_by_kind = defaultdict(list)
    for kind, file, detail in iterate_rows(cache.read_table("problems")):
        rows_by_kind[kind].append((file, detail))
    section = Section("Label problems", "" if rows_by_kind else "None was found.")
    for kind, rows in rows_by_kind.items():
        section.add_table(["file", "detail"], rows, f"{kind}: {len(rows):,}")
    return section


def _make_gallery_section(cache: Cache, ious: dict[int, float]) -> Section:
    note = f"Of {len(ious):,} training images, those with the lowest prior IoU, then a sample of the others."
    section, ranked = Section("Gallery", note), sorted(ious, key=ious.__getitem__)
    worst, others = ranked[:WORST_IMAGE_COUNT], ranked[WORST_IMAGE_COUNT:]
    sampled_ranks = np.linspace(0, len(others) - 1, min(OTHER_IMAGE_COUNT, len(others))).astype(int)
    for index in worst + [others[rank] for rank in sampled_ranks]:
        sample, feature_panels = cache[index], draw_feature_panels(cache, index, cache.features)
        panels = [draw_label_panel(sample), *draw_prior_panels(sample), *feature_panels]
        section.add_gallery(f"{sample.name}: IoU {ious[index]:.2f}", panels)
    return section


def write_report(
    cache: str | os.PathLike[str] | Cache, out: str | os.PathLike[str] | None = None, *, overwrite: bool = False
) -> dict[str, Any]:
    """Write one HTML page on a cache's data, priors, features, label problems and leaks.

    Args:
        cache: Its path or URL, or the result of `open_cache`.
        out: The output file; by default NAME.html beside the cache.
        overwrite: Replace `out` even if it was edited, or written by another program.

    Returns:
        The path of the `report`, and the `identical_groups`, `overlapping_tiles` and `problems` that it lists.
    """
    cache = open_cache(cache)
    name = Path(cache.location.root).name
    default_directory = Path(cache.url.removeprefix("file://")).parent if cache.location.is_local else Path()
    path = Path(out) if out else default_directory / f"{name.removesuffix('.zarr')}.html"
    check_output_paths([path], overwrite, cache.source_paths)

    summary_section, summary_rows = Section("Summary"), format_summary_rows(summarize_cache(cache.url))
    summary_section.add_table([], [row for row in summary_rows.items() if row[0] not in ("cache", "source")])
    ious, histograms = _compute_prior_statistics(cache)
    identical_groups = _group_identical_images(cache)
    leaks = iterate_rows(cache.read_table("images"), "leak", "name", "split", "leaks_from")
    overlaps = [row[1:] for row in leaks if row[0] == "overlap"]
    sections = [
        summary_section,
        _make_class_section(cache),
        _make_prior_section(cache, histograms),
        _make_contrast_section(cache),
        _make_adjacency_section(cache),
        _make_leak_section(identical_groups, overlaps),
        _make_problem_section(cache),
        _make_gallery_section(cache, ious),
    ]
    write_page(path, name, sections, overwrite)
    return {
        "report": str(path),
        "identical_groups": identical_groups,
        "overlapping_tiles": len(overlaps),
        "problems": cache.manifest.counts["problems"],
    }
