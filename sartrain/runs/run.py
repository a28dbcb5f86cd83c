"""A run directory. It holds only JSON, safetensors and ONNX graphs, so opening it executes no code."""

import json
import logging
import os
import threading
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from sarprep import UserError
from sarprep.utils.files import write_atomically
from sarprep.utils.hashing import hash_bytes, hash_values
from sarprep.utils.terminal import is_main_process
from sartrain.config.migrations import get_graph_key, upgrade_training_image
from sartrain.config.settings import Settings
from sartrain.runs.checkpoints import compute_checksum, convert_to_tensors, load_arrays
from sartrain.runs.plugins import PluginArgument, attach_plugins, load_plugins
from sartrain.runs.record import RECORD_FILE, Outcome, read_stored_record

if TYPE_CHECKING:
    import numpy as np
    import torch

    from sartrain.inference.onnx_backend import OnnxBackend
    from sartrain.models.detector import Detector

BEST_WEIGHTS_FILE = "best.safetensors"
LAST_WEIGHTS_FILE = "last.safetensors"
CHECKPOINT_FILE = "resume.safetensors"
LOG_FILE = "log.jsonl"
TRAINING_IMAGES_FILE = "trained-on.jsonl"
LOCK_FILE = ".lock"
TENSORBOARD_DIRECTORY = "tensorboard"
SCORES_DIRECTORY = "scores"
REPORT_PATTERN = "report-*.html"
GRAPH_PATTERN = "graph-*.onnx"
FILTER_PATTERN = "filter-*.onnx"
PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "pretrained"
DEFAULT_THRESHOLD = 0.5
NORM_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_LOADING_LOCK = threading.Lock()
logger = logging.getLogger(__name__)


class TrainingImage(NamedTuple):
    digest: str  # of its pixels
    name: str
    split: str | None  # "train" or "val"; None if it is not recorded


def _count_parameters(weights: dict[str, "np.ndarray"]) -> int:
    return sum(array.size for name, array in weights.items() if not name.endswith(NORM_STATISTICS))


class Run:
    """A run's best weights, with all that they require. An unfinished run opens once it has validated.

    `settings`, `fitted` and `outcome` are the content of its `run.json`. Get one from `fit` or `open_run`.
    """

    def __init__(self, folder: str | os.PathLike[str], plugin: PluginArgument = None) -> None:
        self.plugins = load_plugins(plugin)
        self.name, self.folder = str(folder), Path(folder)
        is_pretrained_name = (
            self.folder.name == self.name and (PRETRAINED_DIRECTORY / self.name / RECORD_FILE).is_file()
        )
        if is_pretrained_name and not (self.folder / RECORD_FILE).exists():
            self.folder = PRETRAINED_DIRECTORY / self.name
        else:
            self.name = str(self.folder)
        self.is_pretrained = self.folder.parent == PRETRAINED_DIRECTORY  # which is never written to
        self.record, self._stored_record = read_stored_record(self.folder)
        self.settings, self.fitted = self.record.settings, self.record.fitted
        self.is_finished = self.record.outcome is not None
        self._interim_weights: dict[str, np.ndarray] | None = None
        self.outcome = self.record.outcome or self._load_interim_outcome()
        self._detectors: dict[torch.device, Detector] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the location and the plug-ins' files. The receiving process opens the run and loads its weights."""
        location = self.folder.name if self.is_pretrained else self.folder.resolve()
        plugins = list(dict.fromkeys(plugin.path or plugin.code for plugin in self.plugins))
        return _reopen_run, (location, plugins), {"name": self.name, "settings": self.settings, "fitted": self.fitted}

    def _load_interim_outcome(self) -> Outcome:
        remedy = f"Finish it with `sartrain fit --resume --out {self.folder}`."
        if not (self.folder / BEST_WEIGHTS_FILE).exists():
            raise UserError(f"The run {self.folder} is unfinished, and has not yet saved any weights. {remedy}")
        # The weights stay in memory, because training may replace the file.
        self._interim_weights, metadata = load_arrays(self.folder / BEST_WEIGHTS_FILE)
        if is_main_process():
            epoch = metadata["epoch"]
            logger.warning(f"{self.folder} is unfinished: using its best weights so far, of epoch {epoch}. {remedy}")
        return Outcome(**metadata, seconds=0, parameters=_count_parameters(self._interim_weights), hardware="")

    @cached_property
    def threshold(self) -> float:
        """The minimum score of a detection, unless the user gives one."""
        if self.outcome.threshold is not None:
            return self.outcome.threshold
        if is_main_process():
            logger.warning(
                f"{self.folder} found no object on validation, so the threshold {DEFAULT_THRESHOLD} is only a guess."
            )
        return DEFAULT_THRESHOLD

    def load_arrays(self) -> dict[str, "np.ndarray"]:
        return self._interim_weights or load_arrays(self.folder / BEST_WEIGHTS_FILE)[0]

    @cached_property
    def weights_digest(self) -> str:
        """The digest of the best weights."""
        return compute_checksum(self.load_arrays())

    def load_weights(self) -> dict[str, "torch.Tensor"]:
        return convert_to_tensors(self.load_arrays())

    def attach_plugins(self) -> Settings:
        """Return the settings, with the code of their plug-ins."""
        return attach_plugins(self.settings, self.plugins, self.folder)

    def load_model(self) -> "Detector":
        """Return a new detector with the best weights, on the CPU."""
        import torch

        from sartrain.models.registry import create_detector

        with torch.random.fork_rng(devices=[]):  # initialisation consumes random numbers
            model = create_detector(self.attach_plugins().model_copy(update={"weights": "none"}), self.fitted)
        weights = self.load_weights()
        expected, stored = ({name: t.shape for name, t in state.items()} for state in (model.state_dict(), weights))
        if mismatches := sorted({name for name, _ in expected.items() ^ stored.items()}):
            raise UserError(
                f"{self.folder / BEST_WEIGHTS_FILE} does not match the model in {RECORD_FILE}: {len(mismatches)} "
                f"tensors differ, such as {mismatches[0]}. It belongs to another run; restore this run's file."
            )
        model.load_state_dict(weights)
        return model.eval()

    def get_detector(self, device: "torch.device") -> "Detector":
        """Return the model for inference from any thread. It is loaded once per device."""
        from sartrain.models.folding import optimize_for_inference

        with _LOADING_LOCK:
            if device not in self._detectors:
                model = self.load_model().move_to_device(device)
                self._detectors[device] = optimize_for_inference(model, self.settings.precision)
            return self._detectors[device]

    def _get_graph_path(self, graph: bytes) -> Path:
        """The name hashes the graph and the record that it was exported from, so a stale graph is never used."""
        digest = hash_values(*get_graph_key(self._stored_record), hash_bytes(graph))
        return self.folder / GRAPH_PATTERN.replace("*", digest)

    def save_graph(self, graph: bytes) -> None:
        with write_atomically(self._get_graph_path(graph)) as temporary:
            temporary.write_bytes(graph)
        self.unload_models()

    @cached_property
    def onnx_backend(self) -> "OnnxBackend | None":
        """The best weights in ONNX Runtime, if the run has a graph that fits them and its settings allow one."""
        from sartrain.inference.onnx_backend import OnnxBackend

        if self.settings.can_use_graph:
            for path in self.folder.glob(GRAPH_PATTERN):
                if path == self._get_graph_path(graph := path.read_bytes()):
                    weights = self.load_arrays()
                    if _count_parameters(weights) == self.outcome.parameters:  # otherwise `load_model` reports it
                        return OnnxBackend(graph, weights)
        return None

    @cached_property
    def filter_graphs(self) -> tuple[bytes, ...]:
        """The ONNX graphs of the run's false positive filters."""
        graphs = []
        for digest in self.fitted.filter_digests:
            path = self.folder / FILTER_PATTERN.replace("*", digest)
            if not path.is_file() or hash_bytes(graph := path.read_bytes()) != digest:
                raise UserError(f"{path} is missing or damaged. Restore it from a copy, or train again.")
            graphs.append(graph)
        return tuple(graphs)

    def unload_models(self) -> None:
        self._detectors.clear()
        self.__dict__.pop("onnx_backend", None)

    def log(self) -> list[dict[str, float]]:
        """Return the rows of the log, without a last line that was truncated."""
        return self._read_json_lines(LOG_FILE, allow_truncation=True)

    def _read_json_lines(self, file_name: str, allow_truncation: bool = False) -> list[Any]:
        try:
            *lines, unterminated = (self.folder / file_name).read_bytes().split(b"\n")
            if unterminated and not allow_truncation:
                lines.append(unterminated)
            return [json.loads(line) for line in lines]
        except (FileNotFoundError, ValueError):
            raise UserError(f"{self.folder / file_name} is missing or damaged. Restore it from a copy.") from None

    def read_training_images(self) -> list[TrainingImage]:
        """Return the training and validation images of this run and of its earlier stages."""
        return [TrainingImage(*upgrade_training_image(row)) for row in self._read_json_lines(TRAINING_IMAGES_FILE)]

    def __repr__(self) -> str:
        return f"Run({self.name!r})"


def _reopen_run(location: str | Path, plugin: PluginArgument) -> Run:
    """`location` is an absolute path, or the name of a pretrained model in this installation."""
    return Run(PRETRAINED_DIRECTORY / location, plugin)


def open_run(folder: "str | os.PathLike[str] | Run", plugin: PluginArgument = None) -> Run:
    """Open a run, so that many calls share its weights. No code is executed except `plugin`.

    Args:
        folder: A directory that `fit` wrote, or "ships" for the pretrained model, unless a run here has that name.
        plugin: The file or class that the run was trained with, or a list of them.
    """
    if not isinstance(folder, Run):
        return Run(folder, plugin)
    folder.plugins += [loaded for loaded in load_plugins(plugin) if loaded not in folder.plugins]
    return folder
