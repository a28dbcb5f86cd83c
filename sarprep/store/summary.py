"""A cache's summary, from its root metadata alone."""

import os
from typing import Any

from sarprep.store.location import Location
from sarprep.store.manifest import read_manifest
from sarprep.utils.terminal import format_aligned_rows


def summarize_cache(url: str | os.PathLike[str]) -> dict[str, Any]:
    location = Location(url)
    manifest = read_manifest(location)
    fit = manifest.fit
    return {
        "cache": location.url,
        "format_version": manifest.format_version,
        "source": manifest.source.model_dump(),
        "label_format": manifest.label_format,
        "classes": manifest.classes,
        "bands": manifest.band_names,
        **manifest.counts,
        "grey": manifest.grey.model_dump(),
        "brightness": fit.brightness.model_dump(),
        "dbscan": fit.dbscan.model_dump() | {"tuned": fit.tuned},
        "grid_cells": len(fit.grid.eps) * len(fit.grid.min_pts) if fit.grid else 0,
        "contrast": fit.contrast.model_dump() if fit.contrast else None,
        "features": manifest.features,
    }


def format_selection(selection: dict[str, Any]) -> str:
    outline_iou = "" if selection["outline_iou"] is None else f"; IoU with outlines {selection['outline_iou']:.3f}"
    return (
        f"Eps {selection['eps']:g}, MinPts {selection['min_pts']}: IoU {selection['iou']:.3f}; "
        f"{selection['ships_kept']:.1%} of objects keep a prior pixel{outline_iou}"
    )


def format_contrast_fit(fit: dict[str, Any] | None) -> str:
    if fit is None:
        return "computed when it is read; `sarprep build --cache` stores it"
    return (
        "over {threshold:g}, Eps {eps:g}, MinPts {min_pts}: ".format(**fit["rule"])
        + f"IoU with the objects {fit['outline_iou']:.3f}; {fit['ships_kept']:.1%} of objects keep a prior pixel"
    )


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


def format_summary_rows(summary: dict[str, Any]) -> dict[str, str]:
    source = summary["source"]
    selection_method = f"best of {summary['grid_cells']} cells" if summary["dbscan"]["tuned"] else "as given"
    ignored = f", and {summary['ignored_boxes']:,} ignored" if summary["ignored_boxes"] else ""
    oriented = f"; {summary['oriented_boxes']:,} have an oriented box" if summary["oriented_boxes"] else ""
    leaks = f"{_format_counts(summary['leaks'])} images share pixels with an earlier split"
    rows = {
        "cache": f"{summary['cache']} (format {summary['format_version']})",
        "source": f"{source['folder'] or source['dataset']} ({summary['label_format'].upper()} labels)",
        "images": f"{summary['images']:,}: {_format_counts(summary['splits'])}; {summary['empty_images']:,} are empty",
        "boxes": f"{summary['boxes']:,}: {_format_counts(summary['boxes_by_class'])}{ignored}{oriented}",
        "negatives": f"{summary['negatives']:,} rejected detections" if summary["negatives"] else "",
        "tags": _format_counts(summary["tags"]),
        "bands": ", ".join(summary["bands"]),
        "units": _format_counts(summary["units"]),
        "brightness": "median {median:.1f}, max {max:.1f}, low {low:.1f}".format(**summary["brightness"]),
        "dbscan": f"{format_selection(summary['dbscan'])} ({selection_method})",
        "contrast": format_contrast_fit(summary["contrast"]),
        "features": ", ".join(summary["features"]) or "none",
        "problems": "; ".join(f"{kind}: {count:,}" for kind, count in summary["problems"].items()) or "none",
        "leaks": leaks if summary["leaks"] else "none",
        "note": " ".join(summary["notes"]),
    }
    return {name: text for name, text in rows.items() if text}


def format_summary(summary: dict[str, Any]) -> str:
    hint = "\n`sarprep report` lists the problems and leaks." if summary["problems"] or summary["leaks"] else ""
    return format_aligned_rows(format_summary_rows(summary)) + hint
