"""With no `batch_size_fn`, gradients are the mean over the ranks that gave a loss, whatever the script does to them."""

import itertools
import time

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule
from lightning.pytorch.strategies import SingleDeviceStrategy

from lightning_ddp_guard import GuardedDDP
from lightning_ddp_guard.compat.lightning.hooks import overrides
from tests.harness import run_ranks, trainer
from tests.training.jobs import BATCH, Net, fit, loader_of, own_stream, samples_of

SAMPLES, SKIPS = (12, 6, 10), ((2, 1), (0, 4))  # a skip is a rank and a batch


class Plain(Net):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def training_step(self, batch, index):
        return None if (self.global_rank, index) in SKIPS and self.trainer.world_size > 1 else self.loss(batch)

    def on_after_backward(self):
        self.sizes.append(self.net[0].weight.grad.norm().item())


class KeepsGradients(Plain):
    def optimizer_zero_grad(self, epoch, index, optimizer):
        if index % 3 == 0:
            optimizer.zero_grad()


class ClipsInBackward(Plain):
    def backward(self, loss):
        loss.backward()
        torch.nn.utils.clip_grad_value_(self.parameters(), 0.1)


class ClipsInDDP(Plain):
    def on_train_start(self):
        def average_and_clip(_, bucket):
            averaging = dist.all_reduce(bucket.buffer().div_(dist.get_world_size()), async_op=True)
            return averaging.get_future().then(lambda done: done.value()[0].clamp_(-0.1, 0.1))

        self.trainer.strategy.model.register_comm_hook(None, average_and_clip)


def on_ranks():
    models = Plain(), KeepsGradients(), ClipsInBackward(), ClipsInDDP()
    for model in models:
        fit(model, own_stream(*SAMPLES), strategy=GuardedDDP(), limit_val_batches=0)
    return [model.weights() + model.sizes for model in models]


def on_one_process():
    shards = [samples_of(rank, count).split(BATCH) for rank, count in enumerate(SAMPLES)]
    batches = [
        torch.cat([batch for rank, batch in enumerate(step) if batch is not None and (rank, index) not in SKIPS])
        for index, step in enumerate(itertools.zip_longest(*shards))
    ]
    models = Plain(), KeepsGradients(), ClipsInBackward(), ClipsInBackward()
    for model in models:
        run = trainer(strategy=SingleDeviceStrategy(), devices=1, num_nodes=1, limit_val_batches=0)
        run.fit(model, loader_of("stream", batches, None))
    return [model.weights() + model.sizes for model in models]


def test_the_weights_and_the_gradients_that_hooks_see_are_those_of_one_process():
    (expected,) = run_ranks(on_one_process, ranks=1).values
    for results in run_ranks(on_ranks, ranks=3).values:
        assert results == [pytest.approx(each, abs=2e-6) for each in expected]


def overtakes():
    """Rank 1 ends its fourth forward only once rank 0 is in that step's backward."""
    store = dist.FileStore("overtaking", 2)

    class Waits(Net):
        def training_step(self, batch, index):
            loss = self.loss(batch)
            if index == 3 and self.global_rank == 0:
                loss.register_hook(lambda _: store.set("in backward", ""))
            deadline = time.monotonic() + 20
            while index == 3 and self.global_rank == 1 and not store.check(["in backward"]):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            return loss

    run, _ = fit(Waits(), own_stream(10, 10), strategy=GuardedDDP(), limit_val_batches=0)
    return run.global_step


def test_a_plain_backward_does_not_wait_for_the_other_ranks_forward():
    assert run_ranks(overtakes).values == [5, 5]


def test_a_hook_is_the_users_even_in_a_module_that_is_named_like_lightnings():
    data = type("Data", (LightningDataModule,), {"__module__": "mine.core.datamodule", "load_state_dict": print})()
    assert overrides(data, "load_state_dict")
    assert not overrides(data, "state_dict")
    assert not overrides(Plain(), "backward")
