"""Other threads, forked children and debuggers, beside a rank's main thread."""

import ctypes
import io
import multiprocessing
import os
import pdb
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint

from lightning_ddp_guard import GuardedDDP, guard, stage
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader, marked_line
from tests.strategies.test_nccl_timing import shorten


def sends_while_reducing():
    dist.init_process_group("gloo")

    def courier():
        for _ in range(600):
            (dist.recv if dist.get_rank() else dist.send)(torch.zeros(1), 1 - dist.get_rank(), tag=7)

    with guard():
        thread = threading.Thread(target=courier)
        thread.start()
        for size in range(1, 400):
            dist.all_reduce(total := torch.ones(size))
        thread.join()
    return total[0].item()


def test_a_thread_may_send_while_the_main_thread_reduces():
    assert run_ranks(sends_while_reducing).values == [2, 2]


def saves_in_the_background():
    def step(module, batch, index):
        if index == 1:
            module.saving = checkpoint.async_save({"x": torch.ones(3)}, checkpoint_id="saved", process_group=group[0])
        time.sleep(0.02 * module.global_rank)

    group = []
    model = Scripted(on_train_start=lambda _: group.append(dist.new_group(backend="gloo")), training_step=step)
    trainer().fit(model, loader(24))
    model.saving.result()
    return os.path.exists("saved/.metadata")


@pytest.mark.slow
def test_async_save_runs_beside_training():
    assert run_ranks(saves_in_the_background).values == [True, True]


def terminates_a_helper_then_stalls(module, batch, index):
    if (module.global_rank, index) == (1, 1):
        with stage("helping", timeout=30):
            helper = multiprocessing.Process(target=time.sleep, args=(30,))
            helper.start()
            helper.terminate()
            helper.join(0.5)
            helper.kill()  # it has inherited Lightning's handler, which does not end it
            helper.join()
    if (module.global_rank, index) == (1, 3):
        time.sleep(600)  # here


def fit(script, **options):
    trainer(strategy=GuardedDDP(stage_timeouts={"train": 1.5}, **options)).fit(Scripted(**script), loader())


@pytest.mark.slow
def test_a_signal_to_a_forked_child_leaves_its_parent_guarded():
    incident = run_ranks(fit, {"training_step": terminates_a_helper_then_stalls}).incident
    assert (incident["kind"], incident["culprits"]) == ("stall", [1])
    assert incident["location"]["line"] == marked_line(terminates_a_helper_then_stalls)


def terminates_helpers():
    dist.init_process_group("gloo")
    with guard():
        helpers = [multiprocessing.Process(target=time.sleep, args=(30,)) for _ in range(5)]
        for helper in helpers:
            helper.start()
            helper.terminate()
            helper.join()
        time.sleep(0.5)
        dist.barrier()
    return {helper.exitcode for helper in helpers}


def test_a_forked_child_dies_of_sigterm_as_without_the_guard():
    assert run_ranks(terminates_helpers).values == [{-signal.SIGTERM}] * 2


def short_of_threads(allowed):
    start = threading.Thread.start

    def limited(thread):
        if not allowed(thread):
            raise RuntimeError("can't start new thread")
        start(thread)

    if os.environ["RANK"] == "1":
        threading.Thread.start = limited
    run = trainer(strategy=GuardedDDP(stage_timeouts={"train": 1}), max_epochs=2)
    run.fit(Scripted(on_train_epoch_end=lambda _: time.sleep(0.4)), loader(), loader())
    run.validate(Scripted(), loader(), verbose=False)
    return run.global_step


def none_at_all(thread):
    return False


def no_watchdog(thread):
    return thread.name != "ddp-guard-watchdog"


@pytest.mark.parametrize(("allowed", "nodes"), [(none_at_all, 1), (none_at_all, 2), (no_watchdog, 2)])
def test_a_rank_that_cannot_start_a_thread_lets_the_job_go_on_unguarded(allowed, nodes):
    outcome = run_ranks(short_of_threads, allowed, nodes=nodes)
    assert outcome.values == [12, 12]
    assert outcome.output.count("rank 1 cannot start a thread") == 1


class SlowUser(io.StringIO):
    def readline(self):
        time.sleep(3.5)
        return "continue\n"


def stops_in_pdb(module, batch, index):
    if (module.global_rank, index) == (1, 2):
        pdb.Pdb(stdin=SlowUser(), stdout=io.StringIO(), nosigint=True, readrc=False).set_trace()


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_rank_in_a_debugger_has_no_limit(nodes):
    assert run_ranks(fit, {"training_step": stops_in_pdb}, nodes=nodes).values == [None, None]


class Nested(torch.autograd.Function):
    """Beyond a depth of 60, autograd goes on in a thread of its own, as it does at once for a GPU."""

    @staticmethod
    def forward(context, value, depth):
        context.depth = depth
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        if context.depth == 0:
            time.sleep(600)  # here
        with torch.enable_grad():
            Nested.apply(torch.ones((), requires_grad=True), context.depth - 1).backward()
        return gradient, None


def stuck_in_backward():
    dist.init_process_group("gloo")
    with guard(stage_timeouts={"other": 1}):
        if dist.get_rank() == 1:
            Nested.apply(torch.ones((), requires_grad=True), 62).backward()
        dist.barrier()


@pytest.mark.slow
def test_a_rank_that_is_stuck_on_autograds_thread_is_shown_at_that_line():
    incident = run_ranks(stuck_in_backward).incident
    assert (incident["culprits"], incident["location"]["line"]) == ([1], marked_line(Nested.backward))


def with_a_thread_that_never_ends():
    shorten(threads_exit=1)
    threading.Thread(target=time.sleep, args=(600,), name="uploader").start()
    dist.init_process_group("gloo")
    with guard():
        dist.all_reduce(torch.zeros(1 + dist.get_rank()))


def test_a_thread_that_is_no_daemon_does_not_keep_a_stopped_job_alive():
    outcome = run_ranks(with_a_thread_that_never_ends)
    assert (outcome.incident["kind"], outcome.codes) == ("mismatch", [1, 1])
    assert all("its thread 'uploader' still runs after 1 s" in output for output in outcome.outputs)


def traced(module, batch, index):
    if (module.global_rank, index) == (1, 2):
        ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)  # PR_SET_PTRACER: any process may attach
        Path("ready").touch()
        while not Path("attached").exists():
            time.sleep(0.01)


@pytest.mark.slow
def test_a_rank_that_a_native_debugger_has_stopped_has_no_limit(tmp_path):
    def debug(pids):
        ptrace, attach, detach = ctypes.CDLL(None).ptrace, 16, 17
        while not (tmp_path / "ready").exists():
            time.sleep(0.01)
        threads = [thread.id for thread in psutil.Process(pids[1]).threads()]
        stopped = [thread for thread in threads if ptrace(attach, thread, None, None) == 0]
        (tmp_path / "attached").touch()
        if not stopped:
            pytest.skip("ptrace is not allowed here")
        time.sleep(4)
        for thread in stopped:
            ptrace(detach, thread, None, None)

    assert run_ranks(fit, {"training_step": traced}, folder=tmp_path, meanwhile=debug).values == [None, None]
