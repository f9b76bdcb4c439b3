"""Faults of plain DDP, under `guard()` and under `ddp-guard run`."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_ddp_guard import guard, idle, stage
from lightning_ddp_guard._deadlines import TIMING
from tests import nccl_timing
from tests.harness import run_ranks
from tests.models import marked_line
from tests.plain.jobs import batches, init_under_run, process_group, step, wrapped


def barrier_alone(model, steps=3):
    for _ in range(2):
        for batch in batches(steps):
            step(model, batch)
        if dist.get_rank() == 0:
            dist.barrier()  # here


def barrier_before_the_buckets_are_ordered(model):
    barrier_alone(model, steps=1)


def barrier_before_buffers(_):
    barrier_alone(wrapped(torch.nn.BatchNorm1d(4)))


def barrier_before_wrapping(_):
    if dist.get_rank() == 0:
        dist.barrier()  # here
    wrapped()


def barrier_before_another(model):
    if dist.get_rank() == 0:
        dist.barrier()  # here
    dist.barrier()
    step(model, batches(1)[0])


def all_reduce_alone(model):
    for number, batch in enumerate(batches(6)):
        with model.no_sync():
            step(model, batch)
        step(model, batch)
        if (dist.get_rank(), number) == (0, 3):
            dist.all_reduce(loss := torch.ones(2))  # here
            loss.tolist()


def all_but_one_run_out(model):
    for batch in DataLoader(batches(5 if dist.get_rank() == 2 else 4), None):
        step(model, batch)
    dist.barrier()  # here


def finishes_early(model):
    for batch in batches(4 if dist.get_rank() == 0 else 5):
        step(model, batch)


def outruns_the_journals_window(model):
    for number, batch in enumerate(batches(80)):
        if (dist.get_rank(), number) == (0, 3):
            dist.barrier()  # here
        (loss := model(batch).sum()).backward()
    loss.item()


def job(fault, how, has_nccls_timing):
    if has_nccls_timing:
        nccl_timing.install()
        vars(TIMING).update(exit=1)
    with process_group(how) as model:
        fault(model)


def case(fault, how, has_nccls_timing, ranks=2, nodes=1, culprits=(0,), at=None, is_slow=True):
    name = f"{fault.__name__}-{how}-{'nccl' if has_nccls_timing else 'gloo'}"
    values = (fault, how, has_nccls_timing), {"ranks": ranks, "nodes": nodes}, list(culprits), at or fault
    return pytest.param(*values, id=name, marks=[pytest.mark.slow] * is_slow)


CASES = [
    case(barrier_alone, "guard", False, is_slow=False),
    case(barrier_alone, "run", True, nodes=2),
    case(barrier_before_the_buckets_are_ordered, "run", False, at=barrier_alone),
    case(barrier_before_buffers, "run", False, at=barrier_alone),
    case(barrier_before_wrapping, "run", False, ranks=3),
    case(barrier_before_another, "guard", False, ranks=3),
    case(all_reduce_alone, "run", False),
    case(all_reduce_alone, "guard", True),
    case(all_but_one_run_out, "run", False, ranks=3, culprits=(0, 1), is_slow=False),
    case(finishes_early, "guard", False, at=step),
    case(finishes_early, "run", True, at=step),
    case(outruns_the_journals_window, "guard", True),
]


@pytest.mark.parametrize(("arguments", "layout", "culprits", "at"), CASES)
def test_a_rank_that_is_out_of_step_with_ddp_is_named_with_its_line(arguments, layout, culprits, at):
    outcome = run_ranks(job, *arguments, **layout)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("mismatch", culprits), outcome.output
    assert outcome.incident["location"]["line"] == marked_line(at), outcome.output


def catches_an_error_and_idles():
    dist.init_process_group("gloo")
    vars(TIMING).update(idle_look=0.5)
    with guard():
        if dist.get_rank() == 1:
            with stage("inference", timeout=1):
                dist.all_reduce(torch.ones(1))  # here
        with idle():
            time.sleep(600)


@pytest.mark.slow
def test_a_rank_that_waits_for_an_idle_one_is_held_to_its_own_limit():
    incident = run_ranks(catches_an_error_and_idles).incident
    assert (incident["kind"], incident["culprits"], incident["stage"]) == ("stall", [0], "inference")
    assert incident["location"]["line"] == marked_line(catches_an_error_and_idles)


def is_killed():
    with process_group("run"):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()


@pytest.mark.slow
def test_a_death_is_a_fault_once_another_rank_needs_the_dead_one():
    incident = run_ranks(is_killed).incident
    assert (incident["kind"], incident["culprits"]) == ("rank_lost", [1])


def disagrees_on_the_world():
    init_under_run(world_size=2 + int(os.environ["RANK"]))


def test_the_group_is_made_under_the_start_up_checks():
    outcome = run_ranks(disagrees_on_the_world)
    assert outcome.incident["kind"] == "startup", outcome.output
    assert set(outcome.errors.values()) == {"GuardError"}
