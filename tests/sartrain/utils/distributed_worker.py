"""The program of each process in test_distributed.py. Rank 0 writes the results to the working directory."""

import json
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch

import sartrain
from sartrain.data.loader import TrainLoader
from sartrain.data.sampler import AugmentationSampler
from sartrain.models.registry import create_detector
from sartrain.training.recipes import resolve_settings
from sartrain.training.statistics import compute_training_statistics, fit_parameters
from sartrain.training.step import TrainStep
from sartrain.utils import distributed


def compute_gradients(cache):
    overrides = {"backbone": "test_resnet", "weights": "none", "crop": 64, "precision": "fp32", "clip_norm": "inf"}
    device, statistics = torch.device("cpu"), compute_training_statistics(cache)
    settings = resolve_settings(overrides | {"chips": 2}, statistics, on_gpu=False)
    fitted = fit_parameters(cache, settings, statistics, device)
    torch.manual_seed(0)
    train_step = TrainStep(create_detector(settings, fitted).move_to_device(device), settings)
    train_step.model.eval()  # batch norm would use the statistics of each process's own canvases
    rows = distributed.get_local_rows(settings.batch_size)
    train_step(TrainLoader(AugmentationSampler(cache, settings, fitted), device, rows).load_batch(0), 1e-4)
    return train_step.gradients.numpy()


def main(cache, init):
    with distributed.init_process_group("cpu"):
        gradients = compute_gradients(cache)
        run = sartrain.fit(cache, "run", init=init, steps=2, batch_size=4, crop=96, chips=4, learning_rate=1e-4)
        ap = sartrain.evaluate(run, split="val")["ap"]

        def write_results_slowly():
            time.sleep(1)
            np.save("gradients.npy", gradients)
            Path("ap.json").write_text(json.dumps(ap))

        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2))
        distributed.run_on_main_process(write_results_slowly)
        assert Path("ap.json").exists()


if __name__ == "__main__":
    main(*sys.argv[1:])
