"""The GPU table, each row beside its peer. Every benchmark is meant to take under nine minutes on an H100.

`--device cpu --size 128 --batch-size 2 --steps 2` checks the throughput benchmarks without a GPU.
"""

import itertools
import time

import torch
import torchvision
from common import PEERS, measure_seconds, print_metrics, run_benchmarks, run_command
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import sarprep
import sartrain
from sarprep.features.compute import compute_feature
from sarprep.features.devices import select_device
from sartrain.data.loader import TrainLoader, render_batch
from sartrain.data.sampler import AugmentationSampler
from sartrain.models.folding import optimize_for_inference
from sartrain.models.registry import create_detector
from sartrain.runs.record import RunRecord
from sartrain.training.cuda_graphs import CudaGraphFunction
from sartrain.training.recipes import resolve_settings
from sartrain.training.speedups import apply_speedup, list_speedups
from sartrain.training.statistics import compute_training_statistics, fit_parameters
from sartrain.training.step import TrainStep
from sartrain.training.trainer import Trainer
from sartrain.utils.devices import autocast

TORCHVISION_AP = 0.611  # Faster R-CNN R50, 12 epochs at 512 pixels, 132 s on an H100


def _build_cache(options, name="ssdd"):
    return sarprep.build(name, options.data / name, f"scratch/{name}.zarr", features="none")


def _measure_rate(options, function):
    """Images per second, after a warm-up that covers compiling and capturing."""
    for _ in range(max(options.steps // 3, 1)):
        function()
    synchronise = torch.cuda.synchronize if options.device != "cpu" else lambda: None
    synchronise()
    started = time.perf_counter()
    for _ in range(options.steps):
        function()
    synchronise()
    return options.steps * options.batch_size / (time.perf_counter() - started)


class TrainingFixture:
    """A ResNet-50 model on SSDD, with every layer trainable, fed from the cache."""

    def __init__(self, options, **overrides):
        self.options, self.device, cache = options, select_device(options.device), _build_cache(options)
        overrides |= {"recipe": "paper", "weights": options.weights, "batch_size": options.batch_size, "epochs": 100}
        overrides |= {"image_size": options.size, "frozen_norm": False, "learning_rate": 1e-4}
        overrides |= {"speedup": options.speedup if options.device != "cpu" else "none"}
        overrides |= {"weights": "none"} if overrides["model"] == "yolov4" else {}
        data = compute_training_statistics(cache)
        self.settings = resolve_settings(overrides, data, on_gpu=True)
        fitted = fit_parameters(cache, self.settings, data, self.device)
        loader = TrainLoader(AugmentationSampler(cache, self.settings, fitted), self.device, range(options.batch_size))
        self.model = create_detector(self.settings, fitted).move_to_device(self.device)
        self.train_step = TrainStep(self.model, self.settings)
        self.batches = loader.iterate_batches(zip(itertools.count(), itertools.repeat(0)))
        names = list_speedups(self.settings, options.steps, self.device, self.model.fixed_shapes)
        self.speedup = apply_speedup(self.train_step, names, [next(self.batches), next(self.batches)])

    def measure_training(self):
        return _measure_rate(self.options, lambda: self.train_step(next(self.batches), 1e-5))

    def measure_dense_layers(self):
        """Forward and backward alone, sped up in the same way."""

        dense = torch.compile(self.model, dynamic=False) if self.speedup == "compile" else self.model

        def backward(inputs):
            with autocast(self.device, "auto"):
                outputs = pytree.tree_leaves(dense(inputs))
            sum(output.mean() for output in outputs).backward()

        inputs, function = (
            render_batch(next(self.batches))[0],
            backward if self.speedup == "none" else CudaGraphFunction(backward),
        )
        return _measure_rate(self.options, lambda: function(inputs))

    def measure_prediction(self):
        inputs, model = render_batch(next(self.batches))[0], optimize_for_inference(self.model, "auto")
        with torch.no_grad(), autocast(self.device, "auto"):
            return _measure_rate(self.options, lambda: model.detect(inputs, 0.05).boxes.cpu())


def benchmark_accuracy(options):
    """The default fit on `--dataset`. The targets are a test AP of 73.5 in 8 minutes on HRSID, and 74 in 3 on SSDD."""
    run, cache = options.out or options.work_directory / "run", _build_cache(options, options.dataset)
    fitted = run_command(
        "sartrain", "fit", "--cache", cache.url, "--out", run, "--overwrite", "--weights", options.weights
    )
    metrics, validation = sartrain.evaluate(run), sartrain.open_run(run).outcome.validation["ap"]
    selected_metrics = {name: metrics[name] for name in ("ap", "ap50", "ap_inshore", "ap_without_leaks")}
    print_metrics(
        f"sartrain fit on {options.dataset}", seconds=fitted.seconds, **selected_metrics, validation_ap=validation
    )


class OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, _, arguments=(), options=None):
        self.count += 1
        return operator(*arguments, **options or {})


def benchmark_host_overhead(options):
    """The default GPU recipe on `--dataset`. The targets are 5 ms of host time for a batch, and 50 operator calls.

    With `--device cpu` it measures the first alone, with the images resident as they would be on a GPU.
    """
    cache, device = _build_cache(options, options.dataset), select_device(options.device)
    data = compute_training_statistics(cache)
    settings = resolve_settings({"weights": "none"}, data, on_gpu=True)
    fitted = fit_parameters(cache, settings, data, device)
    loader = TrainLoader(AugmentationSampler(cache, settings, fitted), device, range(settings.batch_size))
    if loader.store.resident is None:
        loader.store.upload_images(loader.sampler.images, device)
    steps = itertools.count()
    print_metrics("host time", ms_per_batch=1e3 * measure_seconds(lambda: loader.pack_batch(next(steps), 0), 200))
    if device.type != "cuda":
        return
    train_step = TrainStep(create_detector(settings, fitted).move_to_device(device), settings)
    apply_speedup(train_step, ["graphs"], [loader.load_batch(step) for step in (0, 1)])
    record = RunRecord(cache=cache.url, data_digest="", settings=settings, fitted=fitted)
    trainer = Trainer(options.work_directory, record, loader, train_step)
    with OperatorCounter() as counter:
        trainer.take_step(loader.load_batch(1))
    print_metrics("outside the captured step", operator_calls=counter.count)


def benchmark_time_to_ap(options):
    """The target is the AP of torchvision's Faster R-CNN within 30 s."""
    flags = "--seconds=132", "--backbone=resnet50.tv_in1k", "--width=256", "--size=512", "--batch-size=8"
    peer = run_command(
        "python", PEERS / "torchvision_ssdd.py", options.data / "ssdd", *flags, "--device", options.device
    )
    print_metrics("torchvision", **peer.json)
    cache, target_ap = _build_cache(options), max(TORCHVISION_AP, peer.json["ap"])
    for epochs in (6, 9, 13, 20, 30):  # chosen on validation; only the first to pass there is tested
        run = sartrain.fit(
            cache, options.work_directory / str(epochs), device=options.device, epochs=epochs, validations=1
        )
        if run.outcome.validation["ap"] >= target_ap:
            break
    print_metrics("sarnet", epochs=epochs, seconds=run.outcome.seconds, ap=sartrain.evaluate(run)["ap"], goal=target_ap)


def benchmark_faster_rcnn(options):
    """The target is twice torchvision's rate, in training and in prediction, at 800 px."""
    fixture = TrainingFixture(options, model="faster-rcnn", attention="bdam")
    inputs, targets = render_batch(next(fixture.batches))
    images = list((inputs.image / 255).expand(-1, 3, -1, -1))
    rows = zip(targets.boxes, targets.labels, targets.valid, strict=True)
    peer_targets = [{"boxes": boxes[valid], "labels": labels[valid] + 1} for boxes, labels, valid in rows]
    sizes = {"min_size": options.size, "max_size": options.size}
    peer = torchvision.models.detection.fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=2, **sizes)
    peer.to(fixture.device, memory_format=torch.channels_last)
    peer.backbone.register_forward_pre_hook(lambda _, args: args[0].contiguous(memory_format=torch.channels_last))
    optimizer = torch.optim.SGD(peer.parameters(), 1e-4, 0.9, fused=True)

    def run_peer_step():
        with autocast(fixture.device, "auto"):
            loss = sum(peer(images, peer_targets).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    rate, peer_rate = fixture.measure_training(), _measure_rate(options, run_peer_step)
    print_metrics(
        "faster-rcnn training",
        speedup=fixture.speedup,
        images_per_second=rate,
        torchvision=peer_rate,
        ratio=rate / peer_rate,
    )
    rate = fixture.measure_prediction()
    with torch.no_grad(), autocast(fixture.device, "auto"):
        peer_rate = _measure_rate(options, lambda: peer.eval()(images))
    print_metrics("faster-rcnn prediction", images_per_second=rate, torchvision=peer_rate, ratio=rate / peer_rate)


def _compare_with_dense_layers(options, *models):
    """The target is 80% of the rate of each model's dense layers alone."""
    for model in models:
        fixture = TrainingFixture(options, model=model)
        full_rate, dense = fixture.measure_training(), fixture.measure_dense_layers()
        print_metrics(
            model, speedup=fixture.speedup, images_per_second=full_rate, dense_layers=dense, fraction=full_rate / dense
        )
        torch.compiler.reset()


def benchmark_one_stage(options):
    _compare_with_dense_layers(options, "retinanet", "ssd", "fcos")


def benchmark_other_one_stage(options):
    _compare_with_dense_layers(options, "sarnet", "yolov4")


def benchmark_cascades(options):
    _compare_with_dense_layers(options, "cascade-rcnn", "reasoning-rcnn")


def benchmark_features(options):
    """The target is 75% of the rate without `gre` and `gre-wst`."""
    baseline_rate, feature_rate = (
        TrainingFixture(options, model="reasoning-rcnn", features=names).measure_training()
        for names in ("none", "gre,gre-wst")
    )
    print_metrics(
        "gre and gre-wst", images_per_second=feature_rate, without=baseline_rate, fraction=feature_rate / baseline_rate
    )


def benchmark_wst(options):
    """The target is six times kymatio's rate."""
    from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D

    images = torch.randint(256, (options.batch_size, 1, options.size, options.size), device=options.device)
    scattering = ScatteringTorch2D(2, images.shape[2:]).to(options.device)
    rate, peer_rate = (
        _measure_rate(options, lambda: compute_feature("wst", images)),
        _measure_rate(options, lambda: scattering(images / 255)),
    )
    print_metrics("wst", ms=1e3 / rate, kymatio_ms=1e3 / peer_rate, ratio=rate / peer_rate)


def benchmark_bdam_seed(options):
    """One of the six runs of the BDAM comparison. They gather in runs/bdam, for `sartrain compare`.

    The target is to come within 1.5 of the paper's AP of 65.9.
    """
    cache = sarprep.build("ssdd", options.data / "ssdd", "cache/ssdd-paper.zarr", features="none", eps=5, min_pts=5)
    overrides = {"model": "faster-rcnn", "recipe": "paper", "attention": options.attention, "seed": int(options.seed)}
    run = sartrain.fit(
        cache, f"runs/bdam/{options.attention}-{options.seed}", resume=True, weights=options.weights, **overrides
    )
    print_metrics(str(run.folder), seconds=run.outcome.seconds, ap=sartrain.evaluate(run)["ap"])


if __name__ == "__main__":
    torch.backends.cudnn.benchmark = True
    benchmarks = [
        benchmark_accuracy,
        benchmark_host_overhead,
        benchmark_time_to_ap,
        benchmark_faster_rcnn,
        benchmark_one_stage,
        benchmark_other_one_stage,
        benchmark_cascades,
        benchmark_features,
        benchmark_wst,
    ]
    benchmarks.append(benchmark_bdam_seed)
    sizes = {"size": 800, "batch_size": 16, "steps": 60}
    run_benchmarks(
        __doc__,
        benchmarks,
        device="cuda",
        dataset="ssdd",
        out=None,
        speedup="graphs",
        weights="imagenet",
        attention="bdam",
        seed="0",
        **sizes,
    )
