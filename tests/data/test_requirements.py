"""Reading the user's code for signs that it needs the padding."""

import functools

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only
from torch import nn
from torch.distributed import all_reduce as total_over_ranks
from torchmetrics import SumMetric

from lightning_ddp_guard import gather_all
from lightning_ddp_guard.data.requirements import requirements_of_code


def helper(value):
    dist.gather(value)


class GatherLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        dist.all_gather([], value)


class Contrastive(nn.Module):
    def forward(self, value):
        return GatherLayer.apply(value)


class Unused(Contrastive):
    """The module holds no object of it."""


class Refined(SumMetric):
    def compute(self):
        return super().compute() / 2


class Base(LightningModule):
    def __init__(self):
        super().__init__()
        self.loss, self.net, self.outputs = nn.Sequential(Contrastive()), nn.Linear(1, 1), []
        self.total, self.refined = SumMetric(), Refined()

    def training_step(self, batch):
        return self.loss(self.all_gather(batch))

    @torch.no_grad()
    def shared(self, batch):
        return self.trainer.strategy.reduce(batch)

    @property
    def explosive(self):
        raise AssertionError("the scan must run none of the user's code")


def requirements(callbacks=(), **hooks):
    return requirements_of_code(type("Model", (Base,), hooks)(), callbacks, "validation")


@pytest.mark.parametrize(
    "step",
    [
        lambda self, batch: self.all_gather(batch),
        lambda self, batch: self.shared(batch),
        lambda self, batch: self.loss(batch),
        lambda self, batch: helper(batch),
        lambda self, batch: total_over_ranks(batch),
        lambda self, batch: [torch.distributed.all_reduce(part) for part in batch],
        lambda self, batch: self.log("x", batch, sync_dist_group=self.group),
        lambda self, batch: Base.training_step(self, batch),
        lambda self, batch: Contrastive()(batch),
        lambda self, batch: isinstance(self.loss(batch), tuple),
        lambda self, batch: max(type(batch), self.loss, batch == 0),
        lambda self, batch: [part(batch) for part in self.modules() if isinstance(part, Contrastive)],
    ],
)
def test_a_collective_is_found_through_helpers_submodules_and_aliases(step):
    reason = requirements(validation_step=step).equal_batches
    assert reason.location.file == __file__


@pytest.mark.parametrize(
    "step",
    [
        lambda self, batch: self.net(batch).gather(1, batch).squeeze(-1),
        lambda self, batch: torch.gather(batch, 1, batch),
        lambda self, batch: functools.reduce(max, batch),
        lambda self, batch: self.log("all_gather", self.total(batch), sync_dist=True),
        lambda self, batch: self.explosive,
        lambda self, batch: self.outputs.append(batch),
        lambda self, batch: isinstance(self.net, Contrastive),
        lambda self, batch: isinstance(self.loss, (nn.Linear, Contrastive)),
        lambda self, batch: isinstance(batch[0].float(), Unused | tuple),
        lambda self, batch: issubclass(type(batch), Unused),
        lambda self, batch: type(self.net) is Contrastive,
        lambda self, batch: type(batch) in (Unused, tuple),
        lambda self, batch: isinstance(batch, nn.Module),
        lambda self, batch: self.refined(batch),
    ],
)
def test_lookalikes_and_collectives_of_training_are_not(step):
    found = requirements([EarlyStopping("x"), ModelCheckpoint()], validation_step=step, test_step=Base.shared)
    assert (found.equal_batches, found.equal_steps, found.no_single) == (None, None, None)


def test_inherited_steps_and_callbacks_count():
    class Parent(Base):
        def validation_step(self, batch):
            self.all_gather(batch)

    class Child(Parent):
        def validation_step(self, batch):
            super().validation_step(batch)

    class Writer(Callback):
        @rank_zero_only
        def on_validation_end(self, trainer, pl_module):
            pl_module.shared(1)

    assert requirements_of_code(Child(), [], "validation").equal_batches
    assert requirements([Writer()]).equal_batches.text == "the script uses reduce"


@pytest.mark.parametrize(
    "hook", [lambda self: gather_all(1), lambda self: self.total.compute(), lambda _: dist.barrier()]
)
def test_some_calls_need_only_equally_many_steps_and_only_in_a_step(hook):
    in_step, at_end = requirements(validation_step=hook), requirements(on_validation_epoch_end=hook)
    assert in_step.equal_steps and not in_step.equal_batches
    assert not at_end.equal_steps and not at_end.equal_batches


def test_a_later_gather_counts_only_if_it_may_be_of_what_the_pass_collected():
    def step(self, batch):
        self.outputs.append(batch)

    assert requirements(
        validation_step=step, on_train_epoch_end=lambda self: self.all_gather(self.outputs)
    ).equal_batches
    assert not requirements(
        validation_step=step, on_train_epoch_end=lambda self: self.all_gather(self.net)
    ).equal_batches


def test_so_does_one_in_the_code_that_called_the_trainer():
    model = type("Model", (Base,), {"validation_step": lambda self, batch: self.outputs.append(batch)})()
    if not requirements_of_code(model, [], "validation").equal_batches:
        pytest.fail(f"missed {model.all_gather(model.outputs)}")
