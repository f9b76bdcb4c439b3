"""Every tensor that the guard makes or returns is on the right device, shown on a stand-in for a GPU."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.accelerators import CPUAccelerator
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, Metric, SumMetric

from lightning_ddp_guard import GuardedDDP, ValSyncCheck, gather_all
from lightning_ddp_guard.compat.torch.devices import on_host
from lightning_ddp_guard.syncing import exchange
from lightning_ddp_guard.training.step_exchange import StepExchange
from tests import toy_device
from tests.harness import run_ranks, trainer
from tests.models import Shards, loader

PIECE = 1 << 16


def gathers():
    dist.init_process_group("gloo")
    device, rank = toy_device.install(), dist.get_rank()
    with pytest.raises(RuntimeError, match="no backend for a tensor on the CPU"):
        dist.all_reduce(torch.ones(1))
    mine = torch.arange(1.0 + rank)
    joined = gather_all({"there": mine.to(device), "here": mine, "listed": [mine.to(device)]}, interleave=True)
    placed = [(each.device.type, each.tolist()) for each in (joined["there"], joined["here"], *joined["listed"])]

    exchange._PIECE_BYTES, size = PIECE, 20 * PIECE
    assert gather_all(torch.arange(size + rank)).sum() == size * size
    return placed, toy_device.Memory.peak


def test_gather_all_returns_each_tensor_where_it_was_and_stages_it_in_bounded_pieces():
    for placed, peak in run_ranks(gathers).values:
        assert placed == [("toy", [0, 0, 1]), ("cpu", [0, 0, 1]), ("toy", [0]), ("toy", [0, 1])]
        assert PIECE < peak < 6 * PIECE  # of 320 pieces. gloo's two threads may each still hold one


class ToyAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [torch.device("toy:0")] * devices


class Scores(LightningModule):
    def __init__(self):
        super().__init__()
        self.total, self.seen = SumMetric(), CatMetric()

    def validation_step(self, batch):
        self.total.update(batch)
        self.seen.update(batch)
        self.log("mean", batch.mean(), sync_dist=True, on_step=True)
        self.log("total", self.total)
        if self.global_rank == 1:
            self.log("only_on_one", batch.max(), sync_dist=True, reduce_fx="max")

    def on_validation_epoch_end(self):
        values = {**self.trainer.callback_metrics, "seen": self.seen.compute().sum()}
        self.result = {name: (value.device.type, value.item()) for name, value in values.items()}


def validates():
    dist.init_process_group("gloo")
    toy_device.install()
    model, strategy = Scores(), GuardedDDP(process_group_backend="gloo")
    run = trainer(accelerator=ToyAccelerator(), strategy=strategy, callbacks=[ValSyncCheck(padding="drop")])
    run.validate(model, loader(7, batch_size=2), verbose=False)
    return model.result


def test_repaired_values_and_metrics_are_on_the_ranks_device():
    for result in run_ranks(validates).values:
        expected = {"mean_epoch": 3, "total": 21, "only_on_one": 5, "seen": 21}
        assert {name: result[name] for name in expected} == {name: ("toy", n) for name, n in expected.items()}


class Kept(Metric):
    """The mean of a list state, by a count in a tensor state."""

    def __init__(self):
        super().__init__(compute_on_cpu=True)
        self.add_state("values", [], dist_reduce_fx="cat")
        self.add_state("negatives", [], dist_reduce_fx="cat")  # stays empty on every rank
        self.add_state("count", torch.zeros(1), dist_reduce_fx="sum")

    def update(self, batch):
        self.values.append(batch)
        self.count += len(batch)

    def compute(self):
        return torch.cat([self.values, self.negatives]).sum() / self.count


class KeptOnHost(Kept):
    def compute(self):
        return torch.cat([self.values, self.negatives]).sum() / self.count.cpu()


class ScoresOnCpu(LightningModule):
    """From its second call on, self.log moves a metric's lists back to the device, so the ranks' differ in place."""

    def __init__(self):
        super().__init__()
        self.logged, self.own = Kept(), KeptOnHost()

    def validation_step(self, batch):
        self.logged.update(batch)
        self.own.update(batch)
        self.log("logged", self.logged)

    def on_validation_epoch_end(self):
        self.computed = self.own.compute()
        self.log("computed", self.computed, sync_dist=True)  # a CPU tensor, which the backend would refuse


def validates_on_cpu(data):
    dist.init_process_group("gloo")
    toy_device.install()
    model, strategy = ScoresOnCpu(), GuardedDDP(process_group_backend="gloo")
    run = trainer(accelerator=ToyAccelerator(), strategy=strategy, callbacks=[ValSyncCheck()])
    (scores,) = run.validate(model, DataLoader(data, batch_size=2), verbose=False)
    return scores, model.computed.device.type, model.computed.item()


@pytest.mark.parametrize(
    ("data", "mean"), [(torch.arange(7.0), 3), (Shards(3, 0, 2), 0.8)], ids=["padded", "a rank with no batch"]
)
def test_metrics_that_compute_on_the_cpu_give_the_value_of_one_process(data, mean):
    mean = pytest.approx(mean)
    assert run_ranks(validates_on_cpu, data, ranks=3).values == [({"logged": mean, "computed": mean}, "cpu", mean)] * 3


def exchanges_a_step():
    dist.init_process_group("gloo")
    device, rank = toy_device.install(), dist.get_rank()
    step_exchange = StepExchange("a step", device, [1 + 2 * rank], [torch.tensor(5.0).to(device), torch.tensor(7.0)])
    scale = step_exchange.against_the_mean(0)
    return step_exchange.read().rows.tolist(), scale.device.type, scale.item()


def test_the_tally_is_made_on_the_ranks_device_and_scales_the_loss_there():
    table = [[1, 5, 7], [3, 5, 7]]
    assert run_ranks(exchanges_a_step).values == [(table, "toy", 0.5), (table, "toy", 1.5)]


def moves_a_checkpoint():
    device = toy_device.install()
    state = torch.nn.Linear(1, 1).state_dict()
    state["weight"] = state["tied"] = state["weight"].to(device)
    moved = on_host({"state_dict": state, "optimizer_states": [{0: (torch.ones(1).to(device),)}], "epoch": 3})
    weights = moved["state_dict"]
    assert (weights["weight"].device.type, moved["optimizer_states"][0][0][0].device.type) == ("cpu", "cpu")
    return weights["weight"] is weights["tied"], weights._metadata == state._metadata, state["tied"].device.type


def test_a_rescue_copies_to_the_host_and_leaves_the_model_where_it_is():
    assert run_ranks(moves_a_checkpoint, ranks=1).values == [(True, True, "toy")]
