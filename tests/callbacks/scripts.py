"""The pieces from which the tests build users' scripts, and a way to run many of them in one job."""

import functools
import re
import warnings
from dataclasses import dataclass

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_ddp_guard import GuardWarning, ValSyncCheck
from tests.harness import run_ranks, trainer


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


class Shards(IterableDataset):
    """Rank n reads shard n; the ranks beyond the last shard get nothing."""

    def __init__(self, *shards):
        self.shards = shards

    def __iter__(self):
        for shard in self.shards[rank() : rank() + 1]:
            yield from (torch.tensor(float(value)) for value in shard)


class Base(LightningModule):
    """Trains one weight, and logs each validation batch's mean and size by the book."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(1.0))

    def training_step(self, batch):
        return self.weight**2

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean", batch.mean(), sync_dist=True)
        self.log("seen", float(len(batch)), reduce_fx="sum", sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def numbers(size, batch_size=2, **options):
    return DataLoader(torch.arange(float(size)), batch_size=batch_size, **options)


@dataclass
class Run:
    metrics: dict
    warnings: list
    report: dict
    returned: object = None
    kept: object = None  # the model's attribute of that name

    @property
    def codes(self):
        return [code for text in self.warnings for code in re.findall(r"^\[ddp-guard:([a-z-]+)\]", text)]


def validate(model, loaders, **options):
    return _run(lambda run: run.validate(model, loaders, verbose=False), model, **options)


def fit(model, loaders=None, training=None, **options):
    training = numbers(12) if training is None else training
    return _run(lambda run: run.fit(model, training, loaders), model, **options)


def alone():
    """The options of a Trainer on this process only."""
    return {"strategy": "auto", "devices": 1, "num_nodes": 1}


def _run(call, model, check=None, callbacks=(), **options):
    check = check or ValSyncCheck()
    run = trainer(callbacks=[*callbacks, check], **{"num_nodes": 1} | options)  # Lightning unsets WORLD_SIZE
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", GuardWarning)
        returned = call(run)
    metrics = {name: value.item() for name, value in run.callback_metrics.items()}
    return Run(metrics, [str(each.message) for each in caught], check.report, returned, getattr(model, "kept", None))


class Job:
    """Collects scripts, runs them all on one set of ranks when the first is asked for, and gives each rank's result.

    @job
    def padded():
        return validate(Base(), numbers(10))

    def test_padding():
        first, second, third = job["padded"]
    """

    def __init__(self, ranks):
        self._ranks, self._scripts = ranks, {}

    def __call__(self, script):
        self._scripts[script.__name__] = script
        return script

    def __getitem__(self, name):
        return [results[name] for results in self._values()]

    def _values(self):
        if isinstance(self._outcome, AssertionError):
            raise self._outcome
        return self._outcome.values

    @functools.cached_property
    def _outcome(self):
        try:
            return run_ranks(_run_all, self._scripts, ranks=self._ranks, timeout=120)
        except AssertionError as error:  # a hang: the other tests need not wait for it again
            return error


def _run_all(scripts):
    dist.init_process_group("gloo")  # so that a script knows its rank before it has a Trainer
    results = {}
    for name, script in scripts.items():
        print(f"--- {name}", flush=True)
        results[name] = script()
    return results
