"""A model-parallel server that may wait for ever for its next request, and still notices a dead rank.

    echo "1 2 3 4" | torchrun --nproc-per-node=2 examples/server.py

Rank 0 reads four numbers a line from standard input. Each rank holds a slice of one linear layer.
"""

import sys

import torch
import torch.distributed as dist

from lightning_ddp_guard import guard, idle, stage

FEATURES = 4


def next_request() -> list[float] | None:
    """Rank 0's next well-formed line, on every rank; None at the end of the input."""
    request: list[list[float] | None] = [None]
    for line in sys.stdin if dist.get_rank() == 0 else ():
        try:
            numbers = [float(word) for word in line.split()]
        except ValueError:
            numbers = []
        if len(numbers) == FEATURES:
            request = [numbers]
            break
        print(f"send {FEATURES} numbers", flush=True)
    dist.broadcast_object_list(request, src=0)
    return request[0]


def serve() -> None:
    weights = torch.full((2, FEATURES), dist.get_rank() + 1.0)
    while True:
        with idle():
            request = next_request()
        if request is None:
            return
        with stage("inference", timeout="30s"):
            parts = [torch.empty(2) for _ in range(dist.get_world_size())]
            dist.all_gather(parts, weights @ torch.tensor(request))
        if dist.get_rank() == 0:
            print(torch.cat(parts).tolist(), flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with guard():
        serve()
    dist.destroy_process_group()
