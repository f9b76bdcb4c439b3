"""A plain script for the tests of whole jobs. An epoch has four steps, and a fault strikes before the step `at`."""

import os
import signal

import torch
from lightning.pytorch import LightningModule, seed_everything
from torch.utils.data import DataLoader

from lightning_ddp_guard import GuardedDDP
from tests.harness import run_ranks, trainer

VAL_LOSSES = [0.9, 0.2, 0.5, 0.7]


class Model(LightningModule):
    at, kill, lr = None, False, 0.05

    def __init__(self):
        super().__init__()
        self.net, self.steps = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Linear(8, 1)), []

    def training_step(self, batch, index):
        if (self.global_rank, self.global_step) == (1, self.at):
            if self.kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("a passing fault")
        self.steps.append(self.global_step)
        return (self.net(batch) - batch.sin()).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", VAL_LOSSES[self.current_epoch % 4], sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.lr)

    def weights(self):
        return {name: value.tolist() for name, value in self.state_dict().items()}


def samples(fold=0):
    return torch.linspace(fold, fold + 1, 16)[:, None]


def fit(make_model=Model, at=None, *, data=None, path=None, attributes=(), **options):
    """Returns the model and the Trainer. `data` has the arguments of `fit` that give it."""
    seed_everything(0)
    model = make_model()
    vars(model).update(attributes, at=at)
    defaults = {"strategy": GuardedDDP(resume=True), "max_epochs": 3, "num_sanity_val_steps": 0}
    run = trainer(**defaults | options)
    loaders = {"train_dataloaders": DataLoader(samples(), 2, shuffle=True), "val_dataloaders": DataLoader(samples(), 8)}
    run.fit(model, ckpt_path=path, **loaders if data is None else data)
    return model, run


def broken_and_resumed(job, folder, at, *args, **options):
    """`job(at, *args)` is run with the fault, and then without. Returns the second outcome."""
    broken = run_ranks(job, at, *args, folder=folder, **options)
    assert set(broken.codes) != {0}, broken.output
    resumed = run_ranks(job, None, *args, folder=folder, **options)
    assert set(resumed.codes) == {0}, resumed.output
    return resumed
