"""`sartrain compare`: metrics over seeds, with a confidence interval for each difference in AP."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from sarprep import Cache, UserError
from sarprep.utils.hashing import hash_values
from sartrain.evaluation import profiling
from sartrain.evaluation.classes import ClassMap
from sartrain.evaluation.experiment_names import SourceArguments, get_seed, group_experiments, open_named_sources
from sartrain.evaluation.result import EvaluationResult
from sartrain.evaluation.sources import (
    CacheArgument,
    DetectionSource,
    PathLike,
    check_class_map,
    evaluate_source,
    has_training_cache,
    resolve_cache,
)
from sartrain.evaluation.tables import METRIC_TITLES
from sartrain.runs.plugins import PluginArgument
from sartrain.runs.run import Run

BOOTSTRAP_SAMPLE_COUNT = 300
CONFIDENCE_LEVEL = 0.95
THRESHOLD_METRICS = ("precision", "recall", "f1")
NESTED_METRICS = ("ap_by_class", "errors", "error_ap50_costs")
Results = Mapping[DetectionSource, EvaluationResult]


def _summarize_values(values: Sequence[float | None]) -> dict[str, float | None]:
    defined = [value for value in values if value is not None]
    return {
        "mean": float(np.mean(defined)) if defined else None,
        "std": float(np.std(defined, ddof=1)) if len(defined) > 1 else None,
    }


def _bootstrap_aps(results: list[EvaluationResult]) -> np.ndarray:
    """Return the mean AP of `results` on each bootstrap sample of the images. Every call draws the same samples."""
    image_count, rng = results[0].matches.image_count, np.random.default_rng(0)
    samples = (rng.integers(image_count, size=image_count) for _ in range(BOOTSTRAP_SAMPLE_COUNT))
    all_weights = (np.bincount(sample, minlength=image_count) for sample in samples)
    aps = [[result.matches.compute_ap(weights=weights) for result in results] for weights in all_weights]
    return np.array(aps, float).mean(axis=1)


def compute_ap_difference(
    aps: Mapping[Any, float], baseline_aps: Mapping[Any, float], bootstrap_differences: np.ndarray
) -> dict[str, Any]:
    """Return the difference in mean AP with Welch's interval, from the variance over seeds plus that over images.

    Args:
        aps, baseline_aps: The AP of each seed. Runs with the same seed train on the same batches, so experiments
            with the same seeds are paired.
        bootstrap_differences: The difference in mean AP on each bootstrap sample of the images.
    """
    from scipy.special import stdtrit

    samples = [list(aps.values()), list(baseline_aps.values())]
    if aps.keys() == baseline_aps.keys():
        samples = [[aps[seed] - baseline_aps[seed] for seed in aps]]
    # Each component is a variance and its degrees of freedom.
    components = [(float(np.nanvar(bootstrap_differences, ddof=1)), BOOTSTRAP_SAMPLE_COUNT - 1)]
    components += [(float(np.var(each, ddof=1)) / len(each), len(each) - 1) for each in samples if len(each) > 1]
    variance = sum(component for component, _ in components)
    degrees_of_freedom = variance**2 / sum(component**2 / count for component, count in components) if variance else 1
    difference = fmean(aps.values()) - fmean(baseline_aps.values())
    margin = float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2) * variance**0.5)
    if abs(difference) <= margin:
        verdict = "within noise"
    elif min(len(aps), len(baseline_aps)) < 2:
        verdict = "needs more seeds"  # one run gives no estimate of the variance over seeds
    else:
        verdict = "better" if difference > 0 else "worse"
    return {"ap": difference, "low": difference - margin, "high": difference + margin, "verdict": verdict}


def _compute_comparable_metrics(result: EvaluationResult) -> dict[str, Any]:
    """Omit the metrics that depend on a threshold where another tool's is unknown."""
    metrics = result.compute_metrics()
    if result.run or result.threshold_override is not None:
        return metrics
    return metrics | dict.fromkeys(THRESHOLD_METRICS) | {"errors": dict.fromkeys(metrics["errors"])}


def _summarize_experiment(name: str, results: list[EvaluationResult]) -> dict[str, Any]:
    seed_metrics, first = list(map(_compute_comparable_metrics, results)), results[0]
    row: dict[str, Any] = {
        "name": name,
        "cache": first.cache.url,
        "split": first.split,
        "runs": [result.name for result in results],
        "parameters": first.run.outcome.parameters if first.run else None,
        **{key: _summarize_values([metrics.get(key) for metrics in seed_metrics]) for key in METRIC_TITLES},
        "difference": None,
    }
    for group in NESTED_METRICS:
        row[group] = {
            key: _summarize_values([metrics[group].get(key) for metrics in seed_metrics])
            for key in seed_metrics[0][group]
        }
    return row


def _compute_aps_by_seed(sources: list[DetectionSource], results: Results) -> dict[Any, Any]:
    """Another tool's seeds are unrelated to ours, so its results are keyed by path and never paired."""
    sources_by_seed: dict[int | None, DetectionSource] = {}
    aps = {}
    for source in sources:
        seed = get_seed(source)
        if seed is not None and seed in sources_by_seed:
            raise UserError(
                f"{sources_by_seed[seed].name} and {source.name} have the same settings and seed. Omit one, or name "
                "them differently with NAME=RUN."
            )
        sources_by_seed[seed] = source
        aps[seed if isinstance(source, Run) else source.name] = results[source].matches.compute_ap()
    return aps


def _compare_results(
    results: Results, user_names: Mapping[DetectionSource, str | None], device: str | None, profile: bool
) -> list[dict[str, Any]]:
    """Return a row for each experiment among `results`, which all have the same images and ground truth."""
    experiments = group_experiments({source: user_names.get(source) for source in results})
    aps = [_compute_aps_by_seed(experiment.sources, results) for experiment in experiments]
    groups = [[results[source] for source in experiment.sources] for experiment in experiments]
    rows = [_summarize_experiment(each.name, group) for each, group in zip(experiments, groups, strict=True)]
    if len(groups) > 1 and None not in aps[0].values():
        baseline_bootstrap = _bootstrap_aps(groups[0])
        for row, group, group_aps in zip(rows[1:], groups[1:], aps[1:], strict=True):
            difference = compute_ap_difference(group_aps, aps[0], _bootstrap_aps(group) - baseline_bootstrap)
            row["difference"] = difference | {"baseline": rows[0]["name"]}
    for row, (first, *_) in zip(rows, groups, strict=True):
        if profile and first.run:
            measurements = profiling.profile(first.run, first.cache, device=device)
            row |= {name: measurements[name] for name in ("flops", "images_per_second", "hardware")}
            first.run.unload_models()
    return rows


def compare_sources(
    entries: Sequence[tuple[DetectionSource, CacheArgument, str | None]],
    device: str | None,
    profile: bool = False,
    *,
    user_names: Mapping[DetectionSource, str | None] | None = None,
    threshold: float | None = None,
    class_map: ClassMap | None = None,
) -> dict[str, Any]:
    """Do what `compare` does, with a cache and a split for each source."""
    sources = [source for source, _, _ in entries]
    caches: dict[Any, Cache] = {}
    results_by_data: dict[str, dict[DetectionSource, EvaluationResult]] = {}
    for source, cache, split in {Path(entry[0].name).resolve(): entry for entry in entries}.values():
        training_cache = source.record.cache if isinstance(source, Run) and has_training_cache(source) else None
        if (cache_key := cache or training_cache) not in caches:
            caches[cache_key] = resolve_cache([source] if training_cache else sources, cache)
        result = evaluate_source(
            source, caches[cache_key], split, device, reuse=True, threshold=threshold, class_map=class_map
        )
        data_digest = hash_values(result.get_column("digest"), result.matches.ground_truth.boxes.tolist())
        results_by_data.setdefault(data_digest, {})[source] = result
        if result.run:
            result.run.unload_models()
    tables = (_compare_results(results, user_names or {}, device, profile) for results in results_by_data.values())
    return {"confidence": CONFIDENCE_LEVEL, "rows": [row for table in tables for row in table]}


def compare(
    runs: SourceArguments,
    cache: CacheArgument = None,
    split: str | None = None,
    device: str | None = None,
    *,
    threshold: float | None = None,
    profile: bool = False,
    coco_ids: PathLike | None = None,
    class_map: ClassMap | None = None,
    plugin: PluginArgument = None,
) -> dict[str, Any]:
    """Compare runs and other tools' results. Only those that are evaluated on the same images are compared.

    Args:
        runs: A list of what `evaluate` takes, each optionally as "NAME=PATH", or a mapping from a name to one or
            several seeds. The first on each set of images is the baseline.
        cache: By default each run's own, and for other tools' results the first run's.
        split: The default is test, or validation if there is no test split.
        device: Such as "cpu" or "cuda:1". The default is the fastest that works.
        threshold: One confidence threshold for precision, recall, F1 and the error counts. The default is each run's.
        profile: Also measure each experiment's FLOPs and images per second.
        coco_ids, class_map: As for `evaluate`.
        plugin: The files or classes that the runs were trained with.

    Returns:
        `rows`, one for each group of runs that differ only in seed, with each metric's `mean` and `std`, and the
        `difference` in AP from the baseline.
    """
    user_names = open_named_sources(runs, plugin, coco_ids)
    class_map = check_class_map(class_map, list(user_names))
    entries = [(source, cache, split) for source in user_names]
    return compare_sources(entries, device, profile, user_names=user_names, threshold=threshold, class_map=class_map)
