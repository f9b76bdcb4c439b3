"""What the guard costs a Trainer call: stock and guarded, interleaved in one launch of two ranks.

The call is timed whole, its constructor included. The steps are timed from the start of the fourth to the start of the
last, which is what counts in a long job. Where keys are synced, stock also runs with no sync at all: no way of syncing
can take less.
"""

import argparse
import gc
import itertools
import logging
import time
import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.rounds import GUARDED, STOCK, ratios, take_turns
from lightning_ddp_guard import GuardedDDP, TrainSyncCheck, ValSyncCheck
from tests.harness import run_ranks, trainer

BATCH, WARM_UP = 32, 3
UNSYNCED = 3  # a fourth arm


class Workload(NamedTuple):
    steps: int
    goal: float | None
    trains: bool = True
    keys: int = 0  # synced in each step
    gathers: bool = False
    with_callbacks: bool = True
    resume: bool = False
    tokens: int = 1  # of a sample
    widths: tuple[int, ...] = (64,)  # of the hidden layers


class Timing(NamedTuple):
    """In seconds."""

    call: float
    step: float


WORKLOADS = {
    "training, long step, everything on": Workload(14, 1.01, resume=True, tokens=84, widths=(512,) * 3),
    "training, 4 million parameters, everything on": Workload(14, None, resume=True, tokens=10, widths=(1024,) * 5),
    "training, short step, the strategy alone": Workload(100, 1.03, with_callbacks=False, tokens=128),
    "training, short step, both callbacks": Workload(100, 1.15, tokens=128),
    "training, empty step, the strategy alone": Workload(200, None, with_callbacks=False),
    "training, empty step, both callbacks": Workload(200, None),
    "training, empty step, everything on": Workload(200, None, resume=True),
    "training, ten synced keys": Workload(100, 0.45, keys=10),
    "validation, 2 synced keys": Workload(600, 0.85, trains=False, keys=2),
    "validation, 50 synced keys": Workload(20, 0.50, trains=False, keys=50),
    "validation, an all_gather in every step": Workload(300, 1.20, trains=False, keys=2, gathers=True),
}


class Model(LightningModule):
    def __init__(self, workload: Workload, syncs: bool = True) -> None:
        super().__init__()
        sizes = itertools.pairwise((64, *workload.widths))
        hidden = (layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU()))
        self.net = nn.Sequential(*hidden, nn.Linear(workload.widths[-1], 10))
        self.keys = [f"key{number}" for number in range(workload.keys)]
        self.syncs = syncs
        self.starts: list[float] = []

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        self.starts.append(time.perf_counter())
        loss = self.net(batch).pow(2).mean()
        self.log("loss", loss)
        for key in self.keys:
            self.log(key, loss, sync_dist=self.syncs)
        return loss

    def validation_step(self, batch: torch.Tensor) -> None:
        self.starts.append(time.perf_counter())
        self.record(self.net(batch))

    def record(self, outputs: torch.Tensor) -> None:
        loss = outputs.mean()
        for key in self.keys:
            self.log(key, loss, sync_dist=self.syncs)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


class GatheringModel(Model):
    def validation_step(self, batch: torch.Tensor) -> None:
        self.starts.append(time.perf_counter())
        self.record(self.all_gather(self.net(batch)))


def one_call(workload: Workload, arm: int, data: torch.Tensor) -> Timing:
    model = (GatheringModel if workload.gathers else Model)(workload, syncs=arm != UNSYNCED)
    loader, guarded = DataLoader(data, batch_size=BATCH), arm == GUARDED
    gc.collect()  # or the last call's garbage is freed during this one
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    callbacks = [ValSyncCheck(), TrainSyncCheck()] if guarded and workload.with_callbacks else []
    run = trainer(strategy=GuardedDDP(resume=workload.resume) if guarded else DDPStrategy(), callbacks=callbacks)
    if workload.trains:
        run.fit(model, loader)
    else:
        run.validate(model, loader, verbose=False)
    starts = model.starts[WARM_UP:]
    return Timing(time.perf_counter() - start, (starts[-1] - starts[0]) / (len(starts) - 1))


def samples(workload: Workload) -> torch.Tensor:
    rows = torch.randn(workload.steps * BATCH * 2, 1, 64, generator=torch.Generator().manual_seed(0))
    return rows.expand(-1, workload.tokens, -1).squeeze(1)


def rounds(workload: Workload, count: int) -> np.ndarray:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    data = samples(workload)
    one_call(workload, GUARDED, data)
    return take_turns(lambda arm: one_call(workload, arm, data), count, 4 if workload.keys else 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--only", default="", help="run the workloads whose name holds this text")
    args = parser.parse_args()
    print("| Workload | Stock, ms a step | Steps: guarded | Stock | Call: guarded | Stock | No sync | Goal |")
    print("|---" * 8 + "|")
    for name, workload in WORKLOADS.items():
        if args.only in name:
            times = run_ranks(rounds, workload, args.rounds, timeout=3600).values[0]
            step = Timing._make(np.median(times[:, STOCK], 0)).step * 1000
            _, noise, guarded, *unsynced = map(Timing._make, ratios(times))
            cells = " | ".join(f"{ratio:.3f}" for ratio in (guarded.step, noise.step, guarded.call, noise.call))
            least = f"{unsynced[0].call:.3f}" if unsynced else ""
            print(f"| {name} | {step:.2f} | {cells} | {least} | {workload.goal or ''} |", flush=True)


if __name__ == "__main__":
    main()
