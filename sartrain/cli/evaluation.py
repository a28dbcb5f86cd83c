"""The evaluation subcommands."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import sartrain
from sarprep import UserError
from sarprep.utils.errors import require_choice
from sarprep.utils.terminal import JsonFlag, OverwriteFlag, print_result
from sartrain.cli.options import Dense, Device, OtherCache, Plugins, RunArgument, Split, get_arguments
from sartrain.evaluation.summaries import format_audit, format_evaluation, format_profile, format_scene_evaluation
from sartrain.evaluation.tables import TABLE_FORMATS, format_comparison

CACHE_OPTIONS = ("cache", "split", "report", "per_image", "coco_ids", "class_map")
SCENE_OPTIONS = ("scenes", "truth", "max_distance", "land", "area", "pixel_size", "units", "band")

Source = Annotated[str, Argument(metavar="RUN", help="A run directory, ships, or COCO, YOLO or DOTA results.")]
NamedSources = Annotated[
    list[str], Argument(metavar="[NAME=]RUN...", help="Runs or other tools' results. The first is the baseline.")
]
Threshold = Annotated[
    float | None, Option(metavar="T", help="The confidence threshold. [default: the run's, chosen on validation]")
]
CocoIds = Annotated[
    Path | None,
    Option(metavar="FILE|stems", help="What defines the ids in a .json: a COCO file, or the images' file stems."),
]
ClassMap = Annotated[
    list[str] | None,
    Option(metavar="FROM=TO", help="Evaluate a class or category id as this class of the cache. May be repeated."),
]


def _parse_arguments(context: typer.Context) -> dict[str, Any]:
    from sartrain.evaluation.classes import parse_class_map

    arguments = get_arguments(context)
    return arguments | {"class_map": parse_class_map(arguments["class_map"])}


def _remove_options(arguments: dict[str, Any], names: tuple[str, ...], reason: str) -> None:
    """Remove `names` from `arguments`. Raise `UserError` if the user gave one of them."""
    for name in names:
        if (value := arguments.pop(name)) or isinstance(value, float):
            raise UserError(f"--{name.replace('_', '-')} {reason}.")


def evaluate(
    context: typer.Context,
    run: Source,
    other_scenes: Annotated[list[str] | None, Argument(metavar="INPUT", hidden=True)] = None,
    cache: OtherCache = None,
    split: Split = None,
    threshold: Threshold = None,
    report: Annotated[bool, Option("--report", help="Also write RUN/report-SPLIT.html.")] = False,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also write each detection, as true or false positive: .csv, .parquet or .json."),
    ] = None,
    per_image: Annotated[Path | None, Option(metavar="FILE.csv", help="Also write each image's error counts.")] = None,
    overwrite: OverwriteFlag = False,
    coco_ids: CocoIds = None,
    class_map: ClassMap = None,
    scenes: Annotated[
        list[str] | None, Option(metavar="INPUT...", help="Evaluate `predict` on these scenes instead of on a cache.")
    ] = None,
    truth: Annotated[
        Path | None, Option(metavar="FILE", help="The scenes' ground truth: points or polygons, as CSV or a GIS file.")
    ] = None,
    max_distance: Annotated[
        float | None,
        Option(metavar="M", help="Of a true positive. [default: 200 m, or 20 pixels if the pixel size is unknown]"),
    ] = None,
    land: Annotated[str | None, Option(metavar="auto|none|FILE", help="With --scenes, as for `predict`.")] = None,
    area: Annotated[str | None, Option(metavar="FILE|W,S,E,N", help="With --scenes, as for `predict`.")] = None,
    pixel_size: Annotated[float | None, Option(metavar="M", help="With --scenes, as for `predict`.")] = None,
    units: Annotated[str | None, Option(help="With --scenes, as for `predict`.")] = None,
    band: Annotated[str | None, Option(help="With --scenes, as for `predict`.")] = None,
    plugin: Plugins = None,
    dense: Dense = False,
    device: Device = None,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate a run against the ground truth.

    It reports COCO mAP, precision, recall, F1 and the errors by type.
    """
    arguments = _parse_arguments(context)
    del arguments["other_scenes"]  # an option takes one value, so the rest of `--scenes A B C` arrive as arguments
    if scenes:
        _remove_options(arguments, CACHE_OPTIONS, "applies to a cache, and cannot be combined with --scenes")
        if not truth:
            raise UserError("--scenes requires --truth FILE, with the scenes' ground truth.")
        arguments |= {"scenes": [*scenes, *(other_scenes or [])], "land": land or "auto"}
        print_result(sartrain.evaluate_scenes(**arguments), as_json, format_scene_evaluation)
    else:
        if other_scenes:
            raise UserError(f"Unexpected argument {other_scenes[0]!r}. `eval` takes one run, and `compare` several.")
        _remove_options(arguments, SCENE_OPTIONS, "requires --scenes")
        print_result(sartrain.evaluate(**arguments), as_json, format_evaluation)


def audit(
    context: typer.Context,
    run: Source,
    out: Annotated[Path, Option(metavar="FILE.csv", help="The suspect labels, most suspect first.")],
    cache: OtherCache = None,
    split: Annotated[str | None, Option(help="train, val or test. [default: all]")] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="The page of chips. [default: beside --out]")
    ] = None,
    overwrite: OverwriteFlag = False,
    coco_ids: CocoIds = None,
    class_map: ClassMap = None,
    plugin: Plugins = None,
    device: Device = None,
    as_json: JsonFlag = False,
) -> None:
    """Rank likely missing, misplaced and spurious labels. No label is changed."""
    result = sartrain.audit(**_parse_arguments(context))
    del result["rows"]  # they are in --out
    print_result(result, as_json, format_audit)


def compare(
    context: typer.Context,
    runs: NamedSources,
    cache: OtherCache = None,
    split: Split = None,
    threshold: Threshold = None,
    table_format: Annotated[str, Option("--format", help="text, markdown, csv or latex.")] = "text",
    profile: Annotated[bool, Option("--profile", help="Also measure FLOPs and images per second.")] = False,
    coco_ids: CocoIds = None,
    class_map: ClassMap = None,
    plugin: Plugins = None,
    device: Device = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare the mAP of several runs.

    It reports the mean and standard deviation over seeds, and a confidence interval for each difference.
    """
    arguments = _parse_arguments(context)
    require_choice("format", arguments.pop("table_format"), TABLE_FORMATS)
    print_result(sartrain.compare(**arguments), as_json, lambda result: format_comparison(result, table_format))


def plot(
    context: typer.Context,
    runs: Annotated[list[str], Argument(metavar="[NAME=]RUN...", help="Runs or other tools' results.")],
    kind: Annotated[str, Option(help="detections, attention, pr (precision-recall) or training.")],
    out: Annotated[Path, Option(metavar="FILE", help=".png, .svg or .pdf.")],
    images: Annotated[
        list[str] | None, Option("--image", metavar="NAME", help="May be repeated. [default: three of the split]")
    ] = None,
    cache: OtherCache = None,
    split: Split = None,
    overwrite: OverwriteFlag = False,
    coco_ids: CocoIds = None,
    class_map: ClassMap = None,
    plugin: Plugins = None,
    device: Device = None,
    as_json: JsonFlag = False,
) -> None:
    """Draw a figure for publication."""
    print_result({"out": str(sartrain.plot(**_parse_arguments(context)))}, as_json, lambda _: f"Wrote {out}")


def profile(
    run: RunArgument, cache: OtherCache = None, plugin: Plugins = None, device: Device = None, as_json: JsonFlag = False
) -> None:
    """Measure a run's parameters, FLOPs and images per second."""
    print_result(sartrain.profile(run, cache, device=device, plugin=plugin), as_json, format_profile)
