"""One gated collective beside its alternatives, the footprint over ten times the steps, and the cost of idle()."""

import contextlib
import statistics
import time
from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist

from lightning_ddp_guard import guard, idle
from tests.harness import run_ranks

CALLS, ROUNDS = 200, 16


def _milliseconds(call: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1000


def one_collective() -> dict[str, float]:
    dist.init_process_group("gloo")
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    checked = dist.new_group()
    dist.set_debug_level(dist.DebugLevel.OFF)
    mine, everyone = torch.ones(4), [torch.ones(4), torch.ones(4)]

    def gather(group: dist.ProcessGroup | None = None) -> None:
        dist.all_gather(everyone, mine, group=group)

    arms = {
        "bare": gather,
        "gated": gather,
        "monitored_barrier": lambda: (dist.monitored_barrier(), gather()),
        "DETAIL": lambda: gather(checked),
    }
    times: dict[str, list[float]] = {name: [] for name in arms}
    for number in range(ROUNDS):
        for name in [*arms, *arms][number % len(arms) :][: len(arms)]:
            with guard() if name == "gated" else contextlib.nullcontext():
                times[name].append(_milliseconds(arms[name]))
    added = {name: [time_ - bare for time_, bare in zip(times[name], times["bare"], strict=True)] for name in arms}
    return {name: statistics.median(times[name] if name == "bare" else added[name]) for name in arms}


def footprint() -> list[tuple[int, float, int]]:
    dist.init_process_group("gloo")
    store, rows, done = dist.distributed_c10d._get_default_store(), [], 0
    with guard():
        for steps in (2500, 25000):
            for _ in range(done, steps):
                dist.all_reduce(torch.ones(4))
            done = steps
            time.sleep(0.5)  # spent keys are deleted in the background
            rows.append((steps, psutil.Process().memory_info().rss / 2**20, store.num_keys()))
    return rows


def idling() -> tuple[float, float]:
    """The share of a core that a waiting rank uses, and the milliseconds until it has a request."""
    dist.init_process_group("gloo")
    delays, shares = [], []
    with guard():
        for pause in (1, 1, 1, 1, 10):
            sent, start, used = torch.zeros(1, dtype=torch.float64), time.monotonic(), time.process_time()
            with idle():
                if dist.get_rank() == 0:
                    time.sleep(pause)
                    sent += time.monotonic()
                dist.broadcast(sent, src=0)
            delays.append((time.monotonic() - sent.item()) * 1000)
            shares.append((time.process_time() - used) / (time.monotonic() - start))
    return shares[-1], statistics.median(delays)


def main() -> None:
    for nodes, title in ((1, "Two ranks of one node"), (2, "Two nodes")):
        cost = run_ranks(one_collective, nodes=nodes, timeout=600).values[0]
        ratio = cost["gated"] / min(cost["monitored_barrier"], cost["DETAIL"])
        print(f"{title}\n  a bare all_gather takes {cost.pop('bare'):.3f} ms")
        print("  added: " + ", ".join(f"{name} {added:.3f} ms" for name, added in cost.items()))
        print(f"  the gate adds {ratio:.2f} of what the cheaper alternative adds")
        for steps, memory, keys in run_ranks(footprint, nodes=nodes, timeout=600).values[0]:
            print(f"  after {steps} collectives: {memory:.1f} MiB resident, {keys} store keys")
        (leader, _), (waiter, delay) = run_ranks(idling, nodes=nodes).values
        print(
            f"  idle: rank 0 uses {leader:.2%} of a core, rank 1 {waiter:.2%}; it wakes in {delay:.1f} ms", flush=True
        )


if __name__ == "__main__":
    main()
