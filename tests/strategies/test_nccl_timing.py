"""Faults where a collective returns at enqueue, and a rank that waits has a blocked device."""

import dataclasses
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from lightning_ddp_guard import GuardedDDP, ValSyncCheck, gather_all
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


def hangs_the_device(module, batch, index):
    if (module.global_rank, index) == (1, 3):
        nccl_timing.device.hang()


def with_no_limit_on_checkpoints():
    options = {"timeout": timedelta(seconds=2), "stage_timeouts": {"checkpoint": None}}
    fit({"training_step": hangs_the_device}, {"exit": 1}, **options)


def test_a_hang_on_the_device_is_stopped_at_the_limit_and_named():
    outcome = run_ranks(with_no_limit_on_checkpoints)
    incident = outcome.incident
    assert (incident["kind"], incident["culprits"]) == ("stall", [0, 1])
    assert "a device or the network" in incident["advice"]
    assert all(rank["in_flight"] > 0 for rank in incident["ranks"])
    assert incident["rescue"].endswith("has a blocked device.")
    assert all("ddp-guard: ending rank" in output for output in outcome.outputs)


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
    nccl_timing.device.enqueued += 1
    torch.save({}, "never.pt")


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
