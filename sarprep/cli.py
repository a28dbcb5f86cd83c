"""The `sarprep` command. Each subcommand imports what it needs, so that `--help` is quick."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import sarprep
from sarprep.utils.errors import UserError
from sarprep.utils.terminal import JsonFlag, OverwriteFlag, create_app, print_result, run_app

logger = logging.getLogger(__name__)
app = create_app("Turn a labelled SAR dataset into a Zarr cache of images, prior maps and filter features.")

CacheArgument = Annotated[str, Argument(metavar="CACHE", help="A cache's path or fsspec URL.")]
SchedulerOption = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this dask.distributed cluster.")]


@app.command()
def build(
    context: typer.Context,
    dataset: Annotated[str | None, Option(help="ssdd, hrsid, lsssdd, rsdd, dssdd, sardet100k or demo.")] = None,
    source: Annotated[
        str | None,
        Option(
            metavar="PATH", help="The dataset's directory, or a GeoPackage of reviewed detections. [default: data/NAME]"
        ),
    ] = None,
    cache: Annotated[str | None, Option(metavar="PATH", help="A path or URL. [default: cache/NAME.zarr]")] = None,
    features: Annotated[
        str | None, Option(help="all, none, or some of gre,wst,hog,canny,haar,gre-wst. [default: all]")
    ] = None,
    eps: Annotated[float | None, Option(help="With --min-pts: skip tuning and use this Eps.")] = None,
    min_pts: Annotated[int | None, Option(help="With --eps: skip tuning and use this MinPts.")] = None,
    scheduler: SchedulerOption = None,
    device: Annotated[str | None, Option(help="Where features are computed. [default: CUDA if available]")] = None,
    split: Annotated[str | None, Option(help="official, or paper for BDAM's random HRSID split.")] = None,
    seed: Annotated[
        int | None, Option(help="The seed of the splits that the dataset does not define. [default: 0]")
    ] = None,
    units: Annotated[str | None, Option(help="The units of 16-bit and float images: amplitude, power or db.")] = None,
    band: Annotated[str | None, Option(help="Read only this band: a number from 1, or VV, VH, HH or HV.")] = None,
    tile_size: Annotated[
        int | None, Option(help="Split larger images into tiles of this size. [default: 800, beyond 4096 pixels]")
    ] = None,
    keep_unlabelled: Annotated[bool | None, Option(help="Treat unlabelled images as empty. [default: no]")] = None,
    skip_unlabelled: Annotated[
        bool | None, Option(help="Exclude unlabelled images, even in YOLO datasets. [default: no]")
    ] = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Rename a class, or merge it into another. Repeatable.")
    ] = None,
    verdicts: Annotated[
        str | None, Option(metavar="FILE", help="A CSV of verdicts on the detections in --source, from the report.")
    ] = None,
    cut_at_max: Annotated[
        bool | None, Option(help="Exclude pixels above the brightness interval. [default: no]")
    ] = None,
    reset: Annotated[
        str | None, Option(metavar="NAMES", help="Reset these stored options, such as band,units, or all.")
    ] = None,
    prune: Annotated[
        bool,
        Option("--prune", help="Remove stored features that are not in --features, and images no longer in --source."),
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another dataset's cache.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Build, update, resume or repair a cache.

    Its options are stored, and apply until they are overridden. The features are the gradient by ratio edge (gre), the
    wavelet scattering transform (wst), the histogram of oriented gradients (hog), Canny edges and Haar-like filters.
    """
    options = {name: value for name, value in context.params.items() if name != "as_json"}
    info(sarprep.build(**options).url, as_json)


@app.command()
def tune_dbscan(
    cache: Annotated[str | None, Option(metavar="PATH", help="[default: every cache in cache/]")] = None,
    dataset: Annotated[str | None, Option(metavar="NAME", help="Short for --cache cache/NAME.zarr.")] = None,
    eps: Annotated[str, Option(help="Values and ranges, such as 1-10, 1.5,3 or 1-3:0.5.")] = "1-10",
    min_pts: Annotated[str, Option(help="Values and ranges.")] = "1-50",
    scheduler: SchedulerOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Tune DBSCAN's Eps and MinPts for the prior maps.

    It scores every pair on the training split, and stores the maps of the best.
    """
    from sarprep.store.location import get_default_location, list_finished_caches
    from sarprep.store.summary import format_selection

    if cache and dataset:
        raise UserError("--cache and --dataset are mutually exclusive.")
    results = []
    for url in [cache] if cache else [get_default_location(dataset).url] if dataset else list_finished_caches():
        logger.info("Tuning %s", url)
        fit = sarprep.tune_dbscan(url, eps, min_pts, scheduler).manifest.fit
        results.append({"cache": url, **fit.dbscan.model_dump(), "grid": fit.model_dump()["grid"]})

    def format_text(_: dict[str, Any]) -> str:
        return "\n".join(f"{result['cache']}  {format_selection(result)}" for result in results)

    print_result(results[0] if len(results) == 1 else {"caches": results}, as_json, format_text)


@app.command()
def info(cache: CacheArgument, as_json: JsonFlag = False) -> None:
    """Print a cache's summary."""
    from sarprep.store.summary import format_summary, summarize_cache

    print_result(summarize_cache(cache), as_json, format_summary)


@app.command()
def verify(
    cache: CacheArgument,
    sample: Annotated[int, Option(help="The number of images whose prior maps are checked against scikit-learn.")] = 8,
    scheduler: SchedulerOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a cache for damage.

    It verifies every checksum, and some prior maps against scikit-learn.
    """

    def format_text(result: dict[str, Any]) -> str:
        damage = "\n".join(f"{error['file']} {error['fault']}" for error in result["damage"])
        return damage or (
            f"{cache} is intact: {result['shards']:,} shards pass their checksums, and "
            f"{result['priors_checked']} prior maps equal scikit-learn's."
        )

    result = sarprep.verify(cache, sample, scheduler)
    print_result(result, as_json, format_text)
    if not result["ok"]:
        raise UserError(f"The cache is damaged. Repair it with `sarprep build --cache {cache}`.")


@app.command()
def report(
    cache: CacheArgument,
    out: Annotated[Path | None, Option(metavar="FILE", help="[default: NAME.html beside the cache]")] = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write an HTML report on a cache.

    It shows the data, its priors and features, its label problems and its leaks.
    """
    print_result(
        sarprep.write_report(cache, out, overwrite=overwrite), as_json, lambda result: f"Wrote {result['report']}"
    )


@app.command()
def export(
    cache: CacheArgument,
    label_format: Annotated[str, Option("--format", help="coco, yolo, yolo-obb or dota.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty directory.")],
    layers: Annotated[str, Option(help="Also some of bands,prior,contrast,gre,wst,hog,canny,haar,gre-wst.")] = "",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export in --out.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Export a cache as a COCO, YOLO or DOTA dataset.

    It has the cache's images, splits and repaired labels.
    """

    def format_text(result: dict[str, Any]) -> str:
        image_count = sum(result["splits"].values())
        return "\n".join([f"Wrote {image_count:,} images and {result['boxes']:,} boxes to {out}", *result["notes"]])

    print_result(sarprep.export(cache, label_format, out, layers=layers, overwrite=overwrite), as_json, format_text)


@app.command()
def plot(
    cache: CacheArgument,
    kind: Annotated[str, Argument(metavar="KIND", help="priors, features or surface.")],
    out: Annotated[Path, Option(metavar="FILE", help=".png, .svg or .pdf.")],
    images: Annotated[
        list[str] | None, Option("--image", metavar="NAME", help="May be repeated. [default: three training images]")
    ] = None,
    overwrite: OverwriteFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Draw a figure for print."""
    path = sarprep.plot(cache, kind, out, images or (), overwrite=overwrite)
    print_result({"out": str(path)}, as_json, lambda _: f"Wrote {out}")


def main() -> None:
    run_app(app)
