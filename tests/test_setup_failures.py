"""A guard that cannot set itself up on one rank lets every rank go on unguarded, with one warning."""

import errno
import faulthandler
import mmap
import os
import resource
import socket
import threading
import warnings

import pytest
import torch
import torch.distributed as dist

from lightning_ddp_guard import GuardedDDP, guard
from lightning_ddp_guard.monitor.backstop import Backstop
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.monitor.node import joining
from lightning_ddp_guard.monitor.watchdog import fault_detector
from lightning_ddp_guard.preflight.network import interfaces, ports, probes
from lightning_ddp_guard.preflight.rollcall import verdicts
from tests.harness import leaks, run_ranks, trainer
from tests.models import Scripted, loader

WARNING = "and the job goes on unguarded."


def fits_twice(strategy=GuardedDDP):
    """The steps of two Trainer calls, and all that was to be seen of the guard during them."""
    warnings.simplefilter("always")
    seen, steps = set(), []

    def look(*_):
        seen.update(filter(None, [Guard.running and "a guard", *leaks()]))

    for _ in range(2):
        run = trainer(strategy=strategy())
        run.fit(Scripted(on_train_start=look), loader(), loader())
        steps.append(run.global_step)
    return steps, seen


def assert_unguarded(outcome):
    assert outcome.values == [([6, 6], set())] * 2
    assert outcome.output.count(f"{WARNING}\n") == 1


def leave_descriptors(spare):
    limit = len(os.listdir("/dev/fd")) - 1 + spare
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))


def short_of_descriptors(ranks, spare, strategy=GuardedDDP):
    if int(os.environ["RANK"]) in ranks:
        leave_descriptors(spare)
    return fits_twice(strategy)


def stock():
    return "ddp"


@pytest.mark.parametrize(("ranks", "spare", "nodes"), [([0], 24, 1), ([1], 12, 2), ([0, 1], 30, 2)])
def test_a_rank_with_few_descriptors(ranks, spare, nodes):
    outcome = run_ranks(short_of_descriptors, ranks, spare, nodes=nodes, timeout=30)
    assert_unguarded(outcome)
    assert "ulimit -n" in outcome.output


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_the_fewest_descriptors_that_do_for_stock_do_for_the_guard(rank):
    def finishes(spare):
        return run_ranks(short_of_descriptors, [rank], spare, stock).codes == [0, 0]

    spare = 12 if rank else 24
    while finishes(spare - 1):
        spare -= 1
    assert_unguarded(run_ranks(short_of_descriptors, [rank], spare, timeout=30))


def break_at(place):
    owner, name, error = PLACES[place]

    def fail(*_, **__):
        raise error

    setattr(owner, name, fail)


NO_FILES, BUG = OSError(errno.EMFILE, "Too many open files"), ZeroDivisionError("a bug")
PLACES = {
    "port range": (ports, "apply", BUG),
    "dial": (probes, "dial", NO_FILES),
    "interfaces": (interfaces, "local_interfaces", BUG),
    "probe": (socket, "create_connection", NO_FILES),
    "coordinator": (verdicts, "by_host", BUG),
    "named pipe": (os, "mkfifo", BUG),
    "memory": (mmap, "mmap", NO_FILES),
    "placement": (joining, "group_by", BUG),
    "pipe": (os, "pipe", NO_FILES),
    "constructor": (fault_detector, "FaultDetector", BUG),
    "trap": (faulthandler, "register", BUG),
    "crash dump": (faulthandler, "enable", BUG),
    "last patch": (Backstop, "_take_over", BUG),
    "thread": (threading.Thread, "start", RuntimeError("can't start new thread")),
}


def breaks(place, ranks):
    if int(os.environ["RANK"]) in ranks:
        break_at(place)
    return fits_twice()


def cases():
    for place in PLACES:
        for ranks, nodes in (([0], 2), ([1], 2), ([0], 1), ([1], 1), ([0, 1], 2)):
            if (place in ("coordinator", "placement") and 0 not in ranks) or (place == "interfaces" and nodes == 1):
                continue
            is_quick = (ranks, nodes) == ([0], 2) or (ranks, nodes, place) in [([1], 2, "dial"), ([1], 1, "trap")]
            yield pytest.param(place, ranks, nodes, marks=() if is_quick else [pytest.mark.slow, pytest.mark.sampled])


@pytest.mark.parametrize(("place", "ranks", "nodes"), list(cases()))
def test_a_failure_at_any_point(place, ranks, nodes):
    assert_unguarded(run_ranks(breaks, place, ranks, nodes=nodes, timeout=30))


def breaks_in_the_second_block(place):
    dist.init_process_group("gloo")
    total = torch.ones(1)
    for block in range(3):
        if (dist.get_rank(), block) == (1, 1):
            break_at(place)
        with guard():
            dist.all_reduce(total)
    return total.item()


@pytest.mark.parametrize(("place", "nodes"), [("pipe", 1), ("constructor", 2), ("last patch", 2)])
def test_a_failure_in_a_later_call(place, nodes):
    outcome = run_ranks(breaks_in_the_second_block, place, nodes=nodes, timeout=30)
    assert outcome.values == [8, 8]
    assert outcome.output.count(WARNING) == 1
