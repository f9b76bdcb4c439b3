"""What the guard and its callback cost a sharded model of 12 blocks, on two ranks.

On uneven shards stock would hang, so there it gets as many batches on both ranks as the guarded run has on one.
"""

import argparse
import gc
import logging
import time
import warnings
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from benchmarks.rounds import GUARDED, STOCK, ratios, take_turns
from lightning_ddp_guard import ValSyncCheck
from tests import sharded
from tests.harness import run_ranks, trainer

BATCH = 512
WORKLOADS = ("training", "even validation", "even streams", "one rank idle")


class Stream(IterableDataset[torch.Tensor]):
    def __init__(self, steps: int, first_alone: bool) -> None:
        self.steps, self.first_alone = steps, first_alone

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(() if self.first_alone and dist.get_rank() else torch.rand(self.steps, BATCH) + dist.get_rank())


def one_call(kind: str, workload: str, guarded: bool, width: int, steps: int) -> float:
    model = sharded.Blocks(blocks=12, width=width, hidden=width)
    data: DataLoader[torch.Tensor] = DataLoader(torch.rand(2 * steps, BATCH), batch_size=None)
    if workload in WORKLOADS[2:]:
        data = DataLoader(Stream(steps, guarded and workload == "one rank idle"), batch_size=None)
    run = trainer(strategy=sharded.strategy(kind, guarded), callbacks=[ValSyncCheck()] if guarded else [])
    gc.collect()  # or the last call's model is freed during this one
    if dist.is_initialized():
        dist.barrier()
    start = time.perf_counter()
    if workload == "training":
        run.fit(model, data)
    else:
        run.validate(model, data, verbose=False)
    return time.perf_counter() - start


def rounds(kind: str, workload: str, count: int, width: int, steps: int) -> np.ndarray:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    one_call(kind, workload, True, width, steps)
    return take_turns(lambda arm: one_call(kind, workload, arm == GUARDED, width, steps), count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", default="fsdp2", choices=["fsdp1", "fsdp2", "zero1", "zero2", "zero3"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--width", type=int, default=384, help="of each block's two layers")
    parser.add_argument("--steps", type=int, default=12, help="of each Trainer call")
    parser.add_argument("--only", default="", help="run the workloads whose name holds this text")
    args = parser.parse_args()
    print("| Workload | Stock, ms a step | Guarded / stock | Stock / stock |\n|---|---|---|---|")
    for workload in (name for name in WORKLOADS if args.only in name):
        times = run_ranks(rounds, args.kind, workload, args.rounds, args.width, args.steps, timeout=3600).values[0]
        step, (_, noise, guarded) = np.median(times[:, STOCK]) / args.steps * 1000, ratios(times)
        print(f"| {workload} | {step:.0f} | {guarded:.3f} | {noise:.3f} |", flush=True)


if __name__ == "__main__":
    main()
