"""The commands' log handler. Library code only calls `logging.getLogger(__name__)`."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

LOGGER_NAMES = ("sarprep", "sartrain")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + self.format(record), file=sys.stderr)  # redraws any progress bar below the line


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Print both packages' records of level INFO and above on standard error."""
    handler, loggers = _StderrHandler(), [logging.getLogger(name) for name in LOGGER_NAMES]
    saved_states = [(logger.level, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False  # a dependency may add a root handler, which would repeat each line
    try:
        yield
    finally:
        for logger, (level, propagate) in zip(loggers, saved_states, strict=True):
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate
