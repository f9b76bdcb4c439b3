"""Sharded models give the one-process number on any shards, and train on as if nothing had happened."""

import random

import pytest
import torch
from lightning.pytorch import LightningModule
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import MeanMetric, SumMetric

from lightning_ddp_guard import GuardedModelParallel, ValSyncCheck, gather_all
from tests import sharded
from tests.harness import run_ranks, trainer
from tests.models import loader
from tests.sharded import kinds, on_ranks


class Shards(IterableDataset):
    """Data-parallel rank r streams the next `sizes[r]` numbers."""

    def __init__(self, run, sizes):
        self.run, self.sizes = run, sizes

    def __iter__(self):
        shard = self.run.strategy.distributed_sampler_kwargs["rank"]
        return iter(torch.arange(float(sum(self.sizes))).split(self.sizes)[shard])


class Counts(sharded.Blocks):
    def __init__(self):
        super().__init__()
        self.seen = SumMetric()

    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        self.seen.update(len(batch))
        self.log("seen", self.seen, batch_size=len(batch))
        self.log("total", batch.sum(), sync_dist=True, reduce_fx="sum")

    test_step = validation_step

    def predict_step(self, batch, index):
        return self.loss("predict", batch, index)


def draw(seed, shards):
    rng = random.Random(seed)
    sizes = [rng.choice((0, 1, 4, 7)) for _ in range(shards)]
    return sizes if any(sizes) else draw(seed + 100, shards)


def scores(kind, seeds):
    results = []
    for seed in seeds:
        check, model = ValSyncCheck(), Counts()
        run = trainer(strategy=sharded.strategy(kind), callbacks=[check])
        sizes = draw(seed, 2 if kind == "tensor" else 3)
        data = loader(sum(sizes) + 4, batch_size=2) if seed == 0 else DataLoader(Shards(run, sizes), batch_size=2)
        (values,) = (run.test if seed % 2 else run.validate)(model, data, verbose=False)
        unrepaired = [finding["code"] for finding in check.report["findings"] if not finding["repaired"]]
        results.append((sum(sizes) + 4 * (seed == 0), values, unrepaired))
    return results


@kinds
def test_any_shards_give_the_one_process_values(kind):
    """Seed 0 has the sampler's padding, and the others uneven streams."""
    for results in on_ranks(scores, kind, range(6), ranks=3).values:
        for size, values, unrepaired in results:
            data = torch.arange(float(size))
            loss = sharded.Blocks().loss("validation", data, 0).item()
            assert values == pytest.approx({"val_loss": loss, "seen": size, "total": data.sum().item()}, rel=1e-5)
            assert unrepaired == []


class Padded(sharded.Blocks):
    """Its step only logs, or needs two samples halfway through the blocks, or keeps its batch on the last rank."""

    def __init__(self, how):
        super().__init__()
        self.how, self.batches = how, []

    def on_train_batch_end(self, outputs, *_):
        self.losses.append(outputs["loss"].item())

    def check_size(self, _, inputs):
        assert self.how != "raises" or len(inputs[0]) == 2

    def validation_step(self, batch, index):
        if self.how == "keeps" and self.global_rank == self.trainer.world_size - 1:
            self.batches.append(batch)
        hook = self.blocks[1].register_forward_pre_hook(self.check_size)
        try:
            self.log("val_loss", self.loss("validation", batch, index), sync_dist=True, batch_size=len(batch))
        finally:
            hook.remove()
        self.log("seen", float(len(batch)), sync_dist=True, reduce_fx="sum")


def padded(kind):
    seen, losses = [], []
    for how, size in (("logs", 8), ("logs", 7), ("logs", 5), ("raises", 7), ("keeps", 7)):
        run = trainer(strategy=sharded.strategy(kind), callbacks=[ValSyncCheck()], max_epochs=2)
        run.fit(model := Padded(how), loader(8), loader(size, batch_size=2))
        seen.append(run.callback_metrics["seen"].item())
        losses.append(model.losses)
    return seen, losses


@kinds
@pytest.mark.slow
def test_the_padded_step_runs_again_while_the_others_serve_and_training_goes_on_unchanged(kind):
    for seen, losses in on_ranks(padded, kind).values:
        assert seen == [8, 7, 5, 8, 8]
        assert losses == [losses[0]] * 5


class Gathers(LightningModule):
    def configure_model(self):
        self.outputs = []

    def validation_step(self, batch):
        self.outputs.append(batch)

    def on_validation_epoch_end(self):
        mine = torch.cat(self.outputs)
        self.gathered = gather_all(mine).tolist(), gather_all(mine + 10 * self.global_rank).tolist()


def gathers():
    run = trainer(strategy=GuardedModelParallel(), callbacks=[ValSyncCheck()])
    run.validate(model := Gathers(), loader(2), verbose=False)
    return model.gathered


def test_gather_all_counts_tensor_parallel_ranks_once_only_where_their_parts_are_equal():
    assert run_ranks(gathers).values == [([0, 1], [0, 1, 10, 11])] * 2


class Unsplit(Counts):
    def configure_model(self):
        for block in self.blocks:
            fully_shard(block, mesh=self.device_mesh["tensor_parallel"])

    def val_dataloader(self):
        return DataLoader(torch.arange(5.0).split([3, 2])[self.global_rank])


def with_data_of_their_own():
    run = trainer(strategy=GuardedModelParallel(), callbacks=[ValSyncCheck()], use_distributed_sampler=False)
    return run.validate(Unsplit(), verbose=False)[0]


@pytest.mark.slow
def test_ranks_that_the_mesh_calls_tensor_parallel_all_count_if_their_data_differs():
    for values in run_ranks(with_data_of_their_own).values:
        assert (values["seen"], values["total"]) == (5, 10)


class ScoresSlices(LightningModule):
    """Both ranks count as many tokens. Only their loss, given in the way that ``shown`` names, may differ."""

    def __init__(self, shown):
        super().__init__()
        self.shown, self.mean, self.counted = shown, MeanMetric(), SumMetric()

    def configure_model(self):
        pass

    def validation_step(self, batch):
        loss = 1.0 if self.shown == "alike" else 1.0 + 2 * self.global_rank
        self.log("tokens", 4.0, sync_dist=True, reduce_fx="sum")
        self.log(f"memory_{self.global_rank}", float(self.global_rank))
        self.counted.update(4.0)
        if self.shown == "metric":
            self.mean.update(loss)
        elif self.shown != "epoch_end":
            per_step = self.shown == "row"
            self.log("loss", loss, sync_dist=True, on_step=per_step, on_epoch=not per_step)

    def on_validation_epoch_end(self):
        if self.shown == "epoch_end":
            self.log("loss", 1.0 + 2 * self.global_rank, sync_dist=True)
        else:
            self.log("counted", self.counted.compute())
        if self.shown == "metric":
            self.log("loss", self.mean.compute())


def scores_slices():
    results = {}
    for shown in ("alike", "step", "row", "metric", "epoch_end"):
        run = trainer(strategy=GuardedModelParallel(), callbacks=[ValSyncCheck()], num_nodes=1)
        (values,) = run.validate(ScoresSlices(shown), loader(4, batch_size=2), verbose=False)
        results[shown] = values["tokens"], values.get("counted"), run.logged_metrics["loss"].item()
    return results


def test_tensor_parallel_ranks_count_once_only_if_they_agree_in_everything():
    expected = {"alike": (8, 8, 1), "epoch_end": (16, None, 2)} | dict.fromkeys(("step", "row", "metric"), (16, 16, 2))
    assert run_ranks(scores_slices).values == [expected] * 2


class Predicts(Counts):
    def predict_dataloader(self):
        sizes = [3, 0]
        mine = list(Shards(self.trainer, sizes))
        return DataLoader(mine if self.has_length else Shards(self.trainer, sizes))


def predicts(kind):
    results = []
    for has_length in (False, True):
        Predicts.has_length = has_length
        run = trainer(strategy=sharded.strategy(kind), callbacks=[ValSyncCheck()], use_distributed_sampler=False)
        results.append(run.predict(Predicts()))
    return [list(map(float, predictions)) for predictions in results]


@kinds
@pytest.mark.slow
def test_predict_runs_with_a_rank_that_has_no_batch(kind):
    alone = [sharded.Blocks().loss("predict", batch, 0).item() for batch in loader(3)]
    first, *_, last = on_ranks(predicts, kind).values
    assert first == [pytest.approx(alone, rel=1e-5)] * 2
    assert last == [[], []]


def trains(kind):
    losses = []
    for sizes in ([3, 3], [6, 0], [1, 5]):
        run = trainer(strategy=sharded.strategy(kind), callbacks=[ValSyncCheck()], max_epochs=3)
        run.fit(sharded.Blocks(), loader(8), DataLoader(Shards(run, sizes), batch_size=2))
        losses.append(run.callback_metrics["val_loss"].item())
    return losses


@kinds
@pytest.mark.slow
def test_training_goes_on_as_after_even_shards(kind):
    for even, *uneven in on_ranks(trains, kind).values:
        assert uneven == pytest.approx([even] * 2, rel=1e-5)
