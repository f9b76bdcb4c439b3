"""One wrapper for each point of Lightning's loops, and subscribers in their written order."""

import pytest
import torch
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.trainer.states import TrainerFn

from benchmarks import calls
from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.loop import Instead, Order, Scope, Subscriber
from lightning_ddp_guard.loop.events import POINTS, SIGNAL_FLAG, SIGNAL_HANDLERS
from tests.harness import leaks, run_ranks, trainer
from tests.models import Scripted, loader


def one_device():
    return trainer(strategy="auto", limit_val_batches=0)


class Notes(Subscriber):
    def __init__(self, order, notes):
        self.order, self.notes = order, notes

    def training_batch(self, fetcher):
        self.notes.append(f"{self.order.name} begins")
        try:
            yield None
        finally:
            self.notes.append(f"{self.order.name} ends")


def test_spans_nest_in_the_written_order_whoever_subscribed_first_and_share_one_wrapper():
    run, notes, stock = one_device(), [], _TrainingEpochLoop.advance
    first, second = Scope(run), Scope(run)
    first.subscribe(Notes(Order.MONITOR, notes), Notes(Order.RESTORING, notes))
    second.subscribe(Notes(Order.TRAINING, notes))
    assert vars(_TrainingEpochLoop)["advance"].__wrapped__ is stock
    run.fit(Scripted(), loader(1))
    first.close()  # not last first
    second.close()
    begin, end = ([f"{name} {verb}" for name in ("RESTORING", "TRAINING", "MONITOR")] for verb in ("begins", "ends"))
    assert notes == [*begin, *reversed(end)]
    assert leaks() == []


def test_another_trainer_sends_no_event():
    notes = []
    with Scope(one_device()) as scope:
        scope.subscribe(Notes(Order.MONITOR, notes))
        one_device().fit(Scripted(), loader(1))
    assert notes == []


class DoublesTheLoss(Subscriber):
    order = Order.TRAINING

    def backward(self, loss):
        yield Instead(2 * loss)


class Answers(Subscriber):
    order = Order.TRAINING

    def __init__(self, answer):
        self.answer = answer

    def dump_checkpoint(self, proceed):
        return self.answer, proceed()


def test_a_span_can_replace_the_first_argument_also_where_it_comes_as_a_keyword():
    run, weight = one_device(), torch.ones((), requires_grad=True)
    run.strategy.connect(model := Scripted())
    model.trainer = run
    with Scope(run) as scope:
        scope.subscribe(DoublesTheLoss())
        run.strategy.backward(closure_loss=3 * weight, optimizer=None)
    assert weight.grad == 6


def test_the_last_subscriber_holds_a_slot_and_unknown_arguments_reach_lightning(monkeypatch):
    run = one_device()
    connector = run._checkpoint_connector
    monkeypatch.setattr(type(connector), "dump_checkpoint", lambda _, *args, **kwargs: (args, kwargs))
    with Scope(run) as outer:
        outer.subscribe(Answers("outer"))
        with Scope(run) as inner:
            inner.subscribe(Answers("inner"))
            assert connector.dump_checkpoint(1, new=2) == ("inner", ((1,), {"new": 2}))
        assert connector.dump_checkpoint()[0] == "outer"


@pytest.mark.parametrize("event", POINTS)
def test_the_installed_lightning_has_every_point(event):
    run = one_device()
    run.state.fn = TrainerFn.FITTING
    run.strategy.connect(Scripted())
    forms = [SIGNAL_HANDLERS, (SIGNAL_FLAG,)] if event == "handle_signal" else [POINTS[event].paths]
    assert any(Feature("", paths).is_available(run, warn=False) for paths in forms)


def test_a_steady_batch_runs_little_of_the_guards_code():
    counted, frames = run_ranks(calls.count).values[1]
    assert counted.total() <= 200, counted
    assert len({file for file, _ in counted}) <= 28
    assert len(frames) <= 12, frames
