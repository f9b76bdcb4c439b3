"""A job that release 229af53 left unfinished finds its checkpoint, and goes on exactly."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule, seed_everything
from torch.utils.data import DataLoader

from lightning_ddp_guard import GuardedDDP
from tests.harness import run_ranks, trainer

STORED = Path(__file__).with_name("written_by_229af53")


class Model(LightningModule):
    """Its name, its parameters and the Trainer's arguments are traits of the stored job. Leave them as they are."""

    fails = False

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))

    def on_fit_start(self):
        torch.manual_seed(self.global_rank)

    def training_step(self, batch, index):
        if self.fails and (self.global_rank, self.current_epoch, index) == (1, 1, 3):
            raise ValueError("corrupt sample")
        return (self.net(batch) - torch.rand(len(batch), 1)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def fit(fails=False):
    sys.argv = ["train.py"]
    seed_everything(0)
    model = Model()
    model.fails = fails
    run = trainer(strategy=GuardedDDP(resume=True), max_epochs=3, accumulate_grad_batches=2)
    run.fit(model, DataLoader(torch.randn(48, 2), batch_size=4, shuffle=True))
    return [value for tensor in model.state_dict().values() for value in tensor.flatten().tolist()]


def resumed_and_unbroken():
    return fit(), fit()  # the first finishes the stored job, so the second starts afresh


def test_the_index_the_states_and_the_checkpoint_give_the_unbroken_runs_weights(tmp_path):
    shutil.copytree(STORED / "reports", tmp_path / "reports")
    (entry,) = tmp_path.glob("reports/resume/*/*.json")
    entry.write_text(entry.read_text().replace("/home/ada", json.dumps(str(tmp_path))[1:-1]))

    outcome = run_ranks(resumed_and_unbroken, folder=tmp_path)

    resumed, unbroken = outcome.values[0]
    assert outcome.output.count("rescue.ckpt (epoch 1, step 4)") == outcome.output.count("starting afresh") == 1
    assert "lost" not in outcome.output
    assert resumed == pytest.approx(unbroken, abs=1e-5)  # its first steps were taken on another processor
