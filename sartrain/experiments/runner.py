"""`sartrain run`: a pipeline's caches, fits and table, skipping the finished fits."""

import logging
import os
from pathlib import Path
from typing import Any

import sarprep
from sarprep.utils.outputs import check_output_paths, write_output
from sartrain.evaluation.tables import format_comparison
from sartrain.experiments.pipeline import read_pipeline
from sartrain.runs.plugins import PluginArgument
from sartrain.runs.run import Run
from sartrain.utils.distributed import get_rank, init_process_group, run_on_main_process

TABLES = {"table.md": "markdown", "table.csv": "csv", "table.tex": "latex"}
logger = logging.getLogger(__name__)


def _write_tables(output_directory: Path, comparison: dict[str, Any], overwrite: bool) -> None:
    for name, table_format in TABLES.items():
        with write_output(output_directory / name, overwrite) as temporary:
            temporary.write_text(format_comparison(comparison, table_format) + "\n", encoding="utf-8")


def run_pipeline(
    path: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    seeds: list[int] | None = None,
    device: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    plugin: PluginArgument = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Build a pipeline's caches, run its fits that are not finished, and compare the listed ones.

    Args:
        path: The .toml file.
        out: The directory for its runs, and for `table.md`, `table.csv` and `table.tex`; by default runs/NAME.
        seeds: Instead of the file's.
        device: Such as "cpu" or "cuda:1"; by default the best available one.
        dry_run: Change nothing, and return the `fits` with the `seconds` that they should take.
        overwrite: Replace a table even if it was edited. Finished runs are always kept.
        plugin: Files or classes, besides those that the pipeline names.
        overrides: Settings for every fit, instead of the file's.

    Returns:
        As `compare`, with the path of the `table`.
    """
    from sartrain.evaluation.comparison import compare_sources

    pipeline, jobs, plugins = read_pipeline(Path(path), overrides, seeds, plugin)
    root = Path(out) if out else Path("runs", Path(path).stem)
    if dry_run:
        from sartrain.experiments.estimate import estimate_pipeline

        return estimate_pipeline(pipeline, jobs, root, device)
    from sartrain.training.fitting import fit

    check_output_paths([root / name for name in TABLES], overwrite)
    caches = {name: spec.get_path(name) for name, spec in pipeline.caches.items()}

    def build_caches() -> None:
        for name in dict.fromkeys(name for job in jobs for name in (*job.caches, job.scored_on)):
            sarprep.build(cache=caches[name], device=device, **pipeline.caches[name].model_dump(exclude={"cache"}))

    with init_process_group(device):
        run_on_main_process(build_caches)
        for number, job in enumerate(jobs, 1):
            if get_rank() == 0:
                logger.info(f"Fit {number} of {len(jobs)}: {root / job.name}")
            settings = dict(job.settings)
            if job.after:
                settings |= {"init": root / job.after, "plugin": plugins}
            fit([caches[name] for name in job.caches], root / job.name, device=device, resume=True, **settings)
        comparison = compare_sources(
            [(Run(root / job.name, plugins), caches[job.scored_on], job.split) for job in jobs if job.listed], device
        )
        if get_rank() == 0:
            _write_tables(root, comparison, overwrite)
    return comparison | {"table": str(root / "table.md")}
