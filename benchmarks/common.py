"""Timing, peak memory, and the command line that the benchmark scripts share."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from sarprep.utils.memory import keep_freed_memory

CORES = len(os.sched_getaffinity(0))
PEERS = Path(__file__).parent / "peers"


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float


class CommandResult(NamedTuple):
    seconds: float
    peak_gb: float
    output: str

    @property
    def json(self):
        return json.loads(self.output.splitlines()[-1])


def run_command(name, *arguments, **options):
    """Run one of this environment's programs. Builds use threads, so one process holds all their memory."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        command_line = [Path(sys.executable).parent / name, *map(str, arguments)]
        process, peak_gb = subprocess.Popen(command_line, stdout=output, stderr=errors, **options), 0
        while process.poll() is None:
            peak_gb = max(peak_gb, read_peak_gb(process.pid))
            time.sleep(0.02)
        elapsed_seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            sys.exit(errors.read())
        return CommandResult(elapsed_seconds, peak_gb, output.read())


def read_peak_gb(pid):
    """From the kernel's high-water mark. `ru_maxrss` would start from the parent's."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e9 if match else 0


def measure_seconds(function, repeats=1):
    """The median time of a call. Callers warm up first where that is fair."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def print_metrics(name, **metrics):
    fields = (f"{key.replace('_', ' ')} {f'{v:.4g}' if isinstance(v, float) else v}" for key, v in metrics.items())
    print(f"{name}: {', '.join(fields)}", flush=True)


def run_benchmarks(description, benchmarks, **options):
    """Run the benchmarks named on the command line, or all. Each gets the options and an empty `work_directory`."""
    parser = argparse.ArgumentParser(description=description)
    by_name = {benchmark.__name__.removeprefix("benchmark_"): benchmark for benchmark in benchmarks}
    parser.add_argument("names", nargs="*", metavar="BENCHMARK", help=", ".join(by_name))
    parser.add_argument("--data", type=Path, default=os.environ.get("SAR_DATA", "data"), help="holds ssdd/ and others")
    for name, default in options.items():
        parser.add_argument(f"--{name.replace('_', '-')}", default=default, type=type(default or ""))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(by_name):
        parser.error(f"unknown benchmarks: {', '.join(unknown)}")
    keep_freed_memory()  # as the commands do; a peer in this process has it too
    print(f"{CORES} cores, {platform.machine()}, Python {platform.python_version()}", flush=True)
    Path("scratch").mkdir(exist_ok=True)
    for name in arguments.names or by_name:
        with tempfile.TemporaryDirectory(dir="scratch") as directory:
            arguments.work_directory = Path(directory).resolve()
            by_name[name](arguments)
