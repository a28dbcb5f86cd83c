"""Writers for GeoJSON, COCO results, CSV, Parquet and DOTA results."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sarprep import UserError
from sarprep.datasets.coco_ids import read_coco_ids
from sarprep.datasets.files import fold_case, make_image_key
from sarprep.utils.outputs import write_output
from sarprep.utils.terminal import escape_csv_cell
from sartrain.monitoring.output_checks import list_output_files
from sartrain.monitoring.prediction import CORNER_COLUMNS, Prediction, concatenate_columns, convert_to_list


def _write_geojson(path: Path, predictions: Sequence[Prediction]) -> None:
    features = [
        {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": [row.pop("ring")]}, "properties": row}
        for prediction in predictions
        for row in prediction.rows()
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}), encoding="utf-8")


def _write_parquet(path: Path, predictions: Sequence[Prediction]) -> None:
    import pyarrow.parquet as pq

    from sartrain.monitoring.arrow_tables import convert_to_table

    pq.write_table(convert_to_table(concatenate_columns(predictions)), path)


def _write_csv(path: Path, predictions: Sequence[Prediction]) -> None:
    columns = concatenate_columns(predictions)
    cells = (map(escape_csv_cell, convert_to_list(values)) for values in columns.values())
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*cells, strict=True)])


def _write_dota(path: Path, predictions: Sequence[Prediction], label: int) -> None:
    """Write the DOTA task 1 results of one class: the image, the score and four corners on each line."""
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for image_id, prediction in zip(_create_image_ids(predictions, as_numbers=False), predictions, strict=True):
            is_selected = prediction.labels == label
            outlines = prediction.instances.outlines[is_selected].reshape(-1, 8).tolist()
            for score, corners in zip(prediction.scores[is_selected].tolist(), outlines, strict=True):
                print("_".join(image_id.split()), f"{score:.5f}", *(f"{value:.2f}" for value in corners), file=file)


def _create_image_ids(predictions: Sequence[Prediction], as_numbers: bool) -> list[Any]:
    """Return the file stems (decimal ones as integers if `as_numbers`), or the paths if two stems are equal."""
    stems = [int(each.name) if as_numbers and each.name.isdecimal() else each.name for each in predictions]
    files = [prediction.file for prediction in predictions]
    return stems if len(set(stems)) == len(set(files)) else files


def resolve_coco_ids(path: Path, files: Sequence[str], classes: Sequence[str]) -> tuple[list[Any], list[Any]]:
    """Return the ids that the COCO file at `path` gives to `files` and to `classes` (None for a class it lacks)."""
    image_ids, category_ids = read_coco_ids(path)
    files_by_key: dict[str, str] = {}
    for file in files:
        key = make_image_key(file)
        if key not in image_ids:
            raise UserError(f"{path} does not list the image {file}.")
        if (other := files_by_key.setdefault(key, file)) != file:
            raise UserError(f"{other} and {file} would get the same id from {path}. Predict them separately.")
    if len(classes) == len(category_ids) == 1:  # single classes correspond, whatever their names
        category_ids = {fold_case(classes[0]): next(iter(category_ids.values()))}
    return [image_ids[make_image_key(file)] for file in files], [category_ids.get(fold_case(name)) for name in classes]


def _write_coco(path: Path, predictions: Sequence[Prediction], ids_from: Path | None) -> None:
    classes = predictions[0].classes if predictions else []
    if ids_from:
        image_ids, category_ids = resolve_coco_ids(ids_from, [prediction.file for prediction in predictions], classes)
    else:
        image_ids, category_ids = _create_image_ids(predictions, as_numbers=True), list(range(len(classes)))
    results = []
    for image_id, prediction in zip(image_ids, predictions, strict=True):
        for row, label in zip(prediction.rows(), prediction.labels.tolist(), strict=True):
            if category_ids[label] is None:
                raise UserError(f"{ids_from} does not list the class {row['class']}.")
            result = {
                "image_id": image_id,
                "category_id": category_ids[label],
                "bbox": [row["x0"], row["y0"], round(row["x1"] - row["x0"], 5), round(row["y1"] - row["y0"], 5)],
                "score": row["score"],
                "file_name": row["file"],
                "category_name": row["class"],
            }
            if prediction.oriented_boxes is not None:
                result["segmentation"] = [[row[name] for name in CORNER_COLUMNS]]
            # In COCO, `id` is an annotation's integer id.
            results.append(
                result | {"detection_id" if name == "id" else name: row[name] for name in prediction.attributes}
            )
    path.write_text(json.dumps(results), encoding="utf-8")


TABLE_WRITERS = {".geojson": _write_geojson, ".parquet": _write_parquet, ".csv": _write_csv}


def write_predictions(
    path: Path, predictions: Sequence[Prediction], ids_from: Path | None = None, overwrite: bool = False
) -> None:
    """Write `predictions` in the format that the suffix of `path` names, which may be any but GeoPackage.

    Args:
        path: The output path.
        predictions: All have the same classes.
        ids_from: The COCO file whose image and category ids a .json takes.
        overwrite: Replace a file even if it is not an unchanged output.
    """
    suffix = path.suffix.lower()
    for label, file_path in enumerate(list_output_files(path, predictions[0].classes if predictions else [])):
        with write_output(file_path, overwrite) as temporary_path:
            if suffix == ".json":
                _write_coco(temporary_path, predictions, ids_from)
            elif suffix == ".txt":
                _write_dota(temporary_path, predictions, label)
            else:
                TABLE_WRITERS[suffix](temporary_path, predictions)
