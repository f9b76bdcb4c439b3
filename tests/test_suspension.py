"""Time for which the whole job is suspended, as by `scontrol suspend`, counts against no deadline."""

import ctypes
import functools
import math
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from lightning_ddp_guard import GuardedDDP, guard
from lightning_ddp_guard._deadlines import Task, polling, within
from lightning_ddp_guard.compat.torch.groups import timeout_of
from lightning_ddp_guard.monitor.guard import ExitTimer
from lightning_ddp_guard.store.client import StoreClient
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader
from tests.strategies.test_nccl_timing import shorten

LIMIT = 3


def be_suspended():
    """In a rank: ask for the suspension, and return a little after it."""
    time.sleep(0.2)  # for the others to begin their wait
    Path("suspend").touch()
    while not Path("resumed").exists():
        time.sleep(0.01)
    time.sleep(0.6)  # for a deadline that has passed to be noticed


def run_suspended(folder, job, *args, children=True, **options):
    def suspend(pids):
        assert any((folder / "suspend").exists() for _ in polling(60))
        processes = [psutil.Process(pid) for pid in pids]
        if children:
            processes += [child for process in processes for child in process.children()]
        for process in processes:
            process.suspend()
        time.sleep(LIMIT + 0.5)
        for process in processes:
            process.resume()
        (folder / "resumed").touch()

    return run_ranks(job, *args, folder=folder, meanwhile=suspend, **options)


def waits_in_every_way():
    over = threading.Event()

    def asks_the_store():
        client = StoreClient("test", dist.HashStore())
        with client.deadline(LIMIT):
            return client.run(over.wait)

    waits = (
        lambda: within(LIMIT, over.wait),
        lambda: any(over.is_set() for _ in polling(LIMIT)),
        lambda: Task(over.wait).finished(wait=LIMIT),
        asks_the_store,
    )
    tasks = [Task(wait) for wait in waits]
    be_suspended()
    over.set()
    return [task.finished(wait=math.inf) and task.result() for task in tasks]


def test_no_kind_of_wait_counts_a_suspension(tmp_path):
    assert run_suspended(tmp_path, waits_in_every_way, ranks=1).values == [[True] * 4]


def test_one_long_wait_counts_in_full():
    over = threading.Event()
    task = Task(functools.partial(over.wait, 2.5))  # time enough for the wait below, but not for one that runs slow
    assert not task.finished(wait=1.6)
    over.set()


def starts_late(moment):
    def late(function):
        def call(*args, **kwargs):
            if not Path("resumed").exists():
                be_suspended()
            return function(*args, **kwargs)

        return call

    shorten(init_poll=0.1, startup_answer=0.3)  # or the watch would still be looking for the cause when the wait ends
    run, model = trainer(strategy=GuardedDDP(stage_timeouts={"startup": LIMIT})), Scripted()
    Path(f"ready{os.environ['RANK']}").touch()
    assert any(len(list(Path().glob("ready*"))) == 2 for _ in polling(60))
    if os.environ["RANK"] == "1":
        if moment == "roll call":
            be_suspended()
        elif moment == "init_process_group":
            dist.init_process_group = late(dist.init_process_group)
        else:
            os.mkfifo = late(os.mkfifo)
    run.fit(model, loader(), loader())
    return run.global_step


@pytest.mark.parametrize(
    "moment", ["roll call", *(pytest.param(each, marks=pytest.mark.slow) for each in ("init_process_group", "joining"))]
)
def test_a_start_up_survives_a_suspension(moment, tmp_path):
    assert run_suspended(tmp_path, starts_late, moment).values == [6, 6]


def fails(module, batch, index):
    if (module.global_rank, index) == (1, 3):
        raise ValueError("bad batch")


def rescues_slowly():
    shorten(frozen=LIMIT)
    model = Scripted(training_step=fails, on_save_checkpoint=lambda _: be_suspended())
    trainer(strategy=GuardedDDP(rescue=True, stage_timeouts={"checkpoint": LIMIT})).fit(model, loader(), loader())


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_a_rescue_survives_a_suspension(nodes, tmp_path):
    outcome = run_suspended(tmp_path, rescues_slowly, nodes=nodes)
    assert "GIL" not in outcome.output
    (path,) = tmp_path.glob("reports/*/rescue.ckpt")
    assert outcome.incident["rescue"].startswith("Training state saved")
    assert torch.load(path, weights_only=False)["global_step"] == 3


def is_timed():
    timer = ExitTimer(LIMIT, "it is late")
    timer.arm()
    be_suspended()
    timer.disarm()


@pytest.mark.parametrize("children", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_exit_timer_does_not_count_a_suspension(children, tmp_path):
    assert run_suspended(tmp_path, is_timed, children=children, ranks=1).values == [None]


def holds_the_gil(on_hangup):
    signal.signal(signal.SIGHUP, on_hangup)
    ExitTimer(0.5, "it has held the GIL for {}").arm()
    ctypes.PyDLL(None).sleep(60)


@pytest.mark.parametrize(("on_hangup", "status"), [(signal.SIG_DFL, 1), (signal.SIG_IGN, -signal.SIGKILL)])
def test_the_exit_timer_ends_a_process_whose_gil_is_held(on_hangup, status):
    outcome = run_ranks(holds_the_gil, on_hangup, ranks=1, timeout=30)
    assert outcome.codes == [status]
    assert "it has held the GIL for 0.5 s" in outcome.output


def backends_timeout():
    dist.init_process_group("gloo")
    with guard(timeout=10):
        return timeout_of(dist.group.WORLD).total_seconds()


def test_the_backend_which_counts_suspended_time_gets_no_shorter_timeout():
    assert run_ranks(backends_timeout).values == [1800, 1800]
