"""Non-finite losses, slow ranks and repeated data, on real ranks."""

import json
import os
import random
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck
from lightning_ddp_guard.monitor.guard import Guard
from tests import sharded
from tests.cli.reports import ddp_guard
from tests.harness import run_ranks
from tests.training.jobs import Net, Stream, fit, own_stream


class Divides(Net):
    def loss(self, batch):
        return super().loss(batch) / (batch != 13).min()


class TwoLosses(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for turn in range(2):
            self.manual_backward(self.loss(batch) * (torch.nan if (index, turn, self.global_rank) == (1, 0, 1) else 1))
            self.optimizers().step()


def bad_losses():
    dist.init_process_group("gloo")
    samples, said = torch.arange(24.0), {}
    for workers in (0, 1):
        loader = DataLoader(samples, 2, sampler=DistributedSampler(samples, shuffle=False), num_workers=workers)
        said[workers] = fit(Divides(), loader)[1]
    batches = iter(samples.long()[dist.get_rank() :: 2].view(-1, 2).tolist())  # with no length, Lightning reads ahead
    said["no length"] = fit(Divides(), DataLoader(samples, batch_sampler=batches))[1]
    said["manual"] = fit(TwoLosses(), own_stream(8, 8))[1]
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
    said["overflow"] = fit(Net(), own_stream(8, 8), plugins=[MixedPrecision("16-mixed", "cpu", scaler)])[1]
    return said, scaler.get_scale()


def test_the_first_non_finite_loss_is_named_with_its_samples_and_a_scalers_overflow_is_not():
    said, scale = run_ranks(bad_losses).values[0]
    for workers in (0, 1, "no length"):
        assert said[workers].count("[ddp-guard:non-finite-loss] The loss of rank 1 was inf in batch 3 of epoch 0") == 1
        assert ": samples 13, 15\n" in said[workers]
    assert "The loss of rank 1 was nan in batch 1" in said["manual"]
    assert (said["overflow"], scale) == ("", 2.0**26)


def strictly():
    dist.init_process_group("gloo")
    loader = DataLoader(torch.arange(24.0)[dist.get_rank() :: 2], 2)
    fit(Divides(), loader, TrainSyncCheck(strict=True), strategy=GuardedDDP(rescue=True))


def test_strict_stops_before_the_loss_reaches_the_weights(tmp_path):
    outcome = run_ranks(strictly, folder=tmp_path)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("finding", [1]), outcome.output
    rescue = torch.load(next(tmp_path.glob("reports/*/rescue.ckpt")))
    assert rescue["global_step"] == 3
    assert all(value.isfinite().all() for value in rescue["state_dict"].values())


def repeated_data():
    dist.init_process_group("gloo")
    rank, samples = dist.get_rank(), torch.arange(200.0) / 100

    def shuffled(seed):
        return samples[torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed))]

    def shared_out(dataset):
        return DataLoader(dataset, 20, sampler=DistributedSampler(dataset))

    loaders = {
        "whole": DataLoader(Stream(samples), 20),
        "workers": DataLoader(Stream(samples[rank::2]), 20, num_workers=2),
        "own shuffle": DataLoader(Stream(shuffled(rank)[rank::2]), 20),
        "own order": shared_out(shuffled(rank)),
        "other size": shared_out(samples[: 200 - rank]),
        "one shuffle": DataLoader(Stream(shuffled(0)[rank::2]), 20),
        "few values": DataLoader(Stream(torch.tensor(random.Random(rank).choices(range(5), k=100)).float()), 20),
        "shared out": shared_out(samples),
    }
    return {name: fit(Net(), loader)[1] for name, loader in loaders.items()}


def test_the_training_data_is_audited():
    said = run_ranks(repeated_data).values[0]
    assert "[ddp-guard:duplicate-samples] In training, ranks 0-1 read the same data" in said["whole"]
    assert "the 2 DataLoader workers read the same data" in said["workers"]
    assert "with one seed" in said["own shuffle"]
    assert all(said[name].startswith("[ddp-guard:datasets-differ]") for name in ("own order", "other size"))
    assert [said[name] for name in ("one shuffle", "few values", "shared out")] == [""] * 3


class Delayed(Net):
    """Its buffers are broadcast in each forward, so that ranks wait there too."""

    def __init__(self, where):
        super().__init__()
        self.where = where
        self.register_buffer("constant", torch.ones(1))

    def delay(self, where, rank):
        if (where, rank) == (self.where, self.global_rank):
            time.sleep(0.1)

    def training_step(self, batch, index):
        self.delay("step", 1)
        self.delay("moving", index % 2)
        return self.loss(batch)

    def on_train_batch_end(self, *_):
        self.delay("logging", 0)

    def on_train_epoch_end(self):
        if self.global_rank == 0:
            (snapshot,) = Path(os.environ["DDP_GUARD_REPORT_DIR"]).glob("*/status-0.json")
            self.status = json.loads(ddp_guard("status", snapshot.parent, "--json").stdout)


def delayed(where):
    model, loader = Delayed(where), own_stream(280, 280)
    loader.collate_fn = lambda samples: model.delay("data", 1) or torch.stack(samples)
    return fit(model, loader, TrainSyncCheck(ignore="duplicate-samples"))[1], getattr(model, "status", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "doing"), [("data", "loading data"), ("step", "computing"), ("moving", None), ("logging", None)]
)
def test_a_slow_rank_is_named_and_a_moving_one_or_rank_zeros_logging_is_not(where, doing):
    said, status = run_ranks(delayed, where, nodes=2).values[0]
    assert status["ranks"][0]["facts"]["pace"]["step"] > status["ranks"][0]["facts"]["pace"]["data"] > 0
    if doing:
        assert said.count(f"[ddp-guard:slow-rank] rank 1, on node1, holds the others back by {doing}") == 1
    else:
        assert said == ""


class Lags(sharded.Blocks):
    """Rank 1 is late to the collectives of its step, or in batch `stuck_in` never comes to them."""

    def __init__(self, kind, stuck_in=None):
        super().__init__()
        self.automatic_optimization, self.gathers, self.stuck_in = kind != "manual", kind == "gather", stuck_in

    def training_step(self, batch, index):
        time.sleep(self.global_rank * (600 if index == self.stuck_in else 0.2))
        loss = super().training_step(batch, index)
        if self.gathers:
            self.all_gather(loss.detach())
        if self.automatic_optimization:
            return loss
        return self.manual_backward(loss)

    def on_train_end(self):
        self.pace = Guard.current().facts.pace


def lags(kind):
    model = Lags(kind)
    fit(model, own_stream(20, 20), strategy=sharded.strategy(kind) if kind == "fsdp2" else GuardedDDP())
    return model.pace


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["manual", "gather", "fsdp2"])
def test_a_wait_inside_the_step_is_not_the_waiting_ranks_own_time(kind):
    waiting, slow = run_ranks(lags, kind).values
    assert waiting.compute < waiting.step - 0.1
    assert slow.compute >= 0.2


def is_stuck_while_timed():
    fit(Lags("gather", stuck_in=2), own_stream(20, 20), strategy=GuardedDDP(stage_timeouts={"train": 3}))


@pytest.mark.slow
def test_a_rank_in_a_timed_wait_is_still_seen_to_wait():
    incident = run_ranks(is_stuck_while_timed).incident
    assert (incident["culprits"], incident["ranks"][0]["status"]) == ([1], "waiting")
