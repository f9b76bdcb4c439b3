"""A script that scores, weights or gathers by itself gets the one-process number, or a finding that leads to it."""

import math

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset
from torchmetrics import Metric, SumMetric
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

from lightning_ddp_guard import ValSyncCheck, gather_all
from tests.callbacks.scripts import Base, Job, rank, validate

job = Job(ranks=2)

# Rank 0 gets the four lowest scores. It has 3 of the 4 positives, and each rank's own AUROC is far above the whole's.
SCORES = torch.tensor([0.1, 0.5, 0.2, 0.6, 0.3, 0.7, 0.4, 0.8])
LABELS = torch.tensor([0, 0, 1, 0, 1, 1, 1, 0])


def scored():
    return DataLoader(TensorDataset(SCORES, LABELS), batch_size=2)


class Keeps(Base):
    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.outputs.append(batch)

    def joined(self):
        scores, labels = map(torch.cat, zip(*self.outputs, strict=True))
        return scores, labels


@job
def on_rank_zero():
    class AtTheEnd(Keeps):
        def on_validation_epoch_end(self):
            if self.trainer.is_global_zero:
                self.log("positive", self.joined()[1].float().mean(), **self.how)

    class InTheStep(Base):
        def validation_step(self, batch):
            if self.global_rank == 0:
                self.log("positive", batch[1].float().mean(), **self.how)

    class Gathered(Keeps):
        def on_validation_epoch_end(self):
            _, labels = gather_all(self.joined())
            if self.trainer.is_global_zero:
                self.log("positive", labels.float().mean(), **self.how)

    runs = {}
    for model in (AtTheEnd(), InTheStep(), Gathered()):
        for how in ("sync_dist", "rank_zero_only", "logger"):
            model.how = {how: how != "logger"}
            runs[type(model).__name__, how] = validate(model, scored())
    return runs


@pytest.mark.parametrize("how", ["sync_dist", "rank_zero_only", "logger"])
def test_a_value_of_rank_zeros_outputs_is_named_and_one_of_gathered_outputs_is_not(how):
    runs, others = job["on_rank_zero"]
    run = runs["AtTheEnd", how]
    assert (run.metrics, run.codes, run.report) == (
        {"positive": 0.75},
        ["partial-value"],
        others["AtTheEnd", how].report,
    )
    assert all(words in run.warnings[0] for words in ("of rank 0 alone", "Not certain", "gather_all", "batch_size="))
    gathered = runs["Gathered", how]
    assert gathered.metrics == {"positive": 0.5}
    assert [each["repaired"] for each in gathered.report["findings"]] == [True] * (how == "sync_dist")


@pytest.mark.parametrize(("how", "code"), [("sync_dist", "keys-differ"), ("rank_zero_only", "partial-value")])
def test_a_value_of_rank_zeros_steps_is_never_called_repaired(how, code):
    run = job["on_rank_zero"][0]["InTheStep", how]
    assert (run.metrics, run.codes) == ({"positive": 0.75}, [code])
    assert all(words in run.warnings[0] for words in ("of rank 0 alone", "Not certain", "on every rank"))


class Scores(Keeps):
    def __init__(self, name, score, **how):
        super().__init__()
        self.name, self.score, self.how = name, score, how

    def on_validation_epoch_end(self):
        self.log(self.name, self.score(*self.joined()), **self.how)


@job
def evidence():
    def run(*args, use_distributed_sampler=True, **how):
        check = ValSyncCheck(strict=True, ignore="duplicate-samples")
        return validate(
            Scores(*args, **how), scored(), check=check, use_distributed_sampler=use_distributed_sampler
        ).codes

    def recall(scores, labels):
        return len(labels) / len(LABELS)

    return {
        "named": [run(name, binary_auroc, sync_dist=True) for name in ("auroc", "local_auroc", "rank_0/shard", "loss")],
        "alike": run("recall", recall, sync_dist=True),
        "constant": run("epoch", lambda *_: 3.0),
        "unsplit": run("auroc", binary_auroc, sync_dist=True, use_distributed_sampler=False),
        "weighted": run("mean", lambda scores, _: scores.mean(), sync_dist=True, batch_size=4),
        "largest": run("largest", lambda scores, _: scores.max(), sync_dist=True, reduce_fx="max"),
    }


def test_a_share_is_named_whatever_it_is_called_and_stops_no_strict_job():
    runs = job["evidence"][0]
    assert [*runs["named"], runs["alike"]] == [["partial-value"]] * 5


@pytest.mark.parametrize("kind", ["constant", "unsplit", "weighted", "largest"])
def test_a_value_whose_parts_add_up_gets_no_finding(kind):
    assert job["evidence"][0][kind] == []


@job
def aurocs():
    class Local(Keeps):
        def on_validation_epoch_end(self):
            scores, labels = self.joined()
            self.log_dict({"mean": scores.mean(), "auroc": binary_auroc(scores, labels)}, sync_dist=self.sync)

    class Advised(Keeps):
        def __init__(self):
            super().__init__()
            self.auroc = BinaryAUROC()

        def on_validation_epoch_end(self):
            self.auroc.update(*self.joined())
            self.log_dict({"object": self.auroc, "gathered": binary_auroc(*gather_all(self.joined()))})

    unsynced, averaged = Local(), Local()
    unsynced.sync, averaged.sync = False, True
    return [validate(model, scored()) for model in (unsynced, averaged, Advised())]


def test_the_advice_on_a_local_auroc_leads_to_that_of_the_whole_set():
    unsynced, averaged, advised = job["aurocs"][0]
    assert (unsynced.codes, averaged.codes) == (["partial-value"], ["partial-value"])
    assert all(
        "torchmetrics object" in run.warnings[0] and "gather_all" in run.warnings[0] for run in (unsynced, averaged)
    )
    assert "'auroc'" in averaged.warnings[0]
    assert (advised.metrics, advised.warnings) == ({"object": 0.375, "gathered": 0.375}, [])


class Mean(Metric):
    def __init__(self, **reduction):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), **reduction)
        self.add_state("count", torch.tensor(0.0), **reduction)

    def update(self, values):
        self.total += values.sum()
        self.count += len(values)

    def compute(self):
        return (self.total / self.count).mean()


class Silent:
    def _sync_dist(self, dist_sync_fn=None, process_group=None):
        """The metrics inside sync for themselves."""


@job
def metrics():
    class Merges(Mean):
        def compute(self):
            return self.total.sum() / self.count.sum()

    class Local(Silent, Mean):
        pass

    class Wrapper(Silent, Metric):
        def __init__(self):
            super().__init__()
            self.parts = [SumMetric()]

        def forward(self, values):
            return sum(part(values) for part in self.parts)

        def update(self, values):
            self(values)

        def compute(self):
            return sum(part.compute() for part in self.parts)

    class Model(Base):
        def __init__(self, metric):
            super().__init__()
            self.metric = metric

        def validation_step(self, batch):
            self.metric(batch) if isinstance(self.metric, Wrapper) else self.metric.update(batch)
            self.log("value", self.metric)

    kinds = {"sum": Mean(dist_reduce_fx="sum"), "merges": Merges(), "wrapper": Wrapper()}
    kinds["local"] = Local(dist_reduce_fx="sum")
    return {kind: validate(Model(metric), DataLoader(torch.arange(5.0) ** 2)) for kind, metric in kinds.items()}


@pytest.mark.parametrize(("kind", "value"), [("sum", 6), ("merges", 6), ("wrapper", 30)])
def test_a_metric_that_merges_its_states_or_only_wraps_others_is_exact_without_the_padding(kind, value):
    assert [(runs[kind].metrics, runs[kind].warnings) for runs in job["metrics"]] == [({"value": value}, [])] * 2


def test_a_metric_whose_states_stay_apart_is_reported_and_keeps_its_padding():
    run = job["metrics"][0]["local"]
    assert run.codes == ["unreduced-state", "duplicate-samples"] and "nothing" in run.warnings[0]


@job
def samplers_of_batches():
    class Batches(DistributedSampler):
        def __iter__(self):
            return iter(BatchSampler(list(super().__iter__()), 4, False))

        def __len__(self):
            return math.ceil(self.num_samples / 4)

    def run(size, how):
        data = torch.arange(float(size))
        options = {
            "sampler": {"sampler": Batches(data), "batch_size": None},
            "batch_sampler": {"batch_sampler": Batches(data)},
            "stock": {"sampler": BatchSampler(DistributedSampler(data), 4, False), "batch_size": None},
        }
        return validate(Base(), DataLoader(data, **options[how]), use_distributed_sampler=False)

    return {how: (run(11, how), run(12, how)) for how in ("sampler", "batch_sampler", "stock")}


def test_padding_in_a_sampler_of_batches_is_withheld_or_reported():
    runs = job["samplers_of_batches"][0]
    for how in ("sampler", "batch_sampler"):
        assert (runs[how][0].metrics["seen"], runs[how][0].codes) == (12, ["duplicate-samples"])
        assert "repeats 1 of 11" in runs[how][0].warnings[0] and "drop" not in runs[how][0].warnings[0]
    assert (runs["stock"][0].metrics, runs["stock"][0].warnings) == ({"mean": 5, "seen": 11}, [])
    assert [(even.metrics["seen"], even.warnings) for _, even in runs.values()] == [(12, [])] * 3


@job
def dtypes():
    return gather_all(torch.tensor([0.5], dtype=torch.half) if rank() else torch.tensor([2**24 + 1])).tolist()


def test_ranks_with_different_dtypes_gather_every_value_unchanged():
    assert job["dtypes"] == [[2**24 + 1, 0.5]] * 2
