"""The `predict` subcommand."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import sartrain
from sarprep import UserError
from sarprep.utils.terminal import JsonFlag, OverwriteFlag, print_result
from sartrain.cli.options import Dense, Device, Plugins, RunArgument, get_arguments


def predict(
    context: typer.Context,
    run: RunArgument,
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Images, products, directories, s3:// URLs, or demo.")
    ],
    out: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help=".gpkg, .geojson, .csv, .parquet, .json (COCO) or .txt (DOTA). May be repeated."),
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="A review page: map, counts by date, chips and verdicts.")
    ] = None,
    picture: Annotated[Path | None, Option(help="Draw the detections: a .png or .jpg file, or a directory.")] = None,
    append: Annotated[bool, Option("--append", help="Add only new scenes to the .gpkg, and keep its edits.")] = False,
    overwrite: OverwriteFlag = False,
    ais: Annotated[
        list[Path] | None, Option(metavar="FILE", help="AIS reports (CSV, zip or Parquet) to match. May be repeated.")
    ] = None,
    structures: Annotated[
        Path | None, Option(metavar="FILE", help="Known platforms and turbines (CSV or GIS file), for is_fixed.")
    ] = None,
    land: Annotated[
        str, Option(metavar="auto|none|FILE", help="The land mask: the GSHHG coastline, or a vector or raster file.")
    ] = "auto",
    area: Annotated[str | None, Option(metavar="FILE|W,S,E,N", help="The area of interest (AOI).")] = None,
    pixel_size: Annotated[
        float | None, Option(metavar="M", help="Pixel size in metres. [default: from the georeference]")
    ] = None,
    threshold: Annotated[
        float | None, Option(help="The minimum confidence score. [default: chosen on validation]")
    ] = None,
    units: Annotated[str | None, Option(help="What 16-bit and float images hold: amplitude, power or db.")] = None,
    band: Annotated[str | None, Option(help="Read only this band: a number from 1, or VV, VH, HH or HV.")] = None,
    tile_size: Annotated[int | None, Option(help="The side of a scene's windows, in pixels.")] = None,
    overlap: Annotated[int | None, Option(help="The overlap of adjacent windows, in pixels.")] = None,
    coco_ids: Annotated[Path | None, Option(metavar="FILE", help="Take ids for .json from this COCO file.")] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Search the scenes on this Dask scheduler's workers.")
    ] = None,
    plugin: Plugins = None,
    dense: Dense = False,
    keep_ambiguities: Annotated[
        bool, Option("--keep-ambiguities", help="Report likely azimuth ambiguities too, and mark them.")
    ] = False,
    device: Device = None,
    as_json: JsonFlag = False,
) -> None:
    """Detect objects in images and whole scenes. Only the run is required."""
    from sartrain.monitoring.output_checks import list_output_files
    from sartrain.monitoring.predictor import FailedInputsError
    from sartrain.monitoring.summary import format_summary, summarise_predictions

    tables = [str(path) for path in out or []]
    if not (out or report or picture):
        raise UserError("At least one output is required: --out, --report or --picture.")
    failure = None
    try:
        predictions = sartrain.predict(**get_arguments(context))
    except FailedInputsError as error:
        predictions, failure = error.predictions, error
    summary = {
        "out": tables[0] if len(tables) == 1 else tables or None,
        **summarise_predictions(predictions),
        "failures": failure.failures if failure else [],
    }
    classes = predictions[0].classes if predictions else []
    files = [file for path in tables for file in list_output_files(Path(path), classes)]
    paths = [str(path) for path in (*files, report, picture) if path]
    print_result(summary, as_json, partial(format_summary, paths=paths, is_appended=append))
    if failure:
        raise failure
