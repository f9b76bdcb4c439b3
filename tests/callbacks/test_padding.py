"""The sampler's padding is taken out of a step that leaves no trace, and out of what gather_all joins."""

import itertools
import random
import tempfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SequentialSampler
from torchmetrics import MeanMetric, Metric, MetricCollection, SumMetric
from torchmetrics.classification import BinaryAUROC, BinaryPrecision, BinaryRecall

from lightning_ddp_guard import ValSyncCheck, gather_all
from tests.callbacks.scripts import Base, Job, fit, numbers, validate
from tests.harness import run_ranks, trainer

job = Job(ranks=3)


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
        "one batch": validate(Base(), numbers(10, 8)),
        "progress bar": validate(Base(), numbers(10), enable_progress_bar=True),
    }


@pytest.mark.parametrize(
    "kind",
    [
        "plain",
        "persistent workers",
        "shuffled",
        "wrapped sampler",
        "batch sampler",
        "no batching",
        "one batch",
        "progress bar",
    ],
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


GLOBAL = []


class Leaves(Base):
    """Logs by the book, and does one more thing in each step."""

    def __init__(self, trace):
        super().__init__()
        self.trace, self.total, self.nested = trace, 0.0, {"by class": [[]]}
        self.tensor, self.array, self.generator = torch.zeros(()), np.zeros(1), torch.Generator()
        self.matrix, self.by_id = np.zeros((1100, 1100), np.int8), {n: [] for n in range(2000)}
        self.local = SumMetric(sync_on_compute=False)

    def on_validation_epoch_start(self):
        self.made_in_pass = torch.zeros(2000)

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.trace(self, batch)


class Collects(Callback):
    def __init__(self):
        self.sizes = []

    def on_validation_batch_end(self, run, module, outputs, batch, *_):
        self.sizes.append(len(batch))


def write(module, batch):
    with tempfile.TemporaryFile("w") as file:
        file.write(str(batch))


def read_synced(module, batch):
    module.log("row", batch.mean(), on_step=True, on_epoch=False, sync_dist=True)
    assert module.trainer.logged_metrics


def captures():
    captured, counter = [], itertools.count()
    return (lambda module, batch: captured.append(batch)), (lambda module, batch: next(counter))


TRACES = {
    "changes 'total'": lambda module, batch: setattr(module, "total", module.total + batch.sum().item() + 1),
    "changes 'nested'": lambda module, batch: module.nested["by class"][0].append(batch),
    "changes 'tensor'": lambda module, batch: module.tensor.add_(1),
    "changes 'made_in_pass'": lambda module, batch: module.made_in_pass.add_(1),
    "changes 'array'": lambda module, batch: np.add(module.array, 1, out=module.array),
    "changes 'generator'": lambda module, batch: torch.rand(1, generator=module.generator),
    "changes 'matrix'": lambda module, batch: np.add.at(module.matrix, (0, 0), 1),
    "changes 'by_id'": lambda module, batch: module.by_id[1500].append(batch),
    "changes 'outputs'": lambda module, batch: vars(module.trainer).setdefault("outputs", []).append(batch),
    "changes 'local'": lambda module, batch: module.local.update(1),
    "changes 'GLOBAL'": lambda module, batch: GLOBAL.append(batch),
    "changes 'captured'": captures()[0],
    "changes 'counter'": captures()[1],
    "draws random numbers": lambda module, batch: torch.rand(len(batch)),
    "draws random": lambda module, batch: random.random(),
    "draws": lambda module, batch: np.random.rand(),
    "prints, or writes": write,
    "makes a collective": lambda module, batch: module.all_gather(batch),
    "makes a": lambda module, batch: gather_all(batch),
    "makes": read_synced,
    "raised RuntimeError": lambda module, batch: batch.view(2),
}


@job
def traces():
    runs = {
        words: validate(Leaves(trace), numbers(10), check=ValSyncCheck(strict=True)) for words, trace in TRACES.items()
    }
    return runs | {"changes 'sizes'": validate(Base(), numbers(10), callbacks=[Collects()])}


@pytest.mark.parametrize("words", [*TRACES, "changes 'sizes'"])
def test_a_step_that_leaves_a_trace_keeps_stocks_numbers_and_stops_no_strict_job(words):
    run = job["traces"][0][words]
    assert (run.metrics["mean"], run.metrics["seen"], run.codes) == (pytest.approx(46 / 12), 12, ["duplicate-samples"])
    assert all(text in run.warnings[0] for text in (f"because the step {words}", "Not certain", 'padding="drop"'))


@job
def harmless():
    class FirstStep(Base):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            if batch_idx == 0:
                self.example = batch

    class GathersTiming(Base):
        def on_validation_epoch_end(self):
            self.all_gather(self.weight)

    class OnStep(Base):
        def validation_step(self, batch):
            self.log("mean", batch.mean(), on_step=True, on_epoch=True, sync_dist=True)

    paired = CombinedLoader({"a": numbers(10), "b": numbers(10)}, "min_size")

    class Paired(Base):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch["a"] + 0 * batch["b"], batch_idx)

    return {
        "first step": validate(FirstStep(), numbers(10)),
        "gathers a timing": validate(GathersTiming(), numbers(10)),
        "on step": validate(OnStep(), numbers(10)),
        "paired": validate(Paired(), paired),
        "tiny": validate(Base(), DataLoader(torch.tensor([4.0, 5.0]))),
    }


@pytest.mark.parametrize("kind", ["first step", "gathers a timing", "on step", "paired", "tiny"])
def test_a_padded_step_that_only_logs_is_exact_whatever_else_the_script_does(kind):
    assert [(runs[kind].metrics["mean"], runs[kind].warnings) for runs in job["harmless"]] == [(4.5, [])] * 3


class Items(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("items", [], dist_reduce_fx=None)

    def update(self, values):
        self.items.extend(values)

    def compute(self):
        return torch.stack(self.items).sum()


@job
def metrics():
    labels = torch.tensor([1, 1, 0, 0, 1, 0, 1, 0, 0, 1])

    class Scores(Base):
        def __init__(self):
            super().__init__()
            self.scores = MetricCollection([BinaryPrecision(), BinaryRecall(), BinaryAUROC()])

        def validation_step(self, batch):
            self.scores.update(batch / 10, labels[batch.long()])
            self.log_dict(self.scores)

    class Cuts(Base):
        def __init__(self):
            super().__init__()
            self.mean = MeanMetric()

        def validation_step(self, batch, index):
            self.mean.update(batch[:-1] if self.global_rank and index == 1 else batch)
            self.log("mean", self.mean)

    class Later(Base):
        def __init__(self):
            super().__init__()
            self.items = Items()

        def validation_step(self, batch):
            self.items.update(batch)

    whole = {name: each.item() for name, each in Scores().scores(torch.arange(10) / 10, labels).items()}
    later = Later()
    runs = [validate(Scores(), numbers(10, size)) for size in (1, 2, 3, 4)]
    return whole, runs, validate(Cuts(), numbers(10)), validate(later, numbers(10)), later.items.compute().item()


def test_a_collection_with_compute_groups_is_taken_back_and_fed_again():
    whole, runs, *_ = job["metrics"][0]
    assert [(run.metrics, run.warnings) for run in runs] == [(pytest.approx(whole), [])] * 4


def test_a_repeat_that_the_step_cuts_off_does_not_go_twice():
    run = job["metrics"][0][2]
    assert run.metrics == {"mean": 4.5} and "Not certain" in run.warnings[0]


def test_a_list_that_torchmetrics_syncs_after_the_call_is_as_long_on_all_ranks_as_under_stock():
    *_, run, total = job["metrics"][0]
    assert (total, run.codes) == (46, ["duplicate-samples"])


@job
def masks():
    class Masks(Base):
        def __init__(self, how):
            super().__init__()
            self.how, self.mean = how, MeanMetric()

        def validation_step(self, batch):
            weights = torch.ones(len(batch))
            weights[-1] = self.global_rank == 0
            if self.how == "weights":
                self.mean.update(batch, weights)
                self.log("value", self.mean)
            else:
                self.log("value", (batch * weights).sum(), reduce_fx="sum", sync_dist=True)

    return [validate(Masks(how), numbers(10, 4)).metrics["value"] for how in ("weights", "sum")]


def test_a_repeat_that_the_step_masks_does_not_go_twice():
    assert job["masks"][0] == [4.5, 45]


@job
def random_data():
    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            return index + 0 * torch.rand(())

    def next_draw(check):
        torch.manual_seed(0)
        run = validate(Base(), DataLoader(Noisy(), 2), check=check)
        return run.metrics["seen"], torch.rand(()).item()

    return next_draw(ValSyncCheck(repair=False)), next_draw(None)


def test_reading_the_short_batch_leaves_the_generators_where_stock_does():
    for (stock_seen, stock_draw), (seen, draw) in job["random_data"]:
        assert (stock_seen, seen, draw) == (12, 10, stock_draw)


@job
def options():
    class Sizes(Base):
        def on_validation_epoch_start(self):
            self.kept = []

        def on_validation_batch_start(self, batch, *_):
            self.kept.append(len(batch))

    class Counted(DataLoader):
        def __iter__(self):
            batches = super().__iter__()
            return (next(batches) for _ in range(len(self)))

    class Hides:
        def __init__(self, data):
            self.inner = DataLoader(data, 2, sampler=DistributedSampler(data))

        def __iter__(self):
            return iter(self.inner)

    class Wrapper(Hides):
        def __init__(self, data):
            super().__init__(data)
            self.sampler, self.batch_sampler = self.inner.sampler, None

    return {
        "own loop": validate(Base(), Counted(torch.arange(7.0), 2)),
        "wrapper": validate(Base(), Wrapper(torch.arange(7.0))),
        "hidden": validate(Base(), Hides(torch.arange(7.0))),
        "keep": validate(Base(), numbers(10), check=ValSyncCheck(padding="keep")),
        "drop": validate(Sizes(), numbers(16, 4), check=ValSyncCheck(padding="drop")),
        "tiny, drop": validate(Base(), numbers(2), check=ValSyncCheck(padding="drop")),
        "full batches": validate(Base(), numbers(10, drop_last=True)),
        "limited": validate(Base(), numbers(16, 4), limit_val_batches=1),
    }


@pytest.mark.parametrize(
    ("kind", "seen", "reason"),
    [
        ("keep", 12, 'you passed padding="keep"'),
        ("drop", 16, None),
        ("tiny, drop", 2, None),
        ("full batches", 12, "drop_last"),
        ("own loop", 9, "the loader has an __iter__"),
        ("wrapper", 9, "the loader or its sampler"),
        ("hidden", 9, "the loader or its sampler"),
        ("limited", 12, None),
    ],
)
def test_padding_that_stays_is_reported_with_its_reason(kind, seen, reason):
    run = job["options"][0][kind]
    assert run.metrics["seen"] == seen
    assert run.codes == (["duplicate-samples"] if reason else [])
    assert not reason or f"stayed because {reason}" in run.warnings[0]


def test_drop_makes_no_batch_of_one_where_the_batch_before_can_lend_a_sample():
    assert job["options"][2]["drop"].kept == [3, 2]


class Gathers(Base):
    def __init__(self, gather, step=lambda batch: batch):
        super().__init__()
        self.gather, self.step = gather, step

    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.outputs.append(self.step(batch))

    def on_validation_epoch_end(self):
        self.kept = self.gather(self.outputs)


def in_order(outputs):
    return gather_all(torch.cat(outputs), interleave=True).tolist()


def by_batch(outputs):
    batches = gather_all([{"id": batch, "text": list(map(str, batch.tolist()))} for batch in outputs])
    assert all(len(batch["id"]) == len(batch["text"]) > 0 for batch in batches)
    return sorted(value for batch in batches for value in batch["id"].tolist())


GATHERS = {
    "joined": in_order,
    "fields": lambda outputs: gather_all({"x": torch.cat(outputs).numpy()}, interleave=True)["x"].tolist(),
    "list": lambda outputs: gather_all(torch.cat(outputs).tolist(), interleave=True),
    "by batch": by_batch,
}


@job
def gathered():
    runs = {(kind, size): validate(Gathers(GATHERS[kind]), numbers(16, size)) for kind in GATHERS for size in (1, 4, 5)}
    after = Gathers(len)
    validate(after, numbers(16, 4))
    runs["after the call"] = in_order(after.outputs)
    runs["unrelated"] = len(gather_all(torch.arange(6.0) + 100 * dist.get_rank()))
    runs["two loaders"] = validate(Gathers(lambda outputs: sorted(in_order(outputs))), [numbers(16, 4), numbers(5)])
    runs["noisy"] = validate(Gathers(in_order, lambda batch: batch + 9 * torch.rand(len(batch))), numbers(16, 4))
    runs["sorted"] = validate(Gathers(lambda outputs: in_order([torch.cat(outputs).sort()[0]])), numbers(16, 4))
    runs["sum"] = validate(Gathers(lambda outputs: gather_all(torch.cat(outputs).sum()).sum().item()), numbers(16, 4))
    return runs


@pytest.mark.parametrize("size", [1, 4, 5])
@pytest.mark.parametrize("kind", GATHERS)
def test_gather_all_leaves_out_the_repeats(kind, size):
    assert [(runs[kind, size].kept, runs[kind, size].warnings) for runs in job["gathered"]] == [([*range(16)], [])] * 3


def test_it_does_so_after_the_call_over_several_loaders_and_where_the_steps_draw():
    runs = job["gathered"][0]
    assert (runs["after the call"], runs["unrelated"]) == (list(range(16)), 18)
    assert (runs["two loaders"].kept, runs["two loaders"].warnings) == (sorted([*range(16), *range(5)]), [])
    assert (len(runs["noisy"].kept), runs["noisy"].warnings) == (16, [])


def test_a_part_that_is_not_one_row_a_sample_in_order_keeps_them_and_is_reported():
    runs = job["gathered"][0]
    assert (sorted(runs["sorted"].kept), runs["sorted"].codes) == (sorted([0, 1, *range(16)]), ["duplicate-samples"])
    assert (runs["sum"].kept, runs["sum"].codes) == (121, ["duplicate-samples"])


def fixed_batch_size():
    class Model(Base):
        def validation_step(self, batch):
            batch.view(4)

    trainer(callbacks=[ValSyncCheck(padding="drop")]).validate(Model(), numbers(7, 4))


def test_a_step_that_raises_on_a_shortened_batch_is_told_of_the_option():
    outcome = run_ranks(fixed_batch_size)
    assert outcome.errors[1] == "RuntimeError"
    assert "shortened" in outcome.outputs[1] and 'padding="keep"' in outcome.outputs[1]
