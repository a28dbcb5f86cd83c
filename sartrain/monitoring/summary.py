"""The text and JSON summaries of `predict`: what was detected in each scene, and with which parameters."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from sartrain.monitoring.prediction import Prediction, escape_file_name

UNSEARCHED_MESSAGES = {
    "no_data": "the sea holds no data",
    "outside_area": "the scene is outside --area",
    "land": "the scene is all land (for rivers and small lakes, pass --land none)",
}
MASK_NAMES = {"land": "land", "outside_area": "outside --area", "no_data": "without data"}


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_area(km2: float) -> str:
    return f"{km2:,.{0 if km2 >= 100 else 1}f} km²"


def _format_pixel_size(sides_m: list[float]) -> str:
    width, height = (f"{side:.3g}" for side in sides_m)
    return f"{width} m" if abs(sides_m[0] / sides_m[1] - 1) < 0.05 else f"{width} × {height} m"


def describe_search(search: dict[str, Any]) -> str:
    """Format `Prediction.search` as one line."""
    parts = [search["band"], search["units"], f"threshold {search['threshold']:.3g}"]
    if search["pixel_size_m"]:
        source, searched = (_format_pixel_size(search[key]) for key in ("pixel_size_m", "searched_pixel_size_m"))
        parts.append(f"{source} pixels" if source == searched else f"{source} pixels resampled to {searched}")
        parts.append(f"{_format_area(search['searched_km2'])} searched")
    elif search["units"] != "8-bit":
        parts.append("pixel size unknown")
    masked_km2 = search.get("masked_km2") or {}
    parts += [
        f"{_format_area(km2)} {name}" for key, name in MASK_NAMES.items() if (km2 := masked_km2.get(key) or 0) >= 0.05
    ]
    if search["land"]:
        parts.append(f"land mask {search['land']}")
    if count := search.get("ambiguity_count"):
        parts.append(f"{count:,} azimuth {'ambiguity' if count == 1 else 'ambiguities'}")
    text = ", ".join(filter(None, parts))
    if reason := search.get("unsearched_reason"):
        text += f"; nothing was searched: {UNSEARCHED_MESSAGES[reason]}"
    if note := search.get("land_note"):
        text += f"; {note}"
    return text


def describe_prediction(prediction: Prediction) -> str:
    count = format_count(len(prediction), "detection")
    return escape_file_name(f"{prediction.file}: {count}; {describe_search(prediction.search)}")


def _count_values(predictions: Sequence[Prediction], name: str) -> Counter[Any]:
    arrays = (prediction.attributes[name] for prediction in predictions if name in prediction.attributes)
    return Counter(value for array in arrays for value in array.tolist())


def summarise_predictions(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Return the values that `predict --json` prints."""
    counts = Counter(prediction.classes[label] for prediction in predictions for label in prediction.labels.tolist())
    summary = {"images": len(predictions), "detections": counts.total(), "by_class": dict(counts)}
    if ais_counts := _count_values(predictions, "ais_status"):
        summary["by_ais_status"] = dict(ais_counts)
    if fixed_counts := _count_values(predictions, "is_fixed"):
        summary["fixed"] = fixed_counts[True]
    return summary | {"inputs": [{"file": each.file, "detections": len(each), **each.search} for each in predictions]}


def format_summary(summary: dict[str, Any], paths: Sequence[str], is_appended: bool) -> str:
    details = [f"{count:,} {status.replace('_', ' ')}" for status, count in summary.get("by_ais_status", {}).items()]
    lines = [
        f"{'Added' if is_appended else 'Wrote'} {format_count(summary['detections'], 'detection')} from "
        f"{format_count(summary['images'], 'image')} to {' and '.join(paths)}",
        details and f"AIS: {', '.join(details)}",
        "fixed" in summary and f"Fixed: {summary['fixed']:,}",
    ]
    return "\n".join(line for line in lines if isinstance(line, str))
