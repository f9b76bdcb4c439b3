"""What `ddp-guard run` costs a step of plain DDP: python -m benchmarks.plain

The model has buffers, and each step takes a batch from a DataLoader and all-reduces its loss. Many short rounds keep
other work on the machine out of the figure. They are too short for the status file, though.
"""

import argparse
import contextlib
import time
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from benchmarks.rounds import GUARDED, STOCK, ratios, take_turns
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.standalone import Block
from tests.harness import run_ranks
from tests.plain.jobs import process_group

WARM_UP, STEPS = 3, 6  # a line's first three collectives pass the gate


@contextlib.contextmanager
def as_under_run() -> Iterator[None]:
    Block.unasked = block = Block(Settings())
    block.open()
    yield
    block.close(None)


def seconds_a_step(model: nn.Module, rows: int) -> float:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for number, batch in enumerate(DataLoader([torch.randn(rows, 256)] * (WARM_UP + STEPS), None)):
        if number == WARM_UP:
            start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach())
    return (time.perf_counter() - start) / STEPS


def rounds(count: int, rows: int) -> tuple[np.ndarray, float]:
    """The arms' seconds a step. Also the CPU's seconds a step, over all."""

    def time_arm(arm: int) -> float:
        with as_under_run() if arm == GUARDED else contextlib.nullcontext():
            return seconds_a_step(model, rows)

    with process_group("stock"):
        layers = nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 1)
        model = DistributedDataParallel(nn.Sequential(*layers))
        times = take_turns(time_arm, count)
    return times, time.process_time() / (count * 3 * (WARM_UP + STEPS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=150)
    parser.add_argument("--rows", type=int, default=4096, help="of a batch; choose it for 20 ms of CPU time a step")
    args = parser.parse_args()
    times, on_cpu = run_ranks(rounds, args.rounds, args.rows, timeout=3600).values[0]
    step, (_, noise, guarded) = np.median(times[:, STOCK]) * 1000, ratios(times)
    print("| Stock, ms a step | CPU, ms a step | Guarded / stock | Stock / stock | Goal |\n|---|---|---|---|---|")
    print(f"| {step:.1f} | {on_cpu * 1000:.1f} | {guarded:.3f} | {noise:.3f} | 1.03 |")


if __name__ == "__main__":
    main()
