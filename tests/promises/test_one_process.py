"""However the data falls on the ranks, the result is that of one process."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule, seed_everything
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import CatMetric
from torchmetrics.classification import BinaryAUROC

from lightning_ddp_guard import TrainSyncCheck, ValSyncCheck, gather_all
from lightning_ddp_guard.training.step_exchange import StepExchange
from lightning_ddp_guard.training.stopwatch import Moment, Stopwatch
from tests.harness import BACKENDS, own_device, run_ranks, trainer
from tests.models import Scripted, Shards, loader
from tests.promises.jobs import Classifier, samples


def validates():
    seed_everything(0)
    model, data = Classifier().eval(), samples(17)
    logits, loss = model.score(data.dataset.tensors, None)
    accuracy = (logits.argmax(1) == data.dataset.tensors[1]).float().mean()
    (scores,) = trainer(callbacks=[ValSyncCheck()]).validate(model, data, verbose=False)
    return scores, {"val_accuracy": accuracy.item(), "val_loss": loss.item()}


def test_validation_gives_the_scores_of_one_process(device):
    for scores, alone in run_ranks(validates, device=device).values:
        assert scores == pytest.approx(alone, rel=1e-5)


def under_inference_mode():
    def step(module, batch, index):
        module.seen.update(batch)
        module.log("mean", batch.mean(), sync_dist=True)
        module.outputs.append(batch)

    def end(module):
        module.result = torch.is_inference_mode_enabled(), module.seen.compute().sum().item()
        joined = gather_all(torch.cat(module.outputs), interleave=True)
        module.result += (joined.device.type, joined.tolist())

    model = Scripted(validation_step=step, on_validation_epoch_end=end)
    model.seen, model.outputs = CatMetric(), []
    run = trainer(callbacks=[ValSyncCheck(padding="drop")])
    # Lightning picks inference_mode for every backend but gloo.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False)
        (scores,) = run.validate(model, loader(7, batch_size=2), verbose=False)
    return (*model.result, scores["mean"])


def test_metrics_and_gather_all_are_exact_under_inference_mode(device):
    assert run_ranks(under_inference_mode, device=device).values[0] == (True, 21.0, device, [0, 1, 2, 3, 4, 5, 6], 3.0)


class Ranks(LightningModule):
    def __init__(self):
        super().__init__()
        self.logged, self.own = BinaryAUROC(compute_on_cpu=True), BinaryAUROC(compute_on_cpu=True)

    def validation_step(self, batch):
        self.logged.update(*batch)
        self.own.update(*batch)
        self.log("auroc", self.logged)

    def on_validation_epoch_end(self):
        self.computed = self.own.compute().item()


def computes_on_the_cpu():
    """Rank 0 has two batches and rank 1 has one. Of the six pairs of a positive and a negative, four are in order."""
    model, data = Ranks(), TensorDataset(torch.tensor([0.2, 0.1, 0.9, 0.5, 0.6]), torch.tensor([1, 0, 1, 1, 0]))
    (scores,) = trainer(callbacks=[ValSyncCheck()]).validate(model, DataLoader(data, batch_size=2), verbose=False)
    return scores["auroc"], model.computed


def test_a_metric_with_compute_on_cpu_gives_the_value_of_one_process(device):
    assert run_ranks(computes_on_the_cpu, device=device).values == [pytest.approx((4 / 6, 4 / 6))] * 2


def trains_unevenly(lengths, precision):
    model = Scripted(optimizer=torch.optim.SGD)
    run = trainer(precision=precision, callbacks=[TrainSyncCheck()])
    run.fit(model, DataLoader(Shards(*lengths), 2))
    return run.global_step, torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def test_uneven_training_gives_the_weights_of_one_process(device):
    alone = Scripted(optimizer=torch.optim.SGD)
    (optimizer,), _ = alone.configure_optimizers()
    for batch in ([0.0, 1, 0, 1], [2.0, 3, 2, 3], [4.0, 5], [6.0, 7]):
        optimizer.zero_grad()
        alone.training_step(torch.tensor(batch), 0).backward()
        optimizer.step()
    weights = pytest.approx(torch.nn.utils.parameters_to_vector(alone.parameters()).tolist(), abs=1e-5)
    assert run_ranks(trains_unevenly, (4, 8), "32-true", device=device).values == [(4, weights)] * 2


def test_uneven_training_in_mixed_precision_leaves_the_ranks_alike(device):
    first, second = run_ranks(trains_unevenly, (3, 8), "16-mixed", device=device).values
    assert first == second == (4, first[1])


def times_and_tallies():
    device = own_device()
    dist.init_process_group(BACKENDS[device.type])
    watch, ones = Stopwatch(device), torch.ones(256, 256, device=device)
    for _ in range(4):
        watch.start_step()
        watch.mark(Moment.FORWARD)
        step_exchange = StepExchange("a step", device, [1.0], [(ones @ ones).mean()])
        watch.mark(Moment.FORWARD_END)
        watch.mark(Moment.END)
        table = step_exchange.read().rows
    return table[0].tolist(), step_exchange.against_the_mean(0).item(), watch.timings().forward > 0


def test_the_tally_and_timings_of_a_step_are_read_late(device):
    assert run_ranks(times_and_tallies, device=device).values[0] == ([1, 256], 1, True)
