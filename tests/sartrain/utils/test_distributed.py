import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sartrain
from tests.sartrain.utils import distributed_worker
from tests.support import LOOPBACK, ROOT, find_free_port


def test_two_processes_equal_one_and_wait_beyond_the_default_timeout(demo_cache, trained_run):
    """The processes get the environment that torchrun would give them."""
    environment = os.environ | {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(find_free_port()), "PYTHONPATH": str(ROOT)}
    environment |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    arguments = [sys.executable, "-m", distributed_worker.__name__, demo_cache.url, trained_run.folder]
    processes = [subprocess.Popen(arguments, env=environment | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [process.wait(600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()

    expected = distributed_worker.compute_gradients(demo_cache)
    assert np.linalg.norm(expected) > 0.1
    assert np.linalg.norm(np.load("gradients.npy") - expected) / np.linalg.norm(expected) < 1e-4
    run = sartrain.open_run("run")
    expected_ap = pytest.approx(sartrain.evaluate(run, split="val")["ap"], abs=1e-4)
    assert run.outcome.hardware.startswith("2 ×") and run.outcome.validation["ap"] > 0
    assert run.outcome.validation["ap"] == expected_ap and json.loads(Path("ap.json").read_text()) == expected_ap
