"""A script that scores, weights or gathers by itself gets the one-process number, or a finding that leads to it."""

import math

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset
from torchmetrics import Metric, SumMetric
from torchmetrics.classification import BinaryAUROC
from torchmetrics.functional.classification import binary_auroc

from lightning_ddp_guard import ValSyncCheck, gather_all
from tests.callbacks.scripts import Base, Job, Shards, _run, fit, rank, validate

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
def test_a_value_of_rank_zeros_samples_is_never_called_repaired(how):
    runs, others = job["on_rank_zero"]
    for where, advice in (("AtTheEnd", "gather_all"), ("InTheStep", "on every rank")):
        run = runs[where, how]
        assert run.metrics == {"positive": 0.75}
        assert run.codes == ["keys-differ" if how == "sync_dist" else "partial-value"]
        assert all(words in run.warnings[0] for words in ("of rank 0 alone", "Not repaired", advice))
        assert run.report == others[where, how].report
    gathered = runs["Gathered", how]
    assert gathered.metrics == {"positive": 0.5}
    assert [each["repaired"] for each in gathered.report["findings"]] == [True] * (how == "sync_dist")


@job
def other_hooks():
    class Prints(Callback):
        @rank_zero_only
        def on_validation_end(self, run, module):
            print("AUROC", binary_auroc(*module.joined()))

    class AfterTraining(Keeps):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                self.log("auroc", binary_auroc(*self.joined()), rank_zero_only=True)

    class Opaque(Keeps):
        def on_validation_epoch_end(self):
            if self.global_rank == 0:
                self.log("positive", vars(self)["outputs"][0][1].float().mean(), sync_dist=True)

    return {
        "printed": validate(Keeps(), scored(), callbacks=[Prints()], check=ValSyncCheck(strict=True)),
        "unsplit": validate(Keeps(), scored(), callbacks=[Prints()], use_distributed_sampler=False),
        "after training": fit(AfterTraining(), scored()),
        "opaque": validate(Opaque(), scored(), check=ValSyncCheck(strict=True)),
    }


def test_a_share_is_found_in_other_hooks_and_a_doubt_stops_no_strict_job():
    runs = job["other_hooks"][0]
    assert runs["printed"].codes == runs["after training"].codes == ["partial-value"]
    assert "partial-value" not in runs["unsplit"].codes
    assert runs["opaque"].codes == ["keys-differ"]
    assert all("Not certain" in runs[kind].warnings[0] for kind in ("printed", "opaque"))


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
    assert (unsynced.codes, averaged.codes) == (["unsynced-value"], ["partial-value"])
    assert all(
        "torchmetrics object" in run.warnings[0] and "gather_all" in run.warnings[0] for run in (unsynced, averaged)
    )
    assert "'auroc'" in averaged.warnings[0] and "'mean'" not in averaged.warnings[0]
    assert (advised.metrics, advised.warnings) == ({"object": 0.375, "gathered": 0.375}, [])


@job
def predictions():
    class Model(Base):
        def predict_step(self, batch):
            return batch[1]

    def scores_a_share(run):
        batches = run.predict(Model(), scored())
        if run.is_global_zero:
            print(torch.cat(batches).float().mean())

    def in_rank_order(run):
        batches = run.predict(Model(), scored())
        return (gather_all(torch.cat(batches)) == LABELS).all().item()

    def interleaved(run):
        batches = run.predict(Model(), scored())
        return (gather_all(torch.cat(batches), interleave=True) == LABELS).all().item()

    return [_run(script, None) for script in (scores_a_share, in_rank_order, interleaved)]


def test_predictions_that_are_scored_by_share_or_out_of_order_are_reported():
    share, in_rank_order, interleaved = job["predictions"][0]
    assert share.codes == ["partial-value"]
    assert (in_rank_order.returned, in_rank_order.codes) == (False, ["sample-order"])
    assert "interleave=True" in in_rank_order.warnings[0]
    assert (interleaved.returned, interleaved.warnings) == (True, [])


@job
def class_numbers():
    class Model(Keeps):
        def on_validation_epoch_end(self):
            mine = torch.cat(self.outputs)
            for name in ("class0/iou", "class1/iou"):
                self.log(name, mine.mean(), sync_dist=True, batch_size=len(mine) if self.settled else None)

    def run(settled, *loaders):
        model = Model()
        model.settled = settled
        check = ValSyncCheck(strict=True, ignore="uneven-batches")
        return validate(model, [DataLoader(Shards(*shards)) for shards in loaders], check=check)

    uneven = ([0, 1, 2], [7]), ([3], [8, 9, 10])
    return run(False, *uneven), run(True, *uneven), run(False, ([0], [7]), ([1, 2], [8, 9]))


def test_a_digit_that_is_taken_for_a_loader_is_reported_where_that_changes_the_value():
    assumed, settled, even = job["class_numbers"][0]
    assert (assumed.metrics, assumed.codes) == ({"class0/iou": 3.25, "class1/iou": 6.75}, ["assumed-weights"])
    assert all(words in assumed.warnings[0] for words in ("'class0/iou'", "loader 0", "be 5.", "batch_size="))
    assert (list(settled.metrics.values()), settled.warnings) == ([5, 5], [])
    assert (list(even.metrics.values()), even.warnings) == ([4.5, 4.5], [])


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

    kinds = {"none": Mean(), "sum": Mean(dist_reduce_fx="sum"), "merges": Merges(), "wrapper": Wrapper()}
    kinds["local"] = Local(dist_reduce_fx="sum")
    return {kind: validate(Model(metric), DataLoader(torch.arange(5.0) ** 2)) for kind, metric in kinds.items()}


@pytest.mark.parametrize(("kind", "value"), [("sum", 6), ("merges", 6), ("wrapper", 30)])
def test_a_metric_that_merges_its_states_or_only_wraps_others_is_exact_without_the_padding(kind, value):
    assert [(runs[kind].metrics, runs[kind].warnings) for runs in job["metrics"]] == [({"value": value}, [])] * 2


@pytest.mark.parametrize(("kind", "cause"), [("none", "no dist_reduce_fx for 'count', 'total'"), ("local", "nothing")])
def test_a_metric_whose_states_stay_apart_is_reported(kind, cause):
    run = job["metrics"][0][kind]
    assert run.codes == ["unreduced-state"] and cause in run.warnings[0]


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
