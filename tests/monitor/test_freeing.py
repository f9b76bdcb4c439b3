"""What a guarded call has used is freed by reference counting: the collector is off in every test here."""

import gc
import math
import os
import socket
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group

from lightning_ddp_guard import guard
from lightning_ddp_guard._deadlines import Task, within
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.monitor.collectives.relay import Relay
from lightning_ddp_guard.monitor.guard import Callsites, Config, Guard
from lightning_ddp_guard.monitor.node import Node
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader


class Owned:
    def is_wanted(self):
        return False

    def fail(self):
        raise OSError("gone")


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_closed_guard_holds_nothing_of_the_users_and_is_freed_itself(tmp_path, no_collector):
    owned = Owned()
    outlets = {"rescue": owned, "on_halt": owned.fail, "callsites": Callsites(None, owned)}
    closed = Guard.start(Config(Settings(), 1800, str(tmp_path), **outlets))
    closed.close()
    parts = [weakref.ref(part) for part in (closed, closed._recorder, closed._watchdog, closed._watchdog.shutdown)]
    owned, outlets = weakref.ref(owned), None
    assert owned() is None  # although the guard is still held, as by Lightning's signal handlers
    del closed
    assert [part() for part in parts] == [None] * 4


def is_waited_for(owned):
    with pytest.raises(OSError, match="gone"):
        within(5, owned.fail)


def is_forgotten(owned):
    Task(owned.fail).finished(wait=5)


@pytest.mark.parametrize("use", [is_waited_for, is_forgotten])
def test_a_task_that_failed_holds_no_frame(use, no_collector, monkeypatch):
    monkeypatch.setattr("lightning_ddp_guard._deadlines.log.disabled", True)  # pytest may keep the records
    owned = Owned()
    use(owned)
    owned = weakref.ref(owned)
    assert owned() is None


def destroy():
    """Destroy the group, and return whether it is freed and the port with it."""
    dist.barrier()
    world, rank = weakref.ref(dist.group.WORLD), dist.get_rank()
    destroy_process_group()
    with socket.socket() as caller:
        is_open = rank == 0 and caller.connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) == 0
    time.sleep(0.5)  # as without the guard, rank 0 must have closed the old store before a peer looks for the new one
    return world() is None and not is_open


def fits():
    if os.environ["RANK"] == "0":
        time.sleep(0.2)  # so that the others are refused at first
    trainer().fit(Scripted(), loader(), loader())


def reduces():
    dist.init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=2)
    with guard():
        dist.all_reduce(torch.ones(1))


def folds(fold):
    gc.disable()
    freed = []
    for _ in range(2):
        fold()
        freed.append(destroy())
    return freed


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("fold", [fits, reduces])
def test_a_destroyed_group_is_freed_with_its_port(fold, nodes):
    assert run_ranks(folds, fold, nodes=nodes, timeout=30).values == [[True, True]] * 2


def counts_descriptors():
    counts = []
    for _ in range(2):
        folds(reduces)
        counts.append(len(os.listdir("/dev/fd")))
    return counts[1] - counts[0]


def test_folds_do_not_use_up_descriptors():
    assert run_ranks(counts_descriptors, nodes=2).values == [0, 0]


def test_a_relay_whose_store_answers_after_the_guard_has_closed_waits_no_further():
    node, asked, closed = Node.alone(), threading.Event(), threading.Event()
    node.count, waits = 2, []

    def add(key, share):
        asked.set()
        closed.wait()
        return share  # the other node has not come, and never will

    client = SimpleNamespace(add=add, wait_for=waits.append)
    relay = Relay(node, None, lambda seq: 0)
    meeting = Task(lambda: relay._meet(client, 0, 0))
    asked.wait()
    relay.stop()
    closed.set()
    assert meeting.finished(wait=math.inf) and relay.task.finished(wait=math.inf)
    assert (meeting.result(), waits) == (False, [])


def folds_in_one_block():
    with guard():
        return folds(fits)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_group_that_is_destroyed_inside_a_block_is_freed_too(nodes):
    assert run_ranks(folds_in_one_block, nodes=nodes, timeout=30).values == [[True, True]] * 2
