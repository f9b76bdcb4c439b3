"""A rescue from behind a collective that never ends, on the stand-in for NCCL's timing."""

import os
import signal

import pytest
import torch
import torch.distributed as dist

from lightning_ddp_guard import GuardedDDP
from lightning_ddp_guard.resuming import rescue
from tests import nccl_timing
from tests.harness import run_ranks
from tests.resuming import scripts
from tests.strategies.test_nccl_timing import shorten

slow = pytest.mark.slow
FAULTS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "kernel hangs": nccl_timing.device.hang,
    "kernel asserts": lambda: (nccl_timing.device.fail(), torch.ones(1).item()),
}


class Model(scripts.Model):
    fault = None

    def __init__(self):
        super().__init__()
        self.net.insert(1, torch.nn.BatchNorm1d(8))

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        if self.fault and self.global_step == 6:
            nccl_timing.device.host_runs_ahead = True
            if self.global_rank == 1:
                FAULTS[self.fault]()
        return loss


def fit(fault, waits=True):
    if fault:
        nccl_timing.install()
        nccl_timing.device.host_runs_ahead = False
        shorten(exit=1, device=1)
    if not waits:
        rescue._WaitForGradients.backward_ends = lambda self: None
    limits = {"train": 4} if fault in ("freeze", "kernel hangs") else None
    model, _ = scripts.fit(Model, attributes={"fault": fault}, strategy=GuardedDDP(resume=True, stage_timeouts=limits))
    return model.weights(), model.steps[0]


@pytest.mark.parametrize("fault", ["kill", *(pytest.param(fault, marks=slow) for fault in list(FAULTS)[1:])])
def test_a_survivor_saves_the_last_sound_step(fault, tmp_path):
    broken = run_ranks(fit, fault, folder=tmp_path)
    assert broken.incident["ranks"][0]["in_flight"] > 0
    assert broken.incident["rescue"].startswith("Training state saved"), broken.output
    assert run_ranks(fit, None, folder=tmp_path).returned[0] == (run_ranks(fit, None).values[0][0], 6)


@slow
def test_a_host_that_is_a_step_ahead_of_its_device_saves_nothing():
    """This is what the wait before the optimizer's step is for."""
    assert (
        run_ranks(fit, "kill", False).incident["rescue"].endswith("blocked behind a collective that cannot complete.")
    )


def steps_behind_a_collective():
    nccl_timing.install()
    dist.init_process_group("gloo")
    weight = torch.nn.Parameter(torch.zeros(()))
    optimizer, weight.grad = torch.optim.Adam([weight], lr=1), torch.ones(())
    if dist.get_rank() == 0:
        dist.all_reduce(torch.zeros(1))
        optimizer.step()
        with rescue.streams.side_stream(None):
            held = weight.item(), optimizer.state[weight]["step"].item()
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() == 1:
        store.get("read")
        dist.all_reduce(total := torch.zeros(1))
        return total.item()
    store.set("read", "")
    return held, round(weight.item())


def test_the_stand_in_holds_the_update_and_not_the_count():
    assert run_ranks(steps_behind_a_collective).values[0] == ((0, 1), -1)
