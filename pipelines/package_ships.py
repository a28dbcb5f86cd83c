"""Package the result of `ships.toml` as the pretrained model: `python pipelines/package_ships.py RUN`.

The validation splits calibrate the scores. The threshold is half of the best validation F1, which is optimal for any
calibrated probability (Lipton et al., 2014), and varies far less than the best threshold of a few hundred ships.
"""

import shutil
import sys
from pathlib import Path

from scipy.special import expit, logit

from sartrain.data.training_data import open_training_data
from sartrain.runs import run as runs
from sartrain.runs.onnx_export import add_graph
from sartrain.training.calibration import apply_calibration, fit_calibration
from sartrain.training.validation import Validator


def package_run(run: runs.Run, output_directory: Path) -> None:
    data = open_training_data([run.record.cache, *run.record.other_caches])
    validator = Validator(run.load_model(), data, run.settings, run.fitted)
    matches = validator.match_detections()
    slope, intercept = calibration = fit_calibration(matches)
    metrics = validator.summarize_matches(matches).metrics
    threshold = float(expit((logit(metrics["f1"] / 2) - intercept) / slope))  # on the uncalibrated scale
    metrics |= matches[0].compute_metrics(threshold)

    cache, *other_caches = (f"cache/{name}.zarr" for name in data.names)  # instead of absolute paths
    outcome = run.outcome.model_copy(update={"threshold": threshold, "validation": metrics})
    record = run.record.model_copy(update={"cache": cache, "other_caches": other_caches, "outcome": outcome})
    output_directory.mkdir(parents=True, exist_ok=True)
    for graph_path in output_directory.glob(runs.GRAPH_PATTERN):
        graph_path.unlink()
    for name in (runs.BEST_WEIGHTS_FILE, runs.LOG_FILE, runs.TRAINING_IMAGES_FILE):
        shutil.copyfile(run.folder / name, output_directory / name)
    apply_calibration(record, calibration).save(output_directory)
    add_graph(runs.open_run(output_directory))


if __name__ == "__main__":
    package_run(runs.open_run(sys.argv[1]), runs.PRETRAINED_DIRECTORY / "ships")
