"""A small job with all that makes an exact resume hard, and a fault that strikes once."""

import os
import random
import signal
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_ddp_guard import GuardedDDP, ValSyncCheck
from tests.harness import trainer

BATCHES, EPOCHS = 7, 3


class Fault(NamedTuple):
    kind: str  # "raise", "kill", "sleep" or "extra"
    hook: str
    epoch: int = 1
    batch: int | None = None
    rank: int = 1


class Strikes(Callback):
    def __init__(self, fault):
        self.fault, self.batches = fault, 0

    def strike(self, run, hook, batch=None):
        fault = self.fault
        if fault is None or run.sanity_checking or fault[1:] != (hook, run.current_epoch, batch, run.global_rank):
            return
        if fault.kind == "raise":
            raise ValueError("corrupt sample")
        if fault.kind == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault.kind == "sleep":
            time.sleep(600)
        torch.distributed.all_gather([torch.zeros(3)] * run.world_size, torch.zeros(3))

    def on_train_batch_start(self, run, module, batch, index):
        self.strike(run, "batch start", index)

    def on_before_backward(self, run, module, loss):
        self.strike(run, "backward", run.fit_loop.batch_idx)

    def on_train_batch_end(self, run, module, outputs, batch, index):
        self.batches += 1
        self.strike(run, "batch end", index)

    def on_validation_batch_start(self, run, module, batch, index):
        self.strike(run, "validation", index)

    def on_train_epoch_start(self, run, module):
        self.strike(run, "epoch start")

    def on_train_epoch_end(self, run, module):
        self.strike(run, "epoch end")

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class Samples(Dataset):
    def __init__(self, count, noisy):
        self.count, self.noisy, self.loaded = count, noisy, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded += 1
        noise = random.random() + np.random.rand() if self.noisy else 0.0
        return torch.tensor([index / self.count + noise / 10], dtype=torch.float32)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(2.0 * BATCHES)[:, None] / 9 + torch.distributed.get_rank())


class Counting:
    """A loader with a state, which counts its own epochs and has no length."""

    def __init__(self):
        self.epoch, self.next, self.loaded = -1, 0, None

    def __iter__(self):
        self.epoch, self.next = self.loaded or (self.epoch + 1, 0)
        self.loaded = None
        return self

    def __next__(self):
        if self.next == BATCHES:
            raise StopIteration
        self.next += 1
        return torch.tensor([[self.epoch + self.next / 9], [torch.distributed.get_rank()]])

    def state_dict(self):
        return {"at": (self.epoch, self.next)}

    def load_state_dict(self, state):
        self.loaded = state["at"]


class Net(LightningModule):
    def __init__(self, noisy=True, lr=0.05):
        super().__init__()
        layers = nn.Linear(1, 40), nn.BatchNorm1d(40), nn.Dropout(0.3 * noisy), nn.Linear(40, 40), nn.Linear(40, 1)
        self.noisy = noisy
        self.net, self.lr, self.scale, self.losses = nn.Sequential(*layers), lr, None, []

    def on_fit_start(self):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(self.global_rank * self.noisy)

    def on_train_epoch_start(self):
        self.scale = 1 + self.current_epoch

    def training_step(self, batch):
        self.losses.append((self.net(batch) - batch.sin()).square().mean())
        return self.losses[-1] * self.scale

    def on_train_epoch_end(self):
        torch.stack(self.losses)
        self.losses.clear()

    def validation_step(self, batch):
        self.log("val_loss", self.net(batch).abs().mean() + 100 * self.current_epoch, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}, {"scheduler": decay, "interval": "step"}]


def fit(fault=None, path=None, *, data="shuffled", noisy=True, strategy=None, every=None, lr=0.05, **options):
    """What an unbroken run and a resumed one must agree on, and how many training samples this process loaded."""
    rank = int(os.environ["RANK"])
    world = int(os.environ["LOCAL_WORLD_SIZE"]) * int(os.environ["GROUP_WORLD_SIZE"])
    seed_everything(0)
    model, samples = Net(noisy, lr), Samples(2 * BATCHES * world, noisy and data != "workers")
    loader = {
        "shuffled": lambda: DataLoader(samples, 2, shuffle=True),
        "own order": lambda: DataLoader(Samples(2 * BATCHES, noisy), 2, shuffle=True),
        "workers": lambda: DataLoader(samples, 2, shuffle=True, num_workers=2, persistent_workers=True),
        "stream": lambda: DataLoader(Stream(), 2),
        "stateful": Counting,
    }[data]()
    strikes, stopping = Strikes(fault), EarlyStopping("val_loss", patience=99)
    saving = ModelCheckpoint("checkpoints", every_n_train_steps=every, save_top_k=-1)
    run = trainer(
        strategy=strategy or GuardedDDP(resume=True, stage_timeouts={"train": 3} if fault else None),
        callbacks=[strikes, stopping, saving, ValSyncCheck()],
        use_distributed_sampler=data != "own order",
        **{"max_epochs": EPOCHS, "enable_checkpointing": True, "accumulate_grad_batches": 3} | options,
    )
    run.fit(model, loader, DataLoader(Samples(4 * world, False), 2), ckpt_path=path)
    weights = {name: value.tolist() for name, value in model.state_dict().items() if rank == 0 or "running" not in name}
    state = weights, run.global_step, run.optimizers[0].param_groups[0]["lr"], strikes.batches, stopping.wait_count
    return state, samples.loaded


def call(options, *args):
    return fit(*args, **options)


def from_every_checkpoint(options):
    """An unbroken run, and then one from each checkpoint that it saved."""
    unbroken, _ = fit(**options)
    paths = sorted(Path("checkpoints").iterdir())
    torch.distributed.barrier()
    return {path.name: fit(None, path, **options)[0] == unbroken for path in paths}
