"""What the guard costs a Trainer call: stock and guarded, interleaved in one launch of two ranks.

Each round runs stock, stock again and guarded in rotating order. The figure is the median of the rounds' ratios, and
stock against itself shows the noise.
"""

import argparse
import gc
import logging
import statistics
import time
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck, ValSyncCheck
from tests.harness import run_ranks, trainer

BATCH = 32


class Workload(NamedTuple):
    steps: int
    goal: float | None
    trains: bool = True
    keys: int = 0  # synced in each step
    logs: bool = True  # a training step logs its loss, with no sync
    gathers: bool = False
    with_callbacks: bool = True
    resume: bool = False


WORKLOADS = {
    "training, the strategy alone": Workload(400, 1.02, with_callbacks=False),
    "training, both callbacks": Workload(400, 1.03),
    "training, ten synced keys": Workload(100, 0.45, keys=10),
    "training, nothing logged, the strategy alone": Workload(400, None, logs=False, with_callbacks=False),
    "training, nothing logged, both callbacks": Workload(400, None, logs=False),
    "training, both callbacks and resume": Workload(400, None, resume=True),
    "validation, 2 synced keys": Workload(600, 1.05, trains=False, keys=2),
    "validation, 50 synced keys": Workload(20, 0.85, trains=False, keys=50),
    "validation, an all_gather in every step": Workload(300, 1.30, trains=False, keys=2, gathers=True),
}


class Model(LightningModule):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        self.keys = [f"key{number}" for number in range(workload.keys)]
        self.logs = workload.logs

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = self.net(batch).pow(2).mean()
        if self.logs:
            self.log("loss", loss)
        for key in self.keys:
            self.log(key, loss, sync_dist=True)
        return loss

    def validation_step(self, batch: torch.Tensor) -> None:
        self.record(self.net(batch))

    def record(self, outputs: torch.Tensor) -> None:
        loss = outputs.mean()
        for key in self.keys:
            self.log(key, loss, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


class GatheringModel(Model):
    def validation_step(self, batch: torch.Tensor) -> None:
        self.record(self.all_gather(self.net(batch)))


def one_call(workload: Workload, guarded: bool, data: torch.Tensor) -> float:
    model, loader = (GatheringModel if workload.gathers else Model)(workload), DataLoader(data, batch_size=BATCH)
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
    return time.perf_counter() - start


def rounds(workload: Workload, count: int) -> list[list[float]]:
    """Per round: the seconds of stock, stock again, and guarded."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    data = torch.randn(workload.steps * BATCH * 2, 64, generator=torch.Generator().manual_seed(0))
    one_call(workload, True, data)
    times = [[0.0] * 3 for _ in range(count)]
    for number, row in enumerate(times):
        for turn in range(3):
            arm = (number + turn) % 3
            row[arm] = one_call(workload, arm == 2, data)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--only", default="", help="run the workloads whose name holds this text")
    args = parser.parse_args()
    print("| Workload | Stock, ms a step | Guarded / stock | Stock / stock | Goal |\n|---|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        if args.only in name:
            times = run_ranks(rounds, workload, args.rounds, timeout=3600).values[0]
            step = statistics.median(stock for stock, _, _ in times) / workload.steps * 1000
            guarded = statistics.median(guarded / stock for stock, _, guarded in times)
            noise = statistics.median(again / stock for stock, again, _ in times)
            print(f"| {name} | {step:.2f} | {guarded:.3f} | {noise:.3f} | {workload.goal or ''} |", flush=True)


if __name__ == "__main__":
    main()
