"""Batch norm's statistics after a rescue. DDP trains on those of rank 0, whichever rank writes the checkpoint."""

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_ddp_guard import GuardedDDP
from tests import nccl_timing
from tests.harness import run_ranks, trainer
from tests.resuming.jobs import Fault, Net, Samples, Strikes
from tests.strategies.test_nccl_timing import shorten


class RunsAheadInTheFaultsStep(Strikes):
    def on_train_batch_start(self, run, module, batch, index):
        nccl_timing.device.host_runs_ahead = self.fault is not None and (run.current_epoch, index) == self.fault[2:4]


class WithoutValidation(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def fit(strikes):
    if isinstance(strikes, RunsAheadInTheFaultsStep):
        nccl_timing.install()
        nccl_timing.device.host_runs_ahead = False
        shorten(exit=1)
    model = WithoutValidation(noisy=False)
    run = trainer(strategy=GuardedDDP(resume=True), callbacks=[strikes], max_epochs=2, limit_val_batches=0)
    run.fit(model, DataLoader(Samples(16, noisy=False), 2))
    return {name: value.tolist() for name, value in model.state_dict().items()}


@pytest.fixture(scope="module")
def unbroken():
    return run_ranks(fit, Strikes(None)).values


def test_rank_zero_leaves_its_buffers_from_behind_a_blocked_device(unbroken, tmp_path):
    broken = run_ranks(fit, RunsAheadInTheFaultsStep(Fault("raise", "backward", batch=2)), folder=tmp_path)
    assert broken.incident["rescue"].startswith("Training state saved"), broken.output
    (left,) = tmp_path.glob("reports/resume/*/*-0.pt")
    *_, (moment, latest) = torch.load(left).items()
    assert moment == "1 2 0" and latest["buffers"]  # the host has waited before the next step

    resumed = run_ranks(fit, Strikes(None), folder=tmp_path)
    assert [resumed.returned[rank] for rank in (0, 1)] == unbroken
    assert "may differ" not in resumed.output


@pytest.mark.slow
def test_so_do_they_when_the_fault_lies_between_two_epochs(unbroken, tmp_path):
    run_ranks(fit, Strikes(Fault("raise", "epoch end", epoch=0, rank=0)), folder=tmp_path)
    assert run_ranks(fit, Strikes(None), folder=tmp_path).returned[0] == unbroken[0]


@pytest.mark.slow
def test_the_job_says_so_if_they_are_lost(tmp_path):
    run_ranks(fit, Strikes(Fault("kill", "backward", batch=2, rank=0)), folder=tmp_path)
    resumed = run_ranks(fit, Strikes(None), folder=tmp_path)
    assert "the buffers of rank 0, which were lost, and are taken from rank 1" in resumed.output
