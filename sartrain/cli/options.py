"""Options and argument parsing that several subcommands share."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sarprep import UserError

RunArgument = Annotated[str, Argument(metavar="RUN", help="A run directory, or ships for the pretrained model.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. [default: a GPU if one works]")]
OtherCache = Annotated[str | None, Option(metavar="PATH", help="[default: the cache it was trained on]")]
Split = Annotated[str | None, Option(help="train, val or test. [default: test]")]
Dense = Annotated[bool, Option("--dense", help="Run the detector on every pixel, without screening for contrast.")]
Plugins = Annotated[
    list[Path] | None, Option(metavar="FILE.py", help="A custom attention module or detector. May be repeated.")
]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any setting of docs/training.md. May be repeated.")
]


def get_arguments(context: typer.Context) -> dict[str, Any]:
    """Return a subcommand's parameters as keyword arguments of the corresponding Python function."""
    return {name: value for name, value in context.params.items() if name not in ("assignments", "as_json")}


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    from sartrain.config.sections import BUILT_IN_NAMES
    from sartrain.config.settings import parse_settings

    pairs = [assignment.partition("=") for assignment in assignments or []]
    if not all(sign for _, sign, _ in pairs):
        raise UserError("Write --set NAME=VALUE, for example --set mosaic=0.")
    settings = {name.strip().replace("-", "_"): value for name, _, value in pairs}
    # `model` and `attention` may name plug-ins, which are not loaded yet.
    parse_settings({name: value for name, value in settings.items() if name not in BUILT_IN_NAMES})
    return settings
