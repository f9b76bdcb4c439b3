"""The sampler's padding is withheld unless the script needs it."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler
from torchmetrics import SumMetric

from lightning_ddp_guard import ValSyncCheck, gather_all
from tests.callbacks.scripts import Base, Job, fit, numbers, validate
from tests.harness import run_ranks, trainer

job = Job(ranks=3)


class Sizes(Base):
    def on_validation_epoch_start(self):
        self.kept = []

    def on_validation_batch_start(self, batch, *_):
        self.kept.append(len(batch))


class Backwards(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@job
def loaders():
    data = torch.arange(10.0)
    return {
        "plain": validate(Base(), numbers(10)),
        "persistent workers": fit(Base(), numbers(10, num_workers=1, persistent_workers=True), max_epochs=2),
        "shuffled": validate(Base(), DataLoader(data, 3, sampler=DistributedSampler(data, seed=3))),
        "wrapped sampler": validate(Base(), DataLoader(data, 3, sampler=list(range(9, -1, -1)))),
        "batch sampler": validate(Base(), DataLoader(data, batch_sampler=Backwards(SequentialSampler(data), 3, False))),
        "no batching": validate(Base(), DataLoader(data[:, None], batch_size=None)),
    }


@pytest.mark.parametrize(
    "kind", ["plain", "persistent workers", "shuffled", "wrapped sampler", "batch sampler", "no batching"]
)
def test_every_sample_counts_once(kind):
    for runs in job["loaders"]:
        assert (runs[kind].metrics, runs[kind].warnings) == ({"mean": 4.5, "seen": 10}, [])
        assert runs[kind].report["loaders"][0]["samples"] == [4, 3, 3]
        assert runs[kind].report["loaders"][0]["padding_withheld"] == 2


@job
def untouched_afterwards():
    data = torch.arange(10.0)
    loader = DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=False))
    validate(Base(), loader)
    return sum(map(len, loader))


def test_the_users_loader_is_as_it_was_afterwards():
    assert job["untouched_afterwards"] == [4, 4, 4]


@job
def single_samples():
    class Squeezes(Sizes):
        def validation_step(self, batch):
            self.log("seen", float(len(batch[:, None].squeeze())), reduce_fx="sum", sync_dist=True)

    return [validate(Squeezes(), numbers(*shape)) for shape in ((16, 4), (10, 2), (4, 2))]


def test_no_batch_of_one_is_made_for_a_step_that_squeezes():
    borrowed, merged, kept = job["single_samples"][2]
    assert (borrowed.kept, borrowed.metrics) == ([3, 2], {"seen": 16})
    assert (merged.kept, merged.metrics) == ([3], {"seen": 10})
    assert (kept.kept, kept.metrics) == ([2], {"seen": 6})
    assert "because the script uses squeeze" in job["single_samples"][0][2].warnings[0]


@job
def options():
    class Gathers(Base):
        def on_validation_epoch_end(self):
            self.all_gather(self.weight)

    class Counted(DataLoader):
        def __iter__(self):
            batches = super().__iter__()
            return (next(batches) for _ in range(len(self)))

    class Wrapper:
        def __init__(self, data):
            self.sampler, self.batch_sampler = DistributedSampler(data), None
            self.inner = DataLoader(data, 2, sampler=self.sampler)

        def __iter__(self):
            return iter(self.inner)

    return {
        "own loop": validate(Base(), Counted(torch.arange(7.0), 2)),
        "wrapper": validate(Base(), Wrapper(torch.arange(7.0))),
        "keep": validate(Base(), numbers(10), check=ValSyncCheck(padding="keep")),
        "gathers": validate(Gathers(), numbers(10)),
        "drop": validate(Gathers(), numbers(10), check=ValSyncCheck(padding="drop")),
        "tiny": validate(Base(), numbers(2)),
        "tiny, drop": validate(Base(), numbers(2), check=ValSyncCheck(padding="drop")),
        "full batches": validate(Base(), numbers(10, drop_last=True)),
        "limited": validate(Base(), numbers(16, 4), limit_val_batches=1),
    }


@pytest.mark.parametrize(
    ("kind", "seen", "reason"),
    [
        ("keep", 12, 'you passed padding="keep"'),
        ("gathers", 12, "the script uses all_gather. (test_padding.py:"),
        ("drop", 10, None),
        ("tiny", 3, "a rank would get no batch"),
        ("tiny, drop", 2, None),
        ("full batches", 12, "drop_last"),
        ("own loop", 9, "the loader has an __iter__ of its own"),
        ("wrapper", 9, "the loader or its sampler"),
        ("limited", 12, None),
    ],
)
def test_padding_that_stays_is_reported_with_its_reason(kind, seen, reason):
    run = job["options"][0][kind]
    assert run.metrics["seen"] == seen
    assert run.codes == (["duplicate-samples"] if reason else [])
    assert not reason or f"stayed because {reason}" in run.warnings[0]


@job
def in_lock_step():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.total = SumMetric()

        def validation_step(self, batch):
            self.total.update(batch)
            self.kept = self.total.compute().item(), len(gather_all(batch))

    return validate(Model(), numbers(10)), validate(Model(), numbers(7))


def test_a_step_that_syncs_keeps_the_padding_only_where_a_step_would_be_lost():
    same_steps, fewer_steps = job["in_lock_step"][0]
    assert (same_steps.kept, same_steps.codes) == ((45, 4), [])
    assert (fewer_steps.kept, fewer_steps.codes) == ((22, 3), ["duplicate-samples"])


class Hidden(Base):
    def on_validation_epoch_end(self):
        getattr(dist, "all_" + "reduce")(torch.ones(1))


@job
def hidden_collective():
    return fit(Hidden(), numbers(10)), fit(Hidden(), numbers(10), max_epochs=2, num_sanity_val_steps=0)


def test_a_collective_that_the_code_does_not_name_is_seen_when_it_happens():
    in_sanity_check, too_late = job["hidden_collective"][0]
    assert (in_sanity_check.metrics["seen"], in_sanity_check.codes) == (12, ["duplicate-samples"])
    assert 'padding="keep"' in too_late.warnings[0] and "test_padding.py:" in too_late.warnings[0]
    assert (too_late.metrics["seen"], too_late.codes) == (12, ["duplicate-samples"])


@job
def gathered_predictions():
    class Model(Base):
        def on_validation_epoch_start(self):
            self.outputs = []

        def validation_step(self, batch):
            self.outputs.append(batch)

        def on_validation_epoch_end(self):
            self.kept = gather_all(torch.cat(self.outputs), interleave=True).tolist()

    return validate(Model(), numbers(16, 4))


def test_gather_all_needs_no_padding_and_restores_the_order():
    assert [(run.kept, run.warnings) for run in job["gathered_predictions"]] == [(list(range(16)), [])] * 3


def fixed_batch_size():
    class Model(Base):
        def validation_step(self, batch):
            batch.view(4)

    trainer(callbacks=[ValSyncCheck()]).validate(Model(), numbers(7, 4))


def test_a_step_that_raises_on_a_shortened_batch_is_told_of_the_option():
    outcome = run_ranks(fixed_batch_size)
    assert outcome.errors[1] == "RuntimeError"
    assert "shortened" in outcome.outputs[1] and 'padding="keep"' in outcome.outputs[1]
