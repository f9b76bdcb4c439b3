"""With `batch_size_fn`, a loss that is a mean over tokens gives the weights of one process."""

import itertools

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck
from tests import sharded
from tests.harness import run_ranks, trainer
from tests.training.jobs import Net, Stream, fit, own_stream
from tests.training.test_steps import Manual

EVEN = [[3, 1, 7, 2, 5], [1, 6, 2, 2, 9]]  # each rank's tokens in each batch
UNEVEN = [[3, 0], [1, 6, 2, 0, 9]]


def batches_of(rank, counts):
    """A token is a positive number, and padding is zero."""
    return [(torch.arange(9.0) / 8 + 1 + rank + n) * (torch.arange(9) < count) for n, count in enumerate(counts)]


class Tokens(sharded.Blocks):
    def __init__(self):
        super().__init__(blocks=2)
        self.norms = []

    def loss(self, stage, batch, index):
        errors = (self.blocks(batch[:, None].repeat(1, self.width)) - batch[:, None].sin()).square().mean(1)
        return (errors * (batch > 0)).sum() / (batch > 0).sum()

    def on_after_backward(self):
        if not self.trainer.fit_loop._should_accumulate():
            self.norms.append(whole(self.blocks[0][0].weight.grad).norm().item())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)  # Adam would hide a wrong scale

    def numbers(self):
        return [*torch.cat([whole(each).flatten() for each in self.parameters()]).tolist(), *self.norms]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def in_plain_torch(counts, accumulate):
    """Each step's batch is those of all ranks and of the whole accumulation, joined."""
    model = Tokens()
    steps = list(itertools.zip_longest(*itertools.starmap(batches_of, enumerate(counts)), fillvalue=torch.zeros(0)))
    optimizer = model.configure_optimizers()
    for start in range(0, len(steps), accumulate):
        optimizer.zero_grad()
        model.loss("train", torch.cat(sum(steps[start : start + accumulate], ())), 0).backward()
        model.norms.append(model.blocks[0][0].weight.grad.norm().item())
        optimizer.step()
    return model.numbers()


def weighted(strategy, counts, accumulate, **options):
    model, check = Tokens(), TrainSyncCheck(strict=True, batch_size_fn=lambda batch: (batch > 0).sum())
    rank = dist.get_rank() if len(counts) > 1 else 0
    run = trainer(strategy=strategy, callbacks=[check], accumulate_grad_batches=accumulate, **options)
    run.fit(model, DataLoader(Stream(batches_of(rank, counts[rank])), None))
    return model.numbers(), in_plain_torch(counts, accumulate)


def every_way():
    dist.init_process_group("gloo")
    return {
        "ranks": weighted(GuardedDDP(), EVEN, 1),
        "accumulated": weighted(GuardedDDP(gradient_as_bucket_view=True), EVEN, 3),
        "idle and empty": weighted(GuardedDDP(), UNEVEN, 2),
        "one device": weighted(SingleDeviceStrategy(), EVEN[:1], 3, devices=1),
        "fsdp2": weighted(sharded.strategy("fsdp2"), EVEN, 1),
        "fsdp2, accumulated": weighted(sharded.strategy("fsdp2"), EVEN, 3),
    }


def test_the_weights_and_the_gradients_that_hooks_see_are_those_of_one_process():
    for results in run_ranks(every_way).values:
        for name, (numbers, expected) in results.items():
            assert numbers == pytest.approx(expected, abs=2e-6), name


def bad_counts():
    def on_rank_one(bad):
        return lambda batch: bad() if batch[0] == 1.25 else len(batch)

    errors = []
    functions = [on_rank_one(bad) for bad in (lambda: {}["labels"], lambda: None, lambda: torch.ones(2), lambda: -1)]
    for model, function in [*((Net(), function) for function in functions), (Manual(), len)]:
        with pytest.raises(ValueError, match="batch_size_fn") as raised:
            fit(model, own_stream(6, 6), TrainSyncCheck(batch_size_fn=function), strategy="ddp")
        errors.append(str(raised.value))
    return errors


def test_a_function_that_gives_no_count_stops_every_rank_with_one_error():
    errors, others = run_ranks(bad_counts).values
    assert errors == others
    assert "raised KeyError('labels') on rank 1, in batch 1 of epoch 0" in errors[0]
    for error, words in zip(errors[1:], ("None", "tensor([1., 1.])", "returned -1", "manual"), strict=True):
        assert words in error
