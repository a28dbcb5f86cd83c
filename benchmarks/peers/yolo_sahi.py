"""The faster of YOLO26n and YOLO11n under SAHI on a whole scene: in its fastest runtime, one process on each core.

It needs the environment of `yolo.py`, and sahi. It makes no second pass, and its seconds exclude choosing the model.
"""

import json
import sys
import time

from yolo import CORES, load_model, run_in_processes, save_models

SLICE, OVERLAP = 1024, 0.125  # as sartrain's windows; SAHI's own 0.2 would take a fifth longer
OPTIONS = {"imgsz": SLICE, "device": sys.argv[2], "verbose": False}
if OPTIONS["device"] != "cpu":
    OPTIONS["quantize"] = 16


def time_slice(file):
    import numpy as np

    model, pixels = load_model(file, OPTIONS, CORES[:1]), np.random.default_rng(0).integers(255, size=(SLICE, SLICE, 3))
    started = time.perf_counter()
    for _ in range(5):
        model.predict(pixels.astype(np.uint8), **OPTIONS)
    return (time.perf_counter() - started) / 5


def search_strip(file, cores, strip_index, strip_count):
    yolo = load_model(file, OPTIONS, cores)
    import numpy as np
    import rasterio
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    model = AutoDetectionModel.from_pretrained("ultralytics", model=yolo, device=OPTIONS["device"], image_size=SLICE)
    with rasterio.open(sys.argv[1]) as scene:
        top, bottom = (scene.height * edge // strip_count for edge in (strip_index, strip_index + 1))
        amplitudes = scene.read(1, window=((top, bottom), (0, scene.width)))
    grey = np.minimum(amplitudes // 2, 255).astype(np.uint8)
    slices = {"slice_height": SLICE, "slice_width": SLICE}
    overlaps = {"overlap_height_ratio": OVERLAP, "overlap_width_ratio": OVERLAP}
    prediction = get_sliced_prediction(
        np.dstack([grey] * 3), model, perform_standard_pred=False, verbose=0, **slices, **overlaps
    )
    return len(prediction.object_prediction_list)


if __name__ == "__main__":
    model_files = save_models(SLICE, OPTIONS["device"], is_dynamic=False)
    model_file = min(model_files, key=lambda file: run_in_processes(time_slice, [file])[0])
    core_groups = [[core] for core in CORES] if OPTIONS["device"] == "cpu" else [CORES]
    started, strip_count = time.perf_counter(), len(core_groups)
    counts = run_in_processes(
        search_strip, [model_file] * strip_count, core_groups, range(strip_count), [strip_count] * strip_count
    )
    print(json.dumps({"seconds": time.perf_counter() - started, "model": model_file, "detections": sum(counts)}))
