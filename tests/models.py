"""A small module whose behaviour a test scripts, hook by hook."""

import inspect

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, IterableDataset


class Scripted(LightningModule):
    """`Scripted(validation_step=f)` calls `f(module, batch, index)` in that step, and any other hook as `f(module)`."""

    def __init__(self, optimizer=torch.optim.Adam, **script):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))
        self.script, self.optimizer = script, optimizer
        for hook, action in script.items():
            if not hook.endswith("_step") or hook.startswith("on_"):
                setattr(self, hook, _Hook(self, action))

    def _play(self, step, batch, index):
        if step in self.script:
            self.script[step](self, batch, index)

    def training_step(self, batch, batch_idx):
        self._play("training_step", batch, batch_idx)
        return (self.net(batch[:, None]) - batch[:, None].sin()).pow(2).mean()

    def validation_step(self, batch, batch_idx):
        self._play("validation_step", batch, batch_idx)
        self.log("val_loss", self.net(batch[:, None]).mean(), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self._play("test_step", batch, batch_idx)
        self.log("test_loss", self.net(batch[:, None]).mean(), sync_dist=True)

    def predict_step(self, batch, batch_idx):
        self._play("predict_step", batch, batch_idx)
        return batch

    def configure_optimizers(self):
        optimizer = self.optimizer(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def weights(self):
        return [parameter.tolist() for parameter in self.parameters()]


class _Hook:
    def __init__(self, module, action):
        self.module, self.action = module, action

    def __call__(self, *args, **kwargs):
        self.action(self.module)


class Shards(IterableDataset):
    """A stream that gives rank r `lengths[r]` samples."""

    def __init__(self, *lengths):
        self.lengths = lengths

    def __iter__(self):
        yield from torch.arange(float(self.lengths[torch.distributed.get_rank()]))


def loader(samples=12, **options):
    return DataLoader(torch.arange(float(samples)), **options)


def marked_line(function):
    """The number of the line of `function` that ends in `# here`."""
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if line.rstrip().endswith("# here"))
