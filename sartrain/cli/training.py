"""The training subcommands."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import sartrain
from sarprep.utils.terminal import JsonFlag, OverwriteFlag, print_result
from sartrain.cli.options import (
    Assignments,
    Device,
    Plugins,
    RunArgument,
    get_arguments,
    parse_assignments,
)
from sartrain.evaluation.tables import format_comparison


def fit(
    context: typer.Context,
    cache: Annotated[
        list[str] | None, Option(metavar="PATH", help="The cache's path or fsspec URL. Repeat it to train on several.")
    ] = None,
    model: Annotated[
        str | None,
        Option(
            help="sarnet (default), faster-rcnn, retinanet, ssd, yolov4, yolox, fcos, detr, "
            "cascade-rcnn or reasoning-rcnn."
        ),
    ] = None,
    attention: Annotated[str | None, Option(help="none (default), bdam, bdsm, cam, cbam, ca or bca.")] = None,
    attention_at: Annotated[str | None, Option(help="A stride from 2 to 32, or block. [default: 8]")] = None,
    prior: Annotated[str | None, Option(help="What bdam and bdsm read: paper (default) or contrast.")] = None,
    boxes: Annotated[str | None, Option(help="upright (default), or oriented for length, beam and axis.")] = None,
    features: Annotated[str | None, Option(help="none (default), or some of gre,wst,hog,canny,haar,gre-wst.")] = None,
    bands: Annotated[str | None, Option(help="Such as VV,VH, or grey. [default: all that the cache names]")] = None,
    maritime: Annotated[
        bool | None, Option(help="The objects are at sea, so predict masks land. [default: if they are ships]")
    ] = None,
    backbone: Annotated[
        str | None, Option(metavar="TIMM_NAME", help="sarconv, or a timm model with stages, such as a ResNet or Swin.")
    ] = None,
    weights: Annotated[str | None, Option(help="The backbone's: imagenet (default), none or a file.")] = None,
    recipe: Annotated[str | None, Option(help="fast (default), or paper for the model's own paper's.")] = None,
    init: Annotated[str | None, Option(metavar="RUN", help="Fine-tune this run, or ships.")] = None,
    image_size: Annotated[int | None, Option(help="The longer side that a typical image is resized to.")] = None,
    epochs: Annotated[int | None, Option(help="Passes over the training split.")] = None,
    minutes: Annotated[float | None, Option(help="Instead of --epochs: train for this long.")] = None,
    train_on: Annotated[str | None, Option(help="train (default), or train+val once the settings are chosen.")] = None,
    batch_size: Annotated[int | None, Option(help="Over all processes.")] = None,
    learning_rate: Annotated[float | None, Option(help="The peak of the schedule.")] = None,
    precision: Annotated[str | None, Option(help="auto (default), bf16, fp16 or fp32.")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    assignments: Assignments = None,
    plugin: Plugins = None,
    device: Device = None,
    out: Annotated[str | None, Option(metavar="RUN", help="[default: runs/CACHE-MODEL]")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run from its last checkpoint.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in --out.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train or fine-tune a detector.

    The recipe chooses every setting that is not passed. BDAM is the brightness and density attention module, and BDSM
    its spatial part. `sarprep build --help` names the features.
    """

    def format_result(result: dict[str, Any]) -> str:
        summary = f"Trained {result['run']} in {result['seconds']:.0f} s"
        if (ap := result["validation"]["ap"]) is None:
            return f"{summary}, with no objects to validate on."
        best = f"validation AP {100 * ap:.1f} at epoch {result['epoch']}"
        return f"{summary}; {best}. Evaluate it with: sartrain eval {result['run']}"

    run = sartrain.fit(**get_arguments(context) | parse_assignments(assignments))
    result = {
        "run": str(run.folder),
        **run.outcome.model_dump(),
        **run.record.model_dump(include={"not_carried", "baseline"}),
    }
    print_result(result | {"settings": run.settings.model_dump()}, as_json, format_result)


def run(
    pipeline: Annotated[Path, Argument(metavar="FILE.toml")],
    out: Annotated[Path | None, Option(metavar="DIR", help="[default: runs/NAME]")] = None,
    seed: Annotated[list[int] | None, Option(help="Instead of the file's seeds. May be repeated.")] = None,
    assignments: Assignments = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check the file, and estimate each fit's time.")] = False,
    overwrite: OverwriteFlag = False,
    plugin: Plugins = None,
    device: Device = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a pipeline of experiments.

    It builds the caches, runs the unfinished fits, and writes their comparison.
    """
    options = {"seeds": seed, "device": device, "dry_run": dry_run, "plugin": plugin, **parse_assignments(assignments)}
    result = sartrain.run_pipeline(pipeline, out, overwrite=overwrite, **options)
    if dry_run:
        from sartrain.experiments.estimate import format_estimate

        print_result(result, as_json, format_estimate)
    else:
        print_result(result, as_json, lambda _: f"{format_comparison(result)}\n\nWrote {result['table']}")


def export(
    run: RunArgument,
    out: Annotated[Path, Option(metavar="FILE.onnx")],
    overwrite: OverwriteFlag = False,
    plugin: Plugins = None,
    as_json: JsonFlag = False,
) -> None:
    """Export a sarnet run as one ONNX file.

    Its input is a grey image, and its outputs are the detections.
    """
    print_result(
        {"out": str(sartrain.export(run, out, plugin=plugin, overwrite=overwrite))}, as_json, lambda _: f"Wrote {out}"
    )
