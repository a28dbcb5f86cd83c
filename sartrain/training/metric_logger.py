"""A run's log, as JSON lines and for TensorBoard."""

import json
from pathlib import Path

from torch.utils.tensorboard import SummaryWriter

from sartrain.runs.run import LOG_FILE, TENSORBOARD_DIRECTORY

FLUSH_SECONDS = 10


class MetricLogger:
    """Starts from the rows that a checkpoint holds, so that a resumed run logs no step twice."""

    def __init__(self, run_directory: Path, rows: list[dict[str, float]]) -> None:
        for event_file in (run_directory / TENSORBOARD_DIRECTORY).glob("events.out.tfevents.*"):
            event_file.unlink()
        self._lines = (run_directory / LOG_FILE).open("w", encoding="utf-8")
        self._events = SummaryWriter(run_directory / TENSORBOARD_DIRECTORY, flush_secs=FLUSH_SECONDS)
        for row in rows:
            self.write_row(row)

    def write_row(self, row: dict[str, float]) -> None:
        for name, value in row.items():
            if name != "step":
                self._events.add_scalar(name, value, row["step"])
        print(json.dumps(row), file=self._lines, flush=True)

    def close(self) -> None:
        self._lines.close()
        self._events.close()
