"""Faults where a collective returns at enqueue, and a rank that waits has a blocked device."""

import contextlib
import dataclasses
import os
import sys
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from lightning_ddp_guard import GuardedDDP, ValSyncCheck, gather_all, guard
from lightning_ddp_guard._deadlines import TIMING
from tests import nccl_timing
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader, marked_line


def shorten(**deadlines):
    """In a rank's own process."""
    assert deadlines.keys() <= dataclasses.asdict(TIMING).keys()
    vars(TIMING).update(deadlines)


def fit(script, deadlines=None, **options):
    nccl_timing.install()
    shorten(**deadlines or {})
    run = trainer(strategy=GuardedDDP(rescue=True, **options), num_sanity_val_steps=0)
    run.fit(Scripted(**script), loader(18), loader(6))


def rescued_step(folder):
    (path,) = folder.glob("reports/*/rescue.ckpt")
    return torch.load(path, weights_only=False)["global_step"]


def out_of_memory(module, batch, index):
    if (module.global_rank, index) == (1, 3):
        raise torch.OutOfMemoryError("CUDA out of memory")  # here


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_rank_that_raised_rescues_since_only_its_device_is_free(nodes, tmp_path):
    outcome = run_ranks(fit, {"training_step": out_of_memory}, {"exit": 1, "device": 1}, nodes=nodes, folder=tmp_path)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("rank_failed", [1])
    assert outcome.incident["location"]["line"] == marked_line(out_of_memory)
    assert rescued_step(tmp_path) == 3
    assert outcome.codes == [1, 1]


def hangs_in_forward(module, batch, index):
    if (module.global_rank, index) == (1, 3):
        nccl_timing.device.hang()


def hangs_in_backward(module, batch, index):
    if (module.global_rank, index) == (1, 3):
        module.net[0].weight.register_hook(lambda _: nccl_timing.device.hang())


def loses_the_network(module, batch, index):
    if index == 3:
        nccl_timing.device.synchronize()
        nccl_timing.device.communicate = lambda *_: False
        dist.all_reduce(torch.zeros(1))


def with_no_limit_on_checkpoints(step):
    options = {"timeout": timedelta(seconds=2), "stage_timeouts": {"checkpoint": None}}
    fit({"training_step": step}, {"exit": 1}, **options)


@pytest.mark.parametrize("step", [hangs_in_forward, pytest.param(hangs_in_backward, marks=pytest.mark.slow)])
def test_a_kernel_that_hangs_is_blamed_on_the_device_that_never_came_to_the_collective(step):
    outcome = run_ranks(with_no_limit_on_checkpoints, step)
    incident = outcome.incident
    assert (incident["kind"], incident["culprits"], incident["location"]) == ("stall", [1], None)
    assert "the device of rank 1 has not come to the next collective" in incident["summary"]
    assert all(rank["in_flight"] > 0 for rank in incident["ranks"])
    assert incident["rescue"].endswith("has a blocked device.")
    assert all("ddp-guard: ending rank" in output for output in outcome.outputs)


@pytest.mark.slow
def test_a_collective_that_every_device_has_come_to_is_blamed_on_no_single_one():
    incident = run_ranks(with_no_limit_on_checkpoints, loses_the_network).incident
    assert (incident["kind"], incident["culprits"]) == ("stall", [0, 1])
    assert "a device or the network" in incident["advice"]


def raises_with_work_to_do(module, batch, index):
    if (module.global_rank, index) == (1, 3):
        nccl_timing.device.keep_busy(3)
        raise ValueError("corrupt sample")


def raises_while_a_peer_is_busy(module, batch, index):
    if index == 3:
        nccl_timing.device.keep_busy(4 * (module.global_rank == 0))
        dist.all_reduce(torch.zeros(1))
    if (module.global_rank, index) == (1, 3):
        raise ValueError("corrupt sample")


@pytest.mark.parametrize(
    "step", [raises_with_work_to_do, pytest.param(raises_while_a_peer_is_busy, marks=pytest.mark.slow)]
)
def test_a_device_that_is_merely_busy_is_waited_for_and_rescues(step, tmp_path):
    outcome = run_ranks(fit, {"training_step": step}, {"exit": 1, "device": 1.5}, folder=tmp_path)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("rank_failed", [1])
    assert outcome.incident["rescue"].startswith("Training state saved"), outcome.output
    assert rescued_step(tmp_path) == 3


def fails_on_the_device(module):
    """The error of a kernel surfaces at the host's next read, after it has enqueued what its peers have."""
    if module.global_rank == 1:
        nccl_timing.device.fail()
    dist.all_reduce(total := torch.zeros(1))
    total.item()  # here


def is_aborted_after_its_error(module):
    """As by NCCL's watchdog."""
    if module.global_rank == 1:
        threading.Timer(0.3, os.abort).start()
    fails_on_the_device(module)


@pytest.mark.parametrize(
    "hook", [pytest.param(fails_on_the_device, marks=pytest.mark.slow), is_aborted_after_its_error]
)
def test_a_rank_that_raises_is_named_although_it_is_not_behind(hook):
    deadlines = {"exit": 1, "device": 1, "linger_to_rescue": 600}
    incident = run_ranks(fit, {"on_train_epoch_end": hook}, deadlines, timeout=40).incident
    assert (incident["kind"], incident["culprits"]) == ("rank_failed", [1])
    assert incident["ranks"][0]["reached"] == incident["ranks"][1]["reached"]
    assert incident["ranks"][1]["failure"] == "device-assert"
    assert marked_line(fails_on_the_device) in [frame["line"] for frame in incident["ranks"][1]["stack"]]


def all_raise_and_one_is_slow_to():
    nccl_timing.install()
    dist.init_process_group("gloo")
    with contextlib.suppress(ValueError), guard():
        dist.all_reduce(total := torch.zeros(1))
        nccl_timing.device.keep_busy(3.5 * dist.get_rank())
        dist.all_reduce(total)
        if dist.get_rank() == 1:
            total.item()
        raise ValueError("try a smaller batch")
    return total.item()


@pytest.mark.slow
def test_ranks_that_all_raise_are_left_alone_while_one_waits_for_its_own_device():
    assert run_ranks(all_raise_and_one_is_slow_to).values == [0, 0]


def skips_in_a_subgroup(calls_before):
    nccl_timing.install()
    shorten(exit=1, cycle=1.5, gate_deadlock=1)
    dist.init_process_group("gloo")
    with guard():
        experts = dist.new_group([0, 1, 2])
        for _ in range(calls_before):
            dist.all_reduce(torch.zeros(1), group=experts)
        if dist.get_rank() != 1:
            dist.all_reduce(torch.zeros(1), group=experts)  # here
        dist.barrier()


@pytest.mark.parametrize("calls_before", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_member_that_skips_a_subgroups_collective_is_named_whether_the_others_block_or_run_ahead(calls_before):
    incident = run_ranks(skips_in_a_subgroup, calls_before, ranks=3, timeout=40).incident
    assert (incident["kind"], incident["culprits"]) == ("mismatch", [1])
    assert incident["location"]["line"] == marked_line(skips_in_a_subgroup)


def raises_behind_a_doomed_call(module, batch, index):
    if index == 3 and module.global_rank == 1:
        dist.all_reduce(torch.zeros(1))
        raise ValueError("corrupt sample")
    if index == 3:
        time.sleep(600)


def fit_uncaught(*args):
    try:
        fit(*args)
    except ValueError as error:
        sys.last_value = error  # as the interpreter does, where the harness catches it
        raise


@pytest.mark.slow
def test_a_rank_that_raised_with_a_collective_in_flight_does_not_hang_in_teardown():
    deadlines = {"exit": 1, "device": 1, "linger_to_rescue": 1}
    outcome = run_ranks(fit_uncaught, {"training_step": raises_behind_a_doomed_call}, deadlines)
    assert outcome.errors[1] == "ValueError"
    assert "skips Lightning's teardown" in outcome.outputs[1]
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("rank_failed", [1])


def freezes_the_rescue(module):
    nccl_timing.device.hang()
    torch.save(torch.ones(1), "never.pt")


@pytest.mark.slow
def test_a_rescue_that_freezes_with_the_gil_held_costs_neither_the_report_nor_the_exit():
    script = {"training_step": out_of_memory, "on_save_checkpoint": freezes_the_rescue}
    outcome = run_ranks(fit, script, {"exit": 1, "frozen": 3, "device": 1})
    assert outcome.codes == [1, 1]
    assert outcome.incident["rescue"] == "No rescue checkpoint: rank 1 did not answer."
    assert "a call on rank 1 has held the GIL for 3 s" in outcome.outputs[1]


def healthy():
    nccl_timing.install()
    model = Scripted(on_validation_epoch_end=lambda module: seen.extend(gather_all([module.global_rank])))
    seen, run = [], trainer(callbacks=[ValSyncCheck()], enable_checkpointing=True, num_sanity_val_steps=0)
    run.fit(model, loader(12), loader(5))
    return run.global_step, seen, nccl_timing.device.completed > 6


def test_a_healthy_job_finishes():
    assert run_ranks(healthy).values == [(6, [0, 1], True)] * 2
