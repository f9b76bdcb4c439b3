"""Each finding is given where it should be, and nowhere else: with repair, without it, and on one device."""

import json
import random

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset, TensorDataset

from lightning_ddp_guard import GuardError, ValSyncCheck
from tests.callbacks.scripts import Base, Job, Shards, alone, fit, numbers, rank, validate
from tests.harness import run_ranks

job = Job(ranks=2)


class Stream(IterableDataset):
    """Not sharded. Each pass has the next of `sizes`, or the last again."""

    def __init__(self, *sizes):
        self.sizes, self.passes = sizes, 0

    def __iter__(self):
        self.passes += 1
        return iter(torch.arange(float(self.sizes[min(self.passes, len(self.sizes)) - 1])))


class Sized(Stream):
    def __len__(self):
        return 8


class Quiet(Base):
    def validation_step(self, batch):
        pass


class Files(Dataset):
    def __init__(self, names):
        self.names, self.reads = names, [rank()] * len(names)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        return self.names[index]


def drawn(size, count):
    return random.Random(rank()).sample(range(size), count)


@job
def data():
    values = torch.arange(100.0)
    noise = torch.rand(20, 3, generator=torch.Generator().manual_seed(rank()))
    loaders = {
        "stream read by all": DataLoader(Stream(6), 2),
        "dataset read by all": numbers(6),
        "constant": DataLoader(Shards([1] * 20, [1] * 20), 2),
        "alternating labels": DataLoader(Shards([0, 1] * 10, [0, 1] * 10), 2),
        "sharded": DataLoader(Shards(range(6), range(6, 12)), 2),
        "loader drops": DataLoader(values, 8, sampler=DistributedSampler(values), drop_last=True),
        "loader drops all": DataLoader(values, 64, sampler=DistributedSampler(values), drop_last=True),
        "loader drops none": DataLoader(values, 10, sampler=DistributedSampler(values), drop_last=True),
        "sampler drops": DataLoader(values[:9], 2, sampler=DistributedSampler(values[:9], drop_last=True)),
        "stream drops": DataLoader(Shards(range(5), range(5, 10)), 2, drop_last=True),
        "stream drops none": DataLoader(Shards(range(4), range(5, 9)), 2, drop_last=True),
        "seeds": DataLoader(values, 10, sampler=DistributedSampler(values, seed=rank())),
    }
    datasets = {
        "split": Subset(values, drawn(100, 20)),
        "copied split": TensorDataset((values / 7)[drawn(100, 60)]),
        "file order": Files([f"{n}.png" for n in drawn(20, 20)]),
        "sizes": values[: 20 + 2 * rank()],
        "same files": Files([f"{n}.png" for n in range(20)]),
        "local paths": Files([f"/scratch/{rank()}/{n}.png" for n in range(20)]),
        "noise": TensorDataset(noise),
    }
    loaders |= {name: DataLoader(each, 50, sampler=DistributedSampler(each)) for name, each in datasets.items()}
    return {name: validate(Quiet(), loader, use_distributed_sampler=False) for name, loader in loaders.items()}


@pytest.mark.parametrize(
    ("kind", "code", "words"),
    [
        ("stream read by all", "duplicate-samples", "ranks 0-1 read the same data: 12 samples"),
        ("dataset read by all", "duplicate-samples", "use_distributed_sampler=True"),
        ("loader drops", "dropped-samples", "left 4 of 100 samples"),
        ("loader drops all", "dropped-samples", "left 100 of 100 samples"),
        ("sampler drops", "dropped-samples", "of the sampler left 1 of 9 samples"),
        ("stream drops", "dropped-samples", "left 2 of 10 samples"),
        ("seeds", "datasets-differ", "seed 0 on rank 0 and 1 on rank 1"),
        ("split", "datasets-differ", "dataset.indices on rank 1"),
        ("copied split", "datasets-differ", "dataset[0] on rank 1"),
        ("file order", "datasets-differ", "dataset.names on rank 1"),
        ("sizes", "datasets-differ", "20 samples on rank 0 and 22 on rank 1"),
    ],
)
def test_faulty_data_is_reported_on_rank_zero(kind, code, words):
    first, second = (runs[kind] for runs in job["data"])
    assert (first.codes, second.codes) == ([code], [])
    assert words in first.warnings[0]
    assert first.report == second.report == json.loads(json.dumps(first.report))
    assert [finding["code"] for finding in first.report["findings"]] == [code]


@pytest.mark.parametrize(
    "kind",
    [
        *("constant", "alternating labels", "sharded", "loader drops none", "stream drops none"),
        *("same files", "local paths", "noise"),
    ],
)
def test_sound_data_is_not(kind):
    assert job["data"][0][kind].warnings == []


@job
def auditing():
    class Swapped(Base):
        def validation_step(self, batch):
            for name in "ab" if rank() else "ba":
                self.log(name, float(name == "a"), sync_dist=True)

    class Unsynced(Base):
        def validation_step(self, batch):
            self.log("mean", batch.mean())

    shards = DataLoader(Shards([1] * 4, [1] * 3))
    empty = DataLoader(torch.arange(4.0 * rank()))
    lenient = Quiet()
    lenient.allow_zero_length_dataloader_with_multiple_devices = True
    return {
        "stock": validate(Base(), shards, strategy=DDPStrategy()),
        "no repair": validate(Base(), shards, check=ValSyncCheck(repair=False)),
        "ignored": validate(Base(), shards, check=ValSyncCheck(repair=False, strict=True, ignore=["uneven-batches"])),
        "strict": validate(Base(), shards, check=ValSyncCheck(strict=True)),
        "padded": fit(Base(), numbers(7), strategy=DDPStrategy()),
        "swapped": validate(Swapped(), numbers(4), strategy=DDPStrategy()),
        "unsynced": validate(Unsynced(), numbers(4), strategy=DDPStrategy()),
        "skipping": validate(lenient, empty, strategy=DDPStrategy(), use_distributed_sampler=False),
    }


@pytest.mark.parametrize(
    ("kind", "metrics", "codes"),
    [
        ("stock", {"mean": 7 / 6, "seen": 7}, ["uneven-batches"]),
        ("no repair", {"mean": 7 / 6, "seen": 7}, ["uneven-batches"]),
        ("ignored", {"mean": 7 / 6, "seen": 7}, []),
        ("padded", {"mean": 21 / 8, "seen": 8}, ["duplicate-samples"]),
        ("swapped", {"a": 0.5, "b": 0.5}, ["keys-differ"]),
        ("unsynced", {"mean": 1}, ["unsynced-value"]),
        ("skipping", {}, ["uneven-batches"]),
    ],
)
def test_without_repair_the_numbers_are_stocks(kind, metrics, codes):
    run = job["auditing"][0][kind]
    assert (run.metrics, run.codes) == (pytest.approx(metrics), codes)
    assert all("Not repaired" in warning for warning in run.warnings)


def test_strict_lets_a_repaired_finding_pass_and_the_table_shows_the_counts():
    run = job["auditing"][0]["strict"]
    assert run.metrics == {"mean": 1, "seen": 7}
    rows = [line.split() for line in run.warnings[0].splitlines()[1:5]]
    assert rows == [["batches", "samples"], ["rank", "0", "4", "4"], ["rank", "1", "3", "3"], ["all", "7", "7"]]


@job
def drifting():
    class Rates(Base):
        def on_train_epoch_start(self):
            self.trainer.optimizers[0].param_groups[0]["lr"] = 0.1 + rank()

    class Weights(Base):
        def on_train_batch_end(self, *_):
            self.weight.data += 0.01 * rank()

    return fit(Rates(), max_epochs=2), fit(Weights(), numbers(4))


def test_replicas_that_drift_apart_are_reported():
    rates, weights = job["drifting"][0]
    assert rates.codes == weights.codes == ["replicas-differ"]
    assert "rank 1 is no longer rank 0's: the learning rate is 1.1, not 0.1" in rates.warnings[0]
    assert "the parameter 'weight' differs" in weights.warnings[0]


@job
def missing_name():
    from torch.nn.parallel import DistributedDataParallel

    check = ValSyncCheck()
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(DistributedDataParallel, "_sync_buffers")
        return [validate(Base(), numbers(7), check=check) for _ in range(2)]


def test_a_missing_private_name_is_told_once_and_costs_only_the_repair():
    first, second = job["missing_name"][0]
    assert "lacks DistributedDataParallel._sync_buffers, so ValSyncCheck audits without" in first.warnings[0]
    assert (first.metrics["seen"], len(second.warnings), second.codes) == (8, 1, ["duplicate-samples"])


@job
def disabled():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DDP_GUARD_DISABLE", "1")
        return validate(Base(), numbers(7))


def test_disabled_it_does_nothing():
    run = job["disabled"][0]
    assert (run.metrics["seen"], run.warnings, run.report["loaders"]) == (8, [], [])


def strictly(stock):
    options = {"strategy": DDPStrategy()} if stock else {}
    validate(Base(), DataLoader(Stream(6)), check=ValSyncCheck(strict=True), **options)


@pytest.mark.parametrize("stock", [False, True])
def test_strict_stops_every_rank_at_an_unrepaired_finding(stock):
    outcome = run_ranks(strictly, stock)
    assert outcome.errors == {0: "GuardError", 1: "GuardError"}
    incident = outcome.incident
    assert (incident["kind"], incident["stage"], incident["culprits"]) == ("finding", "validation", [0, 1])
    assert "duplicate-samples" in incident["summary"] and incident["summary"] in outcome.output


def test_strict_on_one_device(tmp_path):
    with pytest.raises(GuardError) as raised:
        validate(Base(), DataLoader(Stream(0)), check=ValSyncCheck(strict=True), default_root_dir=tmp_path, **alone())
    assert raised.value.incident.kind == "finding"
    assert len(list(tmp_path.glob("ddp_guard/*/incident.json"))) == 1


def generator():
    return (batch for batch in torch.arange(8.0).split(2))


@pytest.mark.parametrize(
    ("loader", "options", "code", "words"),
    [
        (lambda: DataLoader(Stream(6), 2, num_workers=2), {}, "duplicate-samples", "the 2 DataLoader workers"),
        (generator, {"max_epochs": 3, "num_sanity_val_steps": 0}, "pass-changed", "was empty"),
        (generator, {}, "pass-changed", "The sanity check used up 2 batches"),
        (lambda: DataLoader(Stream(6, 6, 4)), {"max_epochs": 2}, "pass-changed", "4 samples, and the one before had 6"),
        (lambda: DataLoader(Sized(6), 2), {}, "pass-changed", "3 batches where len() promised 4"),
        (lambda: numbers(7, drop_last=True), {}, "dropped-samples", "left 1 of 7"),
        (lambda: numbers(4), {"training": DataLoader(Sized(4))}, "validation-skipped", "after 4 batches"),
    ],
)
def test_the_audit_works_on_one_device(loader, options, code, words):
    run = fit(Base(), loader(), **alone(), **options)
    assert run.codes == [code]
    assert words in run.warnings[0]


@pytest.mark.parametrize(
    ("loader", "options"),
    [
        (lambda: numbers(7), {"max_epochs": 4, "check_val_every_n_epoch": 3}),
        (lambda: numbers(7), {"max_epochs": 3, "check_val_every_n_epoch": None, "val_check_interval": 10}),
        (lambda: numbers(7), {"max_epochs": 2, "max_steps": 8}),
        (lambda: numbers(7), {"limit_val_batches": 0}),
        (lambda: numbers(7), {"fast_dev_run": True}),
        (lambda: numbers(7), {"overfit_batches": 2, "max_epochs": 2}),
        (lambda: numbers(7, drop_last=True), {"limit_val_batches": 2}),
        (lambda: (torch.ones(n) for n in range(1, 99)), {"max_epochs": 3, "limit_val_batches": 2}),
        (lambda: DataLoader(Stream(6)), {"max_epochs": 2, "training": DataLoader(Stream(5))}),
        (list, {}),
    ],
)
def test_trainer_options_raise_no_false_alarm(loader, options):
    assert fit(Base(), loader(), **alone(), **options).warnings == []


def test_an_epoch_that_the_module_cuts_short_owes_no_validation():
    class Model(Base):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 1 else None

    assert fit(Model(), numbers(4), **alone()).warnings == []


def test_the_data_is_read_once_and_no_generator_is_drawn_on():
    def states(check):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        stream = Stream(6)
        validate(Base(), [DataLoader(stream, 2, drop_last=True), numbers(5, shuffle=True)], check=check, **alone())
        return stream.passes, torch.rand(()).item(), np.random.rand(), random.random()

    class Absent(ValSyncCheck):
        def setup(self, *_, **__):
            pass

    assert states(ValSyncCheck()) == states(Absent())
