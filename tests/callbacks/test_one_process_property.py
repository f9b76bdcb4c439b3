"""Seeded scripts on 1 to 5 ranks give what stock Lightning gives on one process."""

import random
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanMetric

from lightning_ddp_guard import ValSyncCheck
from tests.callbacks.scripts import Base, alone, rank, validate
from tests.harness import run_ranks, trainer


@dataclass(frozen=True)
class Script:
    values: tuple
    batch_size: int
    cuts: tuple | None  # where the shards end; None: the sampler deals
    keys: tuple  # name, reduction, the residue that a sample must have to count, on_step, sync_dist
    loaders: int


def draw(seed, ranks):
    choose = random.Random(f"{seed} on {ranks}")
    size = choose.randint(1, 40)
    cuts = (0, *sorted(choose.randint(0, size) for _ in range(ranks - 1)), size) if choose.random() < 0.5 else None
    keys = []
    for n in range(choose.randint(1, 6)):
        reduction = choose.choice(["mean", "sum", "min", "max"])
        synced = reduction == "sum" or choose.random() < 0.8
        keys.append((f"key{n}", reduction, choose.choice([1, 1, 3, 11]), choose.random() < 0.3, synced))
    values = tuple(choose.sample(range(-500, 500), size))
    return Script(values, choose.randint(1, 7), cuts, tuple(keys), choose.choice([1, 1, 2]))


class Shard(IterableDataset):
    def __init__(self, values):
        self.values = values

    def __iter__(self):
        return iter(self.values)


class Model(Base):
    def __init__(self, script):
        super().__init__()
        self.script, self.mean = script, MeanMetric()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.mean.update(batch)
        self.log("metric", self.mean)
        keys = random.Random(batch[0].item()).sample(self.script.keys, len(self.script.keys))
        for name, reduction, divisor, on_step, synced in keys:
            if len(chosen := batch[batch % divisor == 0]):
                value = getattr(chosen, reduction)()
                sync = {"sync_dist": True} if synced else {}  # an explicit False would keep the value on its rank
                self.log(name, value, on_step=on_step, reduce_fx=reduction, batch_size=len(chosen), **sync)


def loaders(script, sharded):
    values = torch.tensor(script.values, dtype=torch.float)
    parts = [values * (n + 1) for n in range(script.loaders)]
    if script.cuts and sharded:
        parts = [Shard(part[script.cuts[rank()] : script.cuts[rank() + 1]]) for part in parts]
    return [DataLoader(part, script.batch_size) for part in parts]


def on_ranks(scripts, ranks):
    dist.init_process_group("gloo")
    checks = [ValSyncCheck(padding="drop" if len(script.values) < ranks else "auto") for script in scripts]
    return [validate(Model(script), loaders(script, True), check=checks[n]) for n, script in enumerate(scripts)]


def compare(ranks, seeds):
    scripts = [draw(seed, ranks) for seed in seeds]
    results = run_ranks(on_ranks, scripts, ranks, ranks=ranks, timeout=200).values
    for script, *runs in zip(scripts, *results, strict=True):
        expected = trainer(**alone()).validate(Model(script), loaders(script, False), verbose=False)
        for run in runs:
            assert run.returned == [pytest.approx(each, rel=1e-5, abs=1e-3) for each in expected], script
            doubts = [(each["code"], each["ranks"]) for each in run.report["findings"] if not each["repaired"]]
            assert all(code == "keys-differ" and 0 not in absent for code, absent in doubts), script  # a rare key
            assert not any("Not repaired" in warning for warning in run.warnings), script
            assert sum(run.report["loaders"][0]["samples"]) == len(script.values), script


@pytest.mark.parametrize("ranks", [1, 2, 3, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 5))])
def test_any_split_gives_the_one_process_values(ranks):
    compare(ranks, range(10))


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("ranks", [2, 3, 4, 5])
def test_many_more_splits(ranks):
    compare(ranks, range(10, 70))
