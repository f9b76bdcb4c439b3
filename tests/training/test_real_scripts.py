"""Steps that do more than return a loss, and Lightning's own tools, on even and uneven data."""

import itertools

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ThroughputMonitor
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck
from tests.harness import run_ranks, trainer
from tests.training.jobs import Net, Rows, Stream, fit, own_stream, samples_of


def alone(**options):
    return trainer(strategy=SingleDeviceStrategy(), devices=1, **options)


def joined(*samples):
    steps = itertools.zip_longest(*(samples_of(rank, count).split(2) for rank, count in enumerate(samples)))
    return DataLoader(Stream([torch.cat([each for each in step if each is not None]) for step in steps]), None)


class Reads(Net):
    """The `readers` read a synced value from batch `start` on, and all ranks may then gather."""

    def __init__(self, readers, start=0, gathers=False):
        super().__init__()
        self.readers, self.start, self.gathers, self.read = readers, start, gathers, []

    def look(self, key):
        if self.global_rank in self.readers and self.global_step >= self.start:
            self.read.append(self.trainer.callback_metrics[key].item())

    def training_step(self, batch):
        self.log("total", batch.sum(), reduce_fx="sum", sync_dist=True)
        self.look("total")
        self.log("largest", batch.max(), reduce_fx="max", sync_dist=True)
        self.look("largest")
        if self.gathers:
            self.all_gather(batch)
        return self.loss(batch)

    def on_before_optimizer_step(self, optimizer):
        self.look("total")


class Distils(Net):
    """Its step moves a teacher, clamps the student, and sets the optimizer."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Parameter(torch.zeros(4), requires_grad=False)

    def training_step(self, batch):
        self.trainer.optimizers[0].param_groups[0].update(
            lr=0.1 / (1 + self.global_step), momentum=self.global_step / 10
        )
        self.net[0].weight.data.clamp_(-0.5, 0.5)
        self.teacher.data.lerp_(self.net[0].bias.data, 0.5)
        return self.loss(batch) + (self.net[0].bias - self.teacher).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


class Counts(Net):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return None if batch is None else batch[:, None]

    def on_train_batch_start(self, batch, index):
        self.seen.append(len(batch))


class AsksForLast(Net):
    def training_step(self, batch):
        self.seen.append(self.trainer.is_last_batch)
        return self.loss(batch)


class Forgets(Net):
    def training_step(self, batch):
        self.loss(batch)


def reads():
    results = []
    for options in [((0, 1),), ((0,),), ((1,), 2), ((0,), 2, True)]:
        stock, checked = Reads(*options), Reads(*options)
        trainer(strategy=DDPStrategy()).fit(stock, own_stream(8, 8))
        fit(checked, own_stream(8, 8))
        results.append((checked.read, stock.read))
    uneven, expected = Reads((0, 1)), Reads((0,))
    fit(uneven, own_stream(8, 4))
    alone().fit(expected, joined(8, 4))
    return [*results, (uneven.read[:6], expected.read[:6]), (uneven.weights(), expected.weights())]


def teacher():
    model, expected = Distils(), Distils()
    fit(model, own_stream(2, 8), max_epochs=2)
    alone(max_epochs=2).fit(expected, joined(2, 8))
    return model.weights(), expected.weights()


def none_on_all_ranks():
    results = []
    for accumulate, checks in itertools.product((1, 2), ([], [TrainSyncCheck()])):
        model, loader = Counts(), own_stream(10, 10, kind="list")
        loader.collate_fn = lambda samples: None if samples[0] % 1 == 0.5 else torch.stack(samples)
        run = trainer(callbacks=checks, accumulate_grad_batches=accumulate, use_distributed_sampler=False, max_epochs=2)
        run.fit(model, loader)
        results.append((model.weights(), model.seen, run.global_step))
    return results


def last_batch():
    fit(model := AsksForLast(), own_stream(4, 8))
    return model.seen


def throughput():
    monitor, logger, model = ThroughputMonitor(len, window_size=2), Rows(), Net()
    model.flops_per_batch = 1
    run, _ = fit(model, own_stream(4, 8), callbacks=[monitor], logger=logger, log_every_n_steps=1)
    return run.global_step, [row["train/samples"] for row in logger.rows if "train/samples" in row]


def searches():
    results = []
    for run, loader in (
        (trainer(strategy=GuardedDDP(), callbacks=[TrainSyncCheck(strict=True)]), own_stream(4, 8)),
        (alone(default_root_dir=f"alone{dist.get_rank()}"), joined(4, 8)),
    ):
        found = Tuner(run).lr_find(model := Net(), loader, min_lr=1e-3, max_lr=0.1, num_training=6, update_attr=False)
        run.fit(model, loader)
        results.append([len(found.results["lr"]), *found.results["lr"], run.global_step, *model.weights()])
    return results


def scripts():
    dist.init_process_group("gloo")
    return {job.__name__: job() for job in (reads, teacher, none_on_all_ranks, last_batch, throughput, searches)}


@pytest.fixture(scope="module")
def results():
    """By job, what each rank returned."""
    ranks = run_ranks(scripts).values
    return {name: [theirs[name] for theirs in ranks] for name in ranks[0]}


def test_a_value_is_synced_before_a_step_or_a_hook_reads_it_on_any_ranks(results):
    assert results["reads"][0][0][0][:3] == [2.25, 1.125, 2.25]
    for ours, expected in itertools.chain(*results["reads"]):
        assert ours == pytest.approx(expected, abs=1e-6)


def test_an_idle_rank_catches_up_on_what_the_steps_changed(results):
    (first, expected), (second, _) = results["teacher"]
    assert first == second == pytest.approx(expected, abs=1e-6)


def test_a_batch_that_is_none_on_all_ranks_is_passed_over_as_lightning_does(results):
    for runs in results["none_on_all_ranks"]:
        assert runs[1::2] == runs[::2]
        assert runs[1][2] == 8


def test_a_step_that_asks_is_told_of_the_epochs_last_batch_and_not_of_its_ranks(results):
    assert results["last_batch"] == [[False, False], [False, False, False, True]]


def test_the_throughput_monitor_counts_the_batches_that_rank_zero_had(results):
    assert results["throughput"][0] == (4, [2, 4])


def test_lr_find_and_the_fit_after_it_take_the_steps_of_one_process(results):
    for ours, expected in results["searches"]:
        assert ours == pytest.approx(expected, abs=1e-6)


def forgets():
    fit(Forgets(), own_stream(4, 6))


def test_an_epoch_in_which_no_step_gave_a_loss_stops_every_rank():
    outcome = run_ranks(forgets)
    assert "returned None on every rank, for every batch of epoch 0" in outcome.incident["summary"], outcome.output
    assert all(outcome.codes)
