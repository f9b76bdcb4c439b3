"""Values are synced by name, whatever each rank logged and whenever it reads."""

import csv
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, RichProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import CombinedLoader
from lightning_utilities.core.imports import RequirementCache
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric, SumMetric

from lightning_ddp_guard import ValSyncCheck
from lightning_ddp_guard.syncing import logged_values
from tests.callbacks.scripts import Base, Job, Shards, fit, numbers, rank, validate

job = Job(ranks=3)
RECENT = RequirementCache("lightning>=2.6")
UNEVEN = [1, 2, 3, 4], [5, 9]  # and nothing for rank 2


def uneven(batch_size=1):
    return DataLoader(Shards(*UNEVEN), batch_size=batch_size)


def everywhere(name):
    """The run of rank 0, once the others are seen to hold the same values."""
    first, *others = job[name]
    assert all(other.metrics == first.metrics and other.returned == first.returned for other in others)
    assert not any(other.warnings for other in others)
    return first


@job
def keys_in_any_order():
    class Model(Base):
        def validation_step(self, batch):
            names = ["a", "b"] if rank() else ["b", "a"]
            for name in names + ["rare"] * (batch.item() == 9):
                self.log(name, batch.mean() * (10 if name == "b" else 1), sync_dist=True)
            for reduction in ("min", "max", "sum"):
                self.log(reduction, batch.mean(), reduce_fx=reduction, sync_dist=True)

    return fit(Model(), uneven(), max_epochs=2)


def test_keys_pair_by_name_and_reach_ranks_that_logged_nothing():
    run = everywhere("keys_in_any_order")
    assert run.metrics == {"a": 4.0, "b": 40.0, "rare": 9.0, "min": 1.0, "max": 9.0, "sum": 24.0}
    assert run.codes == ["uneven-batches", "keys-differ"]  # once, in two epochs
    assert "rank 1 logged 'rare' to be synced, and rank 0 did not" in run.warnings[1]
    assert "test_logged_values.py:" in run.warnings[1]
    assert run.report["loaders"] == [{"batches": [4, 2, 0], "samples": [4, 2, 0], "padding_withheld": 0}]
    assert [(each["code"], each["repaired"]) for each in run.report["findings"]] == [(c, True) for c in run.codes]


@job
def several_loaders():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.shared, self.own = SumMetric(), nn.ModuleList([SumMetric() for _ in range(4)])

        def validation_step(self, batch, batch_idx, dataloader_idx):
            for name, metric in (("shared", self.shared), ("own", self.own[dataloader_idx])):
                metric.update(batch)
                self.log(name, metric)
            self.log(f"mean_{dataloader_idx}", batch.mean(), sync_dist=True, add_dataloader_idx=False)

        def on_validation_batch_end(self, *_, **__):
            self.log("calls", 1.0, reduce_fx="sum", sync_dist=True)

        def on_validation_epoch_end(self):
            if not rank():
                self.kept = self.own[0].compute().item()  # cached, as Lightning leaves it

    loaders = [Shards([], [1, 3]), Shards([10], [], [20, 30]), Shards(), Shards([100])]
    return validate(Model(), [DataLoader(shards) for shards in loaders])


def test_each_loader_gets_the_dict_that_one_process_would_return():
    run = everywhere("several_loaders")
    plain = [{name.partition("/")[0]: value for name, value in each.items()} for each in run.returned]
    assert plain == [
        {"shared": 4, "own": 4, "mean_0": 2, "calls": 2},
        {"shared": 64, "own": 60, "mean_1": 20, "calls": 3},
        {"shared": 164, "own": 100, "mean_3": 100, "calls": 1},
    ]
    assert run.kept == 4
    assert run.codes == ["uneven-batches", "pass-changed"]


@job
def combined_modes():
    class Model(Base):
        def validation_step(self, batch):
            for name, part in batch.items():
                if part is not None:
                    self.log(name, part.sum(), reduce_fx="sum", sync_dist=True)

    modes = ("min_size", "max_size", "max_size_cycle")
    aligned = [validate(Model(), CombinedLoader({"a": numbers(7), "b": numbers(7)}, mode)) for mode in modes]
    streams = validate(Model(), CombinedLoader({"a": uneven(), "b": DataLoader(Shards([1], [2], [3]))}, "max_size"))
    return aligned, streams, validate(Model(), CombinedLoader({"a": numbers(7), "b": numbers(20)}, "min_size"))


def test_combined_loaders_are_exact_or_say_why_not():
    for aligned, streams, _ in job["combined_modes"]:
        assert [(run.metrics, run.codes) for run in aligned] == [({"a": 21, "b": 21}, [])] * 3
        assert streams.metrics == {"a": 24, "b": 6}
    unequal = job["combined_modes"][0][2]
    assert unequal.codes == ["duplicate-samples"]
    assert "CombinedLoader(mode='min_size')" in unequal.warnings[0]


@job
def rows_per_step():
    class Model(Base):
        def validation_step(self, batch):
            self.log("x", batch.mean(), on_step=True, on_epoch=True, sync_dist=True)
            self.log("local", batch.mean(), on_step=True, on_epoch=False)

    with tempfile.TemporaryDirectory() as folder:
        run = fit(Model(), DataLoader(Shards([1, 2], [3, 4, 8])), max_epochs=2, logger=CSVLogger(folder, "", ""))
        if not rank():
            with Path(folder, "metrics.csv").open() as file:
                run.kept = [(row["step"], row["x_step"], row["local"]) for row in csv.DictReader(file) if row["x_step"]]
    return run


def test_step_values_reach_the_logger_in_order_with_their_step_numbers():
    run = everywhere("rows_per_step")
    epoch = [("2.0", "1.0"), ("3.0", "2.0"), ("8.0", "")]
    assert run.kept == [(str(step), *row) for step, row in enumerate(epoch * 2)]
    assert run.metrics["x_epoch"] == pytest.approx(3.6)


@job
def reads():
    class Reader(Callback):
        def on_validation_epoch_end(self, run, module):
            module.log("early", float(rank()), reduce_fx="sum", sync_dist=True)
            if rank() == 1:
                module.kept = {name: value.item() for name, value in run.callback_metrics.items()}

    class Model(Base):
        def on_validation_epoch_end(self):
            self.log("late", float(rank()), reduce_fx="max", sync_dist=True)

    return validate(Model(), numbers(6), callbacks=[Reader()])


def test_one_rank_alone_may_read_and_sees_nothing_that_it_has_yet_to_log():
    assert everywhere("reads").metrics == {"mean": 2.5, "seen": 6, "early": 3, "late": 2}
    assert job["reads"][1].kept == {"mean": 2.5, "seen": 6, "early": 3}


@job
def epoch_end_means():
    class Model(Base):
        def on_validation_epoch_end(self):
            mine = torch.tensor([*UNEVEN, []][rank()], dtype=torch.float)
            self.log("by_samples", mine.mean(), sync_dist=True, batch_size=len(mine))  # NaN on rank 2
            self.log_dict({"total": mine.sum(), "count": float(len(mine))}, sync_dist=True)
            self.log("by_hand", float(rank()), sync_dist=True, batch_size=[1, 1, 8][rank()])
            self.log("mean", -1.0, sync_dist=True)

    return validate(Model(), uneven(3))


def test_an_epoch_end_mean_is_weighted_by_batch_size_and_by_nothing_else():
    expected = {"by_samples": 4, "total": 8, "count": 2, "by_hand": 1.7, "mean": -1, "seen": 6}
    assert everywhere("epoch_end_means").metrics == pytest.approx(expected)


@job
def epoch_end_means_of_any_name():
    class Model(Base):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            pass

        def on_validation_epoch_end(self):
            self.log_dict(dict.fromkeys(("iou_0", "iou_1", "iou_cat"), float(rank())), sync_dist=True)

        def on_train_epoch_end(self):
            self.log("train", float(rank()), sync_dist=True)

    time_first = DataLoader(range(6), collate_fn=lambda _: torch.zeros(1 + 4 * rank(), 1))
    loaders = [uneven(), DataLoader(Shards([1], [2], [3, 4, 5]))]
    return fit(Model(), loaders, time_first, check=ValSyncCheck(ignore=["assumed-weights", "sample-order"]))


def test_neither_a_name_nor_the_shape_of_a_batch_weighs_an_epoch_end_mean():
    assert everywhere("epoch_end_means_of_any_name").metrics == {"iou_0": 1, "iou_1": 1, "iou_cat": 1, "train": 1}


@job
def batch_sizes():
    class Model(Base):
        def on_validation_epoch_end(self):
            self.log("none", 1.0, sync_dist=True)
            self.log("one", 1.0, sync_dist=True, batch_size=1)
            self.log_dict({"in_dict": 1.0}, sync_dist=True, batch_size=1)

    def note(by_rank):
        given[by_rank.spec.call.name] = by_rank.has_batch_size
        return epoch_value(by_rank)

    given, epoch_value = {}, logged_values.epoch_value
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logged_values, "epoch_value", note)
        validate(Model(), numbers(6))
    return {name for name in given if given[name]}


def test_a_batch_size_of_one_is_told_from_none():
    assert job["batch_sizes"] == [{"one", "in_dict"}] * 3


@job
def declined_sync():
    class Model(Base):
        def validation_step(self, batch):
            self.log("own", float(rank()), sync_dist=False)
            self.log_dict({"own_in_dict": float(rank())}, sync_dist=False)
            self.log("unsaid", float(rank()))
            self.log_dict({"unsaid_in_dict": float(rank())})

    defaults = Base.log.__defaults__
    run = fit(Model(), numbers(6), callbacks=[EarlyStopping("own")], check=ValSyncCheck(strict=True))
    run.kept = Base.log.__defaults__ is defaults
    return run


def test_an_explicit_sync_dist_false_is_obeyed_and_stops_no_strict_job():
    for n, run in enumerate(job["declined_sync"]):
        assert run.metrics == {"own": n, "own_in_dict": n, "unsaid": 1, "unsaid_in_dict": 1}
        assert run.kept
    (warning,) = job["declined_sync"][0].warnings
    assert "unsynced-value" in warning and "Not certain" in warning and "test_logged_values.py:" in warning


@job
def local_metrics():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.local = nn.ModuleList([SumMetric(sync_on_compute=False), SumMetric(distributed_available_fn=bool)])

        def validation_step(self, batch):
            for n, metric in enumerate(self.local[: 0 if rank() else 2]):
                metric.update(batch)
                self.log(f"local_{n}", metric, rank_zero_only=True)

    return validate(Model(), numbers(6))


def test_a_metric_that_is_told_not_to_sync_stays_on_its_rank():
    runs = job["local_metrics"]
    assert [(run.metrics, run.warnings) for run in runs] == [({"local_0": 3, "local_1": 3}, []), ({}, []), ({}, [])]


@job
def unsynced():
    class Model(Base):
        def training_step(self, batch):
            self.log("train", float(rank()), on_step=False, on_epoch=True)
            return self.weight**2

        def validation_step(self, batch):
            self.log("mean", batch.mean())
            self.log("sum", batch.sum(), reduce_fx="sum")
            self.log(f"memory_rank_{rank()}", float(rank()))

    return fit(Model(), numbers(6))


def test_without_sync_dist_only_an_evaluation_mean_is_reduced():
    own_keys = {f"memory_rank_{n}": n for n in range(3)}
    for n, run in enumerate(job["unsynced"]):
        assert run.metrics == {"mean": 2.5, "sum": 3 + 2 * n, "train": n, **own_keys}
    (warning,) = job["unsynced"][0].warnings
    assert "[ddp-guard:unsynced-value] 'sum' is logged without sync_dist, is 3 on rank 0 but 7 on rank 2" in warning
    assert "Not repaired" in warning


@job
def steering():
    class Model(Base):
        def training_step(self, batch):
            self.log("last", 3.0 * rank() - self.current_epoch * (rank() > 0))  # flat on rank 0
            self.log("epoch_mean", float(rank()), on_step=False, on_epoch=True)
            return self.weight**2

        def on_train_epoch_end(self):
            self.log("local", 5.0 + rank())
            if not rank():
                self.log("score", float(self.current_epoch), rank_zero_only=True)

        def on_train_end(self):
            self.kept = self.trainer.optimizers[0].param_groups[0]["lr"], best.best_model_score.item()

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "last"}

    best = ModelCheckpoint("steering", monitor="score", mode="max")
    stoppers = [EarlyStopping(name, patience=9) for name in ("epoch_mean", "local")]
    return fit(Model(), max_epochs=3, callbacks=[best, *stoppers], enable_checkpointing=True)


def test_whatever_steers_has_one_value_on_every_rank():
    run = everywhere("steering")
    assert run.metrics == pytest.approx({"last": 3 - 4 / 3, "epoch_mean": 1, "local": 5, "score": 2})
    assert [each.kept for each in job["steering"]] == [(0.1, 2)] * 3
    assert run.codes == ["unsynced-value"]
    assert "'local'" in run.warnings[0] and "steers EarlyStopping" in run.warnings[0]


@job
def progress_bars():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.low, self.high = MeanMetric(), MeanMetric()

        def training_step(self, batch):
            self.low.update(1.0)
            self.high.update(100.0)
            self.log("low", self.low, on_step=False, on_epoch=True, prog_bar=True)
            self.log("rank", float(rank()), on_step=True, on_epoch=True, sync_dist=True, prog_bar=True)
            return self.weight**2

        def on_train_epoch_end(self):
            self.log("high", self.high.compute())

    def empty_on_rank_zero():
        return DataLoader(torch.arange(2.0 * rank()) + rank(), batch_size=2)

    options = {"enable_progress_bar": True, "use_distributed_sampler": False, "max_epochs": 2}
    options["num_sanity_val_steps"] = 2 if RECENT else 0  # an older Rich bar fails on a sanity check without a batch
    return [
        fit(Model(), empty_on_rank_zero(), callbacks=[bar()], **options) for bar in (TQDMProgressBar, RichProgressBar)
    ]


def test_a_progress_bar_swaps_nothing_even_if_rank_zero_has_a_loader_of_length_zero():
    expected = {"low": 1, "high": 100, "rank": 1, "rank_step": 1, "rank_epoch": 1, "mean": 17 / 6, "seen": 6}
    for runs in job["progress_bars"]:
        assert [run.metrics for run in runs] == [pytest.approx(expected)] * 2


@job
def stops():
    def stopping_in(hook):
        def stop(self, *_):
            self.trainer.should_stop = rank() == 2 or self.trainer.should_stop

        def on_train_end(self):
            self.kept = self.current_epoch

        model = type("Model", (Base,), {hook: stop, "on_train_end": on_train_end})()
        return fit(model, numbers(6), max_epochs=3, num_sanity_val_steps=0).kept

    return [stopping_in(hook) for hook in ("on_validation_batch_end", "on_validation_end", "on_train_epoch_end")]


def test_should_stop_on_one_rank_stops_all():
    assert job["stops"] == [[1, 1, 1]] * 3


@job
def batch_norm():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(1)

        def training_step(self, batch):
            return self.norm(batch[:, None] * self.weight).pow(2).mean()

        def validation_step(self, batch):
            torch.set_grad_enabled(gradients)  # with them on, DDP would broadcast its buffers in every step
            self.log("running", self.norm.running_mean[0], reduce_fx="max", sync_dist=True)

        def on_validation_end(self):
            self.kept = self.norm.running_mean.item()

    runs = []
    for gradients in (False, True):  # noqa: B007
        runs.append(fit(Model(), uneven(), max_epochs=2, val_check_interval=0.5))
    return runs


def test_every_rank_validates_with_rank_zeros_buffers_also_without_a_batch():
    for runs in zip(*job["batch_norm"], strict=True):
        assert len({run.kept for run in runs} | {runs[0].metrics["running"]}) == 1


@job
def own_group():
    class Model(Base):
        def validation_step(self, batch):
            self.log("theirs", batch.mean(), sync_dist=True, sync_dist_group=dist.group.WORLD)
            self.log("ours", batch.mean(), sync_dist=True)

        def on_validation_epoch_end(self):
            self.log("late", float(rank()), sync_dist=True, sync_dist_group=dist.group.WORLD)
            self.log("later", float(rank()), sync_dist=True)
            if not rank():
                self.kept = self.trainer.callback_metrics["late"].item()

    return validate(Model(), numbers(7))


def test_a_sync_dist_group_is_left_to_lightning_with_its_padding():
    run = everywhere("own_group")
    assert run.metrics == pytest.approx({"theirs": 22 / 9, "ours": 22 / 9, "late": 1, "later": 1})
    assert (run.kept, run.codes) == (1, ["duplicate-samples"])


@job
def caches():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.total, self.logged, self.kept = SumMetric(), SumMetric(), []
            self.outside = [SumMetric()]

        def validation_step(self, batch):
            for metric in (self.total, *self.outside):
                metric.update(batch)
            self.logged.update(batch)
            if not rank():
                self.log("logged", self.logged)

        def on_validation_epoch_end(self):
            self.kept.append((self.total.compute().item(), self.outside[0].compute().item()))

    return fit(Model(), uneven(), max_epochs=2, num_sanity_val_steps=0)


def test_a_rank_without_updates_neither_answers_from_its_cache_nor_keeps_what_others_reset():
    assert everywhere("caches").metrics == {"logged": 24}
    assert [run.kept for run in job["caches"]] == [[(24, 24), (48, 48)]] * 3


@job
def metric_on_one_rank():
    class Model(Base):
        def validation_step(self, batch):
            if rank() == 1:
                self.late = getattr(self, "late", SumMetric())
                self.late.update(batch)
                self.log("late", self.late)

    return validate(Model(), numbers(6))


def test_a_metric_that_some_ranks_lack_is_reported():
    run = everywhere("metric_on_one_rank")
    assert run.metrics == {"late": 5}
    assert "'late', logged as 'late', does not exist on ranks 0, 2" in run.warnings[0]


@job
def inference_mode():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.total = SumMetric()

        def validation_step(self, batch):
            self.kept = torch.is_inference_mode_enabled()
            self.total.update(batch)
            self.log("total", self.total)
            self.log("x", batch.mean(), on_step=True, sync_dist=True)

    from lightning.pytorch.loops import utilities

    with pytest.MonkeyPatch.context() as patch:  # Lightning uses inference mode on every backend but gloo
        patch.setattr(utilities, "_distributed_is_initialized", lambda: False)
        return validate(Model(), numbers(7))


def test_it_works_under_inference_mode():
    run = everywhere("inference_mode")
    assert (run.kept, run.metrics["total"], run.metrics["x_epoch"]) == (True, 21, 3)


@job
def by_the_clock():
    class Model(Base):
        def on_train_batch_end(self, *_):
            if rank() == 1 and self.global_step == 1:
                self.trainer._last_val_time -= 7200

    return fit(Model(), numbers(6), val_check_interval={"hours": 1}, num_sanity_val_steps=0) if RECENT else None


@pytest.mark.skipif(not RECENT, reason="val_check_interval takes a time from Lightning 2.6 on")
def test_ranks_whose_clocks_differ_validate_together():
    assert everywhere("by_the_clock").metrics == {"mean": 2.5, "seen": 6}
