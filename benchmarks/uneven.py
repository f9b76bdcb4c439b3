"""Uneven training streams: TrainSyncCheck beside plain DDP with PyTorch's ``Join``, for time and for the weights.

The weights are compared with those of one process on the joined batches.
``Join`` does not work in Lightning, so its loop is written by hand. Stock Lightning, on even streams, is the base.
"""

import argparse
import itertools
import logging
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.rounds import ratios, take_turns
from lightning_ddp_guard import TrainSyncCheck
from tests.harness import run_ranks, trainer

LENGTHS, BATCH = (300, 150), 32


class Stream(IterableDataset[Tensor]):
    def __init__(self, rank: int, length: int) -> None:
        self.batches = torch.randn(length, BATCH, 64, generator=torch.Generator().manual_seed(rank))

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.batches)


class Model(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, batch: Tensor) -> Tensor:
        return (self.net(batch) - batch[:, :10]).square().mean()

    def training_step(self, batch: Tensor) -> Tensor:
        return self(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def by_hand(model: Model, forward: Callable[[Tensor], Tensor], batches: Iterator[Tensor]) -> None:
    optimizer = model.configure_optimizers()
    for batch in batches:
        optimizer.zero_grad()
        forward(batch).backward()
        optimizer.step()


def own_loader(length: int | None = None) -> DataLoader[Tensor]:
    return DataLoader(Stream(dist.get_rank(), length or LENGTHS[dist.get_rank()]), batch_size=None)


def joined(divides_by_all: bool) -> Callable[[Model], None]:
    def train(model: Model) -> None:
        ddp = DistributedDataParallel(model)
        with ddp.join(divide_by_initial_world_size=divides_by_all):
            by_hand(model, ddp, iter(own_loader()))

    return train


ARMS: dict[str, Callable[[Model], None]] = {
    "Stock Lightning, even streams": lambda model: trainer(strategy=DDPStrategy()).fit(model, own_loader(LENGTHS[0])),
    "TrainSyncCheck": lambda model: trainer(callbacks=[TrainSyncCheck()]).fit(model, own_loader()),
    "Join": joined(True),
    "Join, divide_by_initial_world_size=False": joined(False),
}


def rounds(count: int) -> tuple[np.ndarray, dict[str, float]]:
    """Each arm's seconds, and the largest difference of a weight from that of one process."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    alone, steps = Model(), itertools.zip_longest(*itertools.starmap(Stream, enumerate(LENGTHS)))
    by_hand(alone, alone, (torch.cat([batch for batch in step if batch is not None]) for step in steps))
    errors = {}

    def time_arm(arm: int) -> float:
        name, model = list(ARMS)[arm], Model()
        dist.barrier()
        start = time.perf_counter()
        ARMS[name](model)
        seconds = time.perf_counter() - start
        pairs = zip(model.parameters(), alone.parameters(), strict=True)
        errors[name] = max((ours - theirs).abs().max().item() for ours, theirs in pairs)
        return seconds

    return take_turns(time_arm, count, len(ARMS)), errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    times, errors = run_ranks(rounds, parser.parse_args().rounds, timeout=3600).values[0]
    stock = next(iter(ARMS))
    print("| Arm | ms a step | Against the first | Largest error of a weight |\n|---|---|---|---|")
    for name, seconds, ratio in zip(ARMS, np.median(times, 0), ratios(times), strict=True):
        error = "" if name == stock else f"{errors[name]:.1e}"
        print(f"| {name} | {seconds / LENGTHS[0] * 1000:.2f} | {ratio:.2f} | {error} |")


if __name__ == "__main__":
    main()
