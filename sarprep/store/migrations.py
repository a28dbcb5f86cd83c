"""Upgrades of older cache formats, applied in memory as they are read. `sarprep build` writes the current format.

Format 2 added oriented boxes, the contrast prior, the overlap table, notes, the manifest's backup and readers' pins.
Format 3 added named bands, each image's georeference and time, hard negatives, image and class names in the tables,
dimension names and consolidated metadata. Shards are the same in all formats.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from sarprep.geometry.oriented import fit_enclosing_rectangles
from sarprep.priors.parameters import ContrastFit
from sarprep.raster.radiometry import GreyRule
from sarprep.store.location import Location
from sarprep.store.shards import Pack
from sarprep.utils.errors import UserError

if TYPE_CHECKING:  # `sarprep info` upgrades only the manifest, and does not import pyarrow
    import pyarrow as pa

FORMAT_VERSION = 3
PIXEL_SIZE_SAMPLE_COUNT = 8


def upgrade_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest `content` with every current field. Its `format_version` stays that of the stored tables."""
    if content["format_version"] < 2:
        content["fit"].setdefault("contrast", None)
        content["counts"].setdefault("notes", [])
        content["counts"].setdefault("oriented_boxes", 0)
    if content["format_version"] < 3:
        content.setdefault("band_names", [])
        content["counts"].setdefault("negatives", 0)
    return content


def _look_up_names(names: Sequence[str], indices: "pa.ChunkedArray") -> list[str]:
    return [names[index] for index in indices.to_pylist()]


def read_upgraded_table(location: Location, name: str, files: Mapping[str, str], classes: Sequence[str]) -> "pa.Table":
    """Return the table `name` with the current schema. A missing table is empty, and an unknown value is null.

    Args:
        location: The cache.
        name: A key of `SCHEMAS`.
        files: The manifest's `tables`.
        classes: The manifest's `classes`.
    """
    import pyarrow as pa

    from sarprep.store.tables import SCHEMAS, format_corner_cells, make_table, read_table_file

    if name not in files:
        return make_table(name, [])
    table, schema = read_table_file(location, files[name]), pa.schema(SCHEMAS[name].items())
    if table.column_names == schema.names:
        return table
    columns: dict[str, Any] = dict(zip(table.column_names, table.columns, strict=True))
    if name in ("boxes", "overlaps"):
        image_names = read_table_file(location, files["images"])["name"].to_pylist()
        for column in {"image", "first", "second"} & set(table.column_names):
            columns[f"{column}_name"] = _look_up_names(image_names, table[column])
    if name == "boxes":
        columns["class_name"] = _look_up_names(classes, table["label"])
        if "corners" not in columns:
            columns["corners"] = format_corner_cells(fit_enclosing_rectangles(table["outline"].to_pylist()))
    if name == "files":
        columns["stamp"] = [""] * len(table)  # the next build reads every header, for the new columns
    return pa.table([columns.get(field.name, pa.nulls(len(table), field.type)) for field in schema], schema=schema)


def fit_missing_contrast_prior(
    location: Location, images: "pa.Table", boxes: "pa.Table", packs: dict[str, Pack]
) -> ContrastFit:
    """Return the contrast prior's rule that a build would store in a format 1 cache."""
    from sarprep.store.training_split import TrainingSplit
    from sarprep.utils.executor import open_executor

    with open_executor() as executor:
        return TrainingSplit(location, images, boxes, packs).fit_contrast_prior(executor)


def read_missing_pixel_sizes(
    source_directory: str | None, files: Sequence[str], rule: GreyRule, units: str | None
) -> np.ndarray:
    """Return the (n, 2) pixel sizes of a sample of a format 1 or 2 cache's source `files`; NaN if one is unknown."""
    from sarprep.products.opening import open_product

    unknown, sizes = np.full((1, 2), np.nan), []
    if source_directory is None:
        return unknown
    for file in files[:: len(files) // PIXEL_SIZE_SAMPLE_COUNT + 1]:
        try:
            with open_product(os.path.join(source_directory, file), rule, units) as product:
                if product.pixel_size is None:
                    return unknown
                sizes.append(product.pixel_size)
        except UserError:
            return unknown
    return np.array(sizes)
