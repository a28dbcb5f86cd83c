"""Images a second of the faster of YOLO26n and YOLO11n on a list of files, in its fastest runtime, as JSON.

Ultralytics is AGPL: install it outside the project, with openvino for a CPU. The models have one class and random
weights, so they find nothing and spend no time on NMS, which favours them. Each configuration is timed on a sample,
and the fastest of each category on all the files.
"""

import argparse
import json
import os
import runpy
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

# Offline, it neither downloads nor reports anything.
os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": os.getcwd()}
CORES = sorted(os.sched_getaffinity(0))
MODELS = ("yolo26n", "yolo11n")
CPU_SAMPLE_SIZE, GPU_SAMPLE_SIZE = 12, 256  # images for each process
GPU_BATCH_SIZE = 32
keep_freed_memory = runpy.run_path(Path(__file__).parents[2] / "sarprep/utils/memory.py")["keep_freed_memory"]


class Configuration(NamedTuple):
    model_file: str
    precision: str  # f32 or bf16 on a CPU, f16 on a GPU
    process_count: int

    def __str__(self):
        return f"{self.model_file} {self.precision} x{self.process_count}"


def save_models(image_size, device, is_dynamic):
    """Return a file for each model and runtime, as Ultralytics exports it. A GPU has torch alone."""
    import torch
    from ultralytics import YOLO, settings
    from ultralytics.nn.tasks import DetectionModel

    settings.update({"sync": False})
    model_files = []
    for name in MODELS:
        model = YOLO(f"{name}.yaml")
        model.model = DetectionModel(f"{name}.yaml", nc=1, verbose=False)
        model.model.args = {"task": "detect"}
        # Batch norm gets true statistics. Without them the activations become denormal numbers, which are slow.
        for layer in model.model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
        model.model.train()(torch.rand(4, 3, 320, 320))
        head = model.model.model[-1]
        for branch in (*head.cv3, *(getattr(head, "one2one_cv3", None) or ())):  # the scores keep their low bias
            branch[-1].weight.data *= 1e-3
        model.save(torch_file := f"{name}-random.pt")
        model_files.append(torch_file)
        if device == "cpu":
            export = partial(YOLO(torch_file).export, imgsz=image_size, dynamic=is_dynamic)
            model_files += [str(export(format="onnx", simplify=False)), str(export(format="openvino"))]
    return model_files


def load_model(model_file, options, cores, precision="f32"):
    """Return a model that predicts on `cores` alone. `precision` applies to OpenVINO."""
    os.sched_setaffinity(0, cores)
    import numpy as np
    import torch
    from ultralytics import YOLO

    keep_freed_memory()  # as sartrain does for itself
    model = YOLO(model_file, task="detect")
    model.predict(np.zeros((options["imgsz"], options["imgsz"], 3), np.uint8), **options)
    backend = model.predictor.model.backend
    if model_file.endswith(".pt"):
        torch.set_num_threads(len(cores))  # it would leave one core idle
    elif model_file.endswith(".onnx"):  # it would take every core of the machine
        import onnxruntime

        session_options = onnxruntime.SessionOptions()
        session_options.intra_op_num_threads = len(cores)
        backend.session = onnxruntime.InferenceSession(model_file, session_options)
    else:
        graph = backend.ov.Core().read_model(next(Path(model_file).glob("*.xml")))
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": precision}
        backend.ov_compiled_model = backend.compile_model(graph, config=config)
    return model


def time_prediction(configuration, options, barrier, cores, files):
    """Return the seconds that one process takes for `files`, after a warm-up. All processes start together."""
    model = load_model(configuration.model_file, options, cores, configuration.precision)

    def predict_files(paths):
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as listing:  # Ultralytics' fastest loader
            listing.write("\n".join(paths))
            listing.flush()
            assert sum(1 for _ in model.predict(listing.name, stream=True, **options)) == len(paths)

    predict_files(files[: 2 * options["batch"]])
    predict_files(files[: len(files) % options["batch"] or 1])  # the shape of the last batch
    barrier.wait(timeout=300)
    started = time.perf_counter()
    predict_files(files)
    return time.perf_counter() - started


def run_in_processes(function, *arguments):
    """Return the results of one new process for each item of the arguments."""
    with ProcessPoolExecutor(len(arguments[0]), get_context("spawn")) as pool:
        return list(pool.map(function, *arguments))


def measure_rate(configuration, options, files):
    count = configuration.process_count
    with get_context("spawn").Manager() as manager:
        timer = partial(time_prediction, configuration, options, manager.Barrier(count))
        partitions = ([items[index::count] for index in range(count)] for items in (CORES, files))
        rate = len(files) / max(run_in_processes(timer, *partitions))
    print(f"{configuration}: {rate:.1f} images a second on {len(files)} files", file=sys.stderr)
    return rate


def list_configurations(model_files, device, gpu_process_count):
    """Return the configurations of each category."""
    if device != "cpu":
        counts = {"fp16": 1} | ({"fp16_multiprocess": gpu_process_count} if gpu_process_count > 1 else {})
        return {name: [Configuration(file, "f16", count) for file in model_files] for name, count in counts.items()}
    fp32 = [Configuration(file, "f32", count) for file in model_files for count in sorted({1, len(CORES)})]
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        return {"fp32": fp32}
    return {"fp32": fp32, "bf16": [each._replace(precision="bf16") for each in fp32 if "openvino" in each.model_file]}


def main():
    from PIL import Image

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("listing", type=Path, help="a text file with one absolute image path on each line")
    parser.add_argument("image_size", type=int)
    parser.add_argument("device")
    parser.add_argument("--gpu-processes", type=int, default=1, help="also time this many processes on one GPU")
    arguments = parser.parse_args()
    files, is_cpu = arguments.listing.read_text().splitlines(), arguments.device == "cpu"
    options = {"imgsz": arguments.image_size, "device": arguments.device, "verbose": False, "batch": 1}
    if not is_cpu:
        options |= {"quantize": 16, "batch": GPU_BATCH_SIZE}
    # A static shape is faster, unless it pads oblong images.
    is_dynamic = any(len(set(Image.open(file).size)) > 1 for file in files)
    model_files = save_models(arguments.image_size, arguments.device, is_dynamic)

    def measure_sample(configuration):
        sample_size = configuration.process_count * (CPU_SAMPLE_SIZE if is_cpu else GPU_SAMPLE_SIZE)
        return measure_rate(configuration, options, files[:: max(len(files) // sample_size, 1)][:sample_size])

    results = {}
    for category, configurations in list_configurations(model_files, arguments.device, arguments.gpu_processes).items():
        fastest = max(configurations, key=measure_sample)
        results[category] = {"configuration": str(fastest), "rate": measure_rate(fastest, options, files)}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
