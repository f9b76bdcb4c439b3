"""What `ddp-guard run` costs a step of plain DDP: python -m benchmarks.plain

The model has buffers, and each step takes a batch from a DataLoader and all-reduces its loss. Each round runs stock,
stock again and guarded in rotating order, in one launch of two ranks. The figure is the median of the rounds' ratios.
"""

import argparse
import os
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from tests.harness import free_port, run_ranks
from tests.plain.jobs import process_group

ARMS = ("stock", "stock", "run")
WARM_UP = 5


def seconds_a_step(how: str, port: int, rows: int, steps: int) -> float:
    place = {"init_method": f"tcp://127.0.0.1:{port}", "rank": int(os.environ["RANK"]), "world_size": 2}
    with process_group(how, **place):
        layers = nn.Linear(256, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 1)
        model = DistributedDataParallel(nn.Sequential(*layers))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for number, batch in enumerate(DataLoader([torch.randn(rows, 256)] * (WARM_UP + steps), None)):
            if number == WARM_UP:
                start = time.perf_counter()
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            dist.all_reduce(loss.detach())
        return (time.perf_counter() - start) / steps


def rounds(ports: list[list[int]], rows: int, steps: int) -> list[list[float]]:
    times = [[0.0] * len(ARMS) for _ in ports]
    for number, row in enumerate(times):
        for turn in range(len(ARMS)):
            arm = (number + turn) % len(ARMS)
            row[arm] = seconds_a_step(ARMS[arm], ports[number][arm], rows, steps)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=48)
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--rows", type=int, default=2048, help="of a batch; choose it for a step of about 20 ms")
    args = parser.parse_args()
    ports = [[free_port() for _ in ARMS] for _ in range(args.rounds)]
    times = run_ranks(rounds, ports, args.rows, args.steps, timeout=3600).values[0]
    step = statistics.median(stock for stock, _, _ in times) * 1000
    guarded = statistics.median(guarded / stock for stock, _, guarded in times)
    noise = statistics.median(again / stock for stock, again, _ in times)
    print("| Stock, ms a step | Guarded / stock | Stock / stock | Goal at 20 ms |\n|---|---|---|---|")
    print(f"| {step:.2f} | {guarded:.3f} | {noise:.3f} | 1.03 |")


if __name__ == "__main__":
    main()
