"""Shared by both commands: results go to standard output, and progress and errors to standard error."""

import atexit
import errno
import gc
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from sarprep.utils.errors import UserError
from sarprep.utils.logs import log_to_stderr
from sarprep.utils.memory import keep_freed_memory

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of text.")]
OverwriteFlag = Annotated[
    bool, typer.Option("--overwrite", help="Replace an output file that was edited, or written by another program.")
]
# torch and OpenCV report a failed allocation as a generic error, which only its message identifies.
OUT_OF_MEMORY_PATTERN = re.compile(
    r"(?i)(out of|not enough|insufficient|can't allocate|cannot allocate) memory|bad_alloc"
)
SURROGATE_ESCAPE_PATTERN = re.compile("[\udc80-\udcff]")  # a byte of a file name that is not UTF-8


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("sarprep"))
        raise typer.Exit


def _set_up_command(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    context.with_resource(log_to_stderr())


class _StrictGroup(TyperGroup):
    """Rejects a repeated single-valued option, of which the parser would silently keep the last value."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, arguments = super().resolve_command(ctx, args)
        parameters = []
        if command:
            with suppress(Exception):  # the command reports its own syntax errors, with its own usage line
                parameters = command.make_parser(ctx).parse_args(list(arguments))[2]
        for parameter, count in Counter(parameters).items():
            if count > 1 and not (parameter.multiple or getattr(parameter, "is_flag", False)):
                ctx.fail(f"{parameter.opts[0]} takes one value, and was given {count} times.")
        return name, command, arguments


def create_app(description: str) -> typer.Typer:
    return typer.Typer(
        cls=_StrictGroup,
        callback=_set_up_command,
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def describe_error(error: Exception) -> str | None:
    """Return the message for an `error` that the user can correct, or None for a bug."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, MemoryError) or OUT_OF_MEMORY_PATTERN.search(str(error)):
        return (
            "There is not enough memory. Close other programs, or reduce --batch-size, --tile-size or the thread "
            "count in DASK_NUM_WORKERS."
        )
    if isinstance(error, OSError):
        is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = " Free some space and run the command again: finished work is kept." if is_disk_full else ""
        return f"{error}.{remedy}"
    if isinstance(error, UnicodeEncodeError) or "surrogates not allowed" in str(error):
        candidates = [*getattr(error, "object", "").splitlines(), *sys.argv[1:], os.getcwd()]
        if name := next(filter(SURROGATE_ESCAPE_PATTERN.search, candidates), None):
            return f"The name {name[:300]!a} is not UTF-8. Rename it."
    return None


def _skip_final_collection() -> None:
    """Exempt all objects from the garbage collection at exit, which takes longer than some commands.

    With Triton loaded the collection must run: its nanobind extension reports every uncollected type as a leak.
    """
    if "triton" not in sys.modules:
        gc.freeze()


def run_app(app: typer.Typer) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    keep_freed_memory()
    gc.set_threshold(50_000)  # imports and labels allocate many objects, and almost no reference cycles
    atexit.register(_skip_final_collection)
    try:
        app()
    except Exception as error:
        if message := describe_error(error):
            sys.exit(f"Error: {message}")
        raise


def is_main_process() -> bool:
    """Return False in every torchrun process but rank 0, which prints and writes for all."""
    return os.environ.get("RANK", "0") == "0"


def print_result(result: dict[str, Any], as_json: bool, format_text: Callable[[dict[str, Any]], str]) -> None:
    if is_main_process():
        print(json.dumps(result) if as_json else format_text(result))


def format_aligned_rows(rows: dict[str, Any]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in rows.items())


@contextmanager
def track_progress(title: str, total: float, is_visible: bool = True) -> Iterator[Callable[[float], None]]:
    """Draw a progress bar if `is_visible` and standard error is a terminal. Yield the function that advances it."""
    from tqdm import tqdm

    layout = "{desc:<12}{percentage:3.0f}%|{bar:30}| {elapsed}, {remaining} left"
    is_hidden = not (is_visible and sys.stderr.isatty())
    with tqdm(desc=title, total=total, bar_format=layout, mininterval=0.2, smoothing=0.05, disable=is_hidden) as bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))  # rounding may take the sum past `total`


def escape_csv_cell(value: Any) -> Any:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
