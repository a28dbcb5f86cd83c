"""Trains the packaged networks: `python -m sartrain.simulation.training hull|open-water`."""

import argparse
import logging
import warnings
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sartrain.models.layers import create_conv_block
from sartrain.simulation import networks
from sartrain.simulation.chips import PATCH_SIZE, create_classifier_examples, create_hull_example
from sartrain.simulation.sea import SeaSimulator
from sartrain.simulation.ships import sample_length, simulate_ship

logger = logging.getLogger(__name__)

BATCH_SIZE = 64
HIDDEN_WIDTH = 96
# Each layer's output channels and stride, after a 5×5 convolution of stride 2.
HULL_LAYERS = ((24, 1), (40, 2), (40, 1), (64, 2), (64, 1), (64, 2))
CLASSIFIER_LAYERS = ((24, 2), (32, 1), (48, 2))
STEM_WIDTH = 16
TYPICAL_LENGTH_M, TYPICAL_BEAM_M = 110, 19


def create_network(layers: Sequence[tuple[int, int]], chip_size: int, output_count: int) -> nn.Sequential:
    blocks = [create_conv_block(4, STEM_WIDTH, 5, 2)]
    for (in_channels, _), (out_channels, stride) in pairwise([(STEM_WIDTH, 2), *layers]):
        blocks.append(create_conv_block(in_channels, out_channels, 3, stride))
    feature_count = layers[-1][0] * (chip_size // 2 // int(np.prod([stride for _, stride in layers]))) ** 2
    head = nn.Linear(feature_count, HIDDEN_WIDTH), nn.ReLU(), nn.Linear(HIDDEN_WIDTH, output_count)
    return nn.Sequential(*blocks, nn.Flatten(), *head)


class HullNetwork(nn.Module):
    """Outputs the log length's three quantiles, the log beam, the doubled axis as a vector, and the centre."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = create_network(HULL_LAYERS, networks.HULL_CHIP_SIZE, 8)

    def forward(self, chips: Tensor) -> Tensor:
        length, below, above, beam, others = self.layers(chips).split([1, 1, 1, 1, 4], dim=1)
        length = length / 2
        quantiles = torch.cat(
            [length, length - functional.softplus(below) / 4, length + functional.softplus(above) / 4], 1
        )
        beam = 0.85 * length + beam / 8
        return torch.cat([quantiles + np.log(TYPICAL_LENGTH_M), beam + np.log(TYPICAL_BEAM_M), others], dim=1)


def compute_hull_loss(outputs: Tensor, targets: Tensor) -> Tensor:
    """Return the pinball loss of the length's quantiles plus L1 losses of the other outputs."""
    errors, quantiles = targets[:, :1] - outputs[:, :3], torch.tensor(networks.LENGTH_QUANTILES)
    pinball = torch.maximum(quantiles * errors, (quantiles - 1) * errors).sum(dim=1)
    return (2 * pinball + (outputs[:, 3:] - targets[:, 1:]).abs() @ torch.tensor([0.3, 0.15, 0.15, 0.03, 0.03])).mean()


def _optimize_network(network: nn.Module, compute_loss: Callable[[], Tensor], step_count: int) -> None:
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 4e-3, total_steps=step_count, pct_start=0.1, anneal_strategy="linear"
    )
    losses = []
    for step in range(1, step_count + 1):
        optimizer.zero_grad()
        (loss := compute_loss()).backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 250 == 0:
            logger.info("step %d of %d: loss %.4f", step, step_count, np.mean(losses[-250:]))
    network.eval()


def _encode_batch(chips: np.ndarray) -> Tensor:
    return torch.from_numpy(networks.encode_chips(chips, chips.shape[2])).to(memory_format=torch.channels_last)


def train_hull_network(rng: np.random.Generator, step_count: int) -> nn.Module:
    ships = [simulate_ship(rng, sample_length(rng, large_fraction=0.5)) for _ in range(5 * step_count)]
    sea = SeaSimulator(rng, other_sensor_fraction=0, field_count=min(step_count, 20))
    patches, network = [sea.simulate_patch(PATCH_SIZE) for _ in range(step_count // 10 + 1)], HullNetwork()

    def compute_loss() -> Tensor:
        chips, targets = zip(*(create_hull_example(rng, ships, patches) for _ in range(BATCH_SIZE)), strict=True)
        return compute_hull_loss(network(_encode_batch(np.stack(chips))), torch.from_numpy(np.stack(targets)))

    _optimize_network(network, compute_loss, step_count)
    return network


def train_classifier(rng: np.random.Generator, step_count: int) -> nn.Module:
    ships = [simulate_ship(rng, sample_length(rng, large_fraction=0)) for _ in range(3 * step_count // 2)]
    sea = SeaSimulator(rng, other_sensor_fraction=0.25, field_count=min(step_count, 40))
    chips, is_ship, offsets = create_classifier_examples(sea, ships, 3 * step_count, 16 * step_count)
    logger.info("%d ships and %d other peaks", is_ship.sum(), (~is_ship).sum())
    network = create_network(CLASSIFIER_LAYERS, networks.CLASSIFIER_CHIP_SIZE, 1)

    def compute_loss() -> Tensor:
        indices = rng.integers(len(chips), size=BATCH_SIZE)
        batch = chips[indices]
        for axis in (2, 3):  # reflections about the peak, which is at index size / 2
            is_flipped = rng.random(BATCH_SIZE) < 0.5
            batch[is_flipped] = np.roll(np.flip(batch[is_flipped], axis), 1, axis)
        is_transposed = rng.random(BATCH_SIZE) < 0.2  # the track's direction is not always known
        batch[is_transposed] = batch[is_transposed].swapaxes(2, 3)
        logits = network(_encode_batch(batch))[:, 0] + torch.from_numpy(offsets[indices])
        return functional.binary_cross_entropy_with_logits(logits, torch.from_numpy(is_ship[indices]).float())

    nn.init.constant_(network[-1].get_parameter("bias"), -float(offsets.mean()))
    _optimize_network(network, compute_loss, step_count)
    return network


def export_network(network: nn.Module, chip_size: int, path: Path) -> None:
    from sartrain.onnx.tracing import clear_metadata

    network.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    with warnings.catch_warnings(action="ignore"):  # torch warns about its own internals
        program = torch.onnx.export(
            network,
            (torch.zeros(2, 4, chip_size, chip_size),),
            input_names=["chips"],
            dynamic_shapes=[{0: "count"}],
            opset_version=18,
            verbose=False,
        )
    assert program
    clear_metadata(model := program.model_proto)
    path.write_bytes(model.SerializeToString())


RECIPES = {
    "hull": (train_hull_network, 4000, networks.HULL_CHIP_SIZE, networks.HULL_FILE),
    "open-water": (train_classifier, 5000, networks.CLASSIFIER_CHIP_SIZE, networks.CLASSIFIER_FILE),
}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=RECIPES)
    parser.add_argument("--steps", type=int, help="by default that of the packaged weights")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=networks.WEIGHTS_DIRECTORY, help="the output directory")
    options = parser.parse_args(arguments)
    train_network, step_count, chip_size, file_name = RECIPES[options.network]
    options.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(options.seed)
    network = train_network(np.random.default_rng(options.seed), options.steps or step_count)
    export_network(network, chip_size, options.out / file_name)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logger.setLevel(logging.INFO)
    main()
