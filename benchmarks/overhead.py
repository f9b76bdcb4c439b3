"""What the guard costs a Trainer call: stock and guarded, interleaved in one launch of two ranks.

Each round runs stock, stock again and guarded in rotating order. The figure is the median of the rounds' ratios, and
stock against itself shows the noise.
"""

import argparse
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

from lightning_ddp_guard import GuardedDDP, ValSyncCheck
from tests.harness import run_ranks, trainer

BATCH = 32


class Workload(NamedTuple):
    steps: int
    keys: int  # synced in each validation step; with none, it trains
    goal: float | None
    gathers: bool = False
    with_callback: bool = True
    resume: bool = False


WORKLOADS = {
    "training, 400 steps, the strategy alone": Workload(400, 0, 1.09, with_callback=False),
    "training, 400 steps": Workload(400, 0, 1.03),
    "training, 400 steps, with resume": Workload(400, 0, None, resume=True),
    "validation, 600 steps, 2 synced keys": Workload(600, 2, 1.05),
    "validation, 20 steps, 50 synced keys": Workload(20, 50, 0.85),
    "validation with an all_gather in every step": Workload(300, 2, 1.30, gathers=True),
}


class Model(LightningModule):
    def __init__(self, keys: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        self.keys = [f"key{number}" for number in range(keys)]

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = self.net(batch).pow(2).mean()
        self.log("loss", loss)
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


def one_call(workload: str, guarded: bool, data: torch.Tensor) -> float:
    _, keys, _, gathers, with_callback, resume = WORKLOADS[workload]
    model, loader = (GatheringModel if gathers else Model)(keys), DataLoader(data, batch_size=BATCH)
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    callbacks = [ValSyncCheck()] if guarded and with_callback else []
    run = trainer(strategy=GuardedDDP(resume=resume) if guarded else DDPStrategy(), callbacks=callbacks)
    if keys:
        run.validate(model, loader, verbose=False)
    else:
        run.fit(model, loader)
    return time.perf_counter() - start


def rounds(workload: str, count: int) -> list[list[float]]:
    """Per round: the seconds of stock, stock again, and guarded."""
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    data = torch.randn(WORKLOADS[workload].steps * BATCH * 2, 64)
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
    for name, (steps, _, goal, *_) in WORKLOADS.items():
        if args.only in name:
            times = run_ranks(rounds, name, args.rounds, timeout=3600).values[0]
            step = statistics.median(stock for stock, _, _ in times) / steps * 1000
            guarded = statistics.median(guarded / stock for stock, _, guarded in times)
            noise = statistics.median(again / stock for stock, again, _ in times)
            print(f"| {name} | {step:.2f} | {guarded:.3f} | {noise:.3f} | {goal or ''} |", flush=True)


if __name__ == "__main__":
    main()
