import os
import signal
import time

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer

from lightning_ddp_guard import GuardedDDP
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader


def fit(strategy, model, checkpoint=None, **options):
    run = trainer(strategy=strategy, **{"max_epochs": 3, "enable_checkpointing": True, **options})
    run.fit(model, loader(8), loader(6), ckpt_path=checkpoint)
    return model.weights(), run.global_step


def dies(module, *_):
    if module.global_rank == int(os.environ["VICTIM"]) and module.current_epoch == 1:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)


def raises(module, *_):
    if module.global_rank == int(os.environ["VICTIM"]) and module.current_epoch == 1:
        raise ValueError


def broken(hook, action, averaged=False):
    fit(GuardedDDP(), Scripted(**{hook: action}), callbacks=[callbacks.WeightAveraging()] if averaged else [])


def unbroken_and_resumed(path, averaged=False):
    return [
        fit(DDPStrategy(), Scripted(), start, callbacks=[callbacks.WeightAveraging()] if averaged else [])
        for start in (None, path)
    ]


@pytest.mark.parametrize(
    ("hook", "action", "victim", "nodes"),
    [
        ("validation_step", dies, 0, 1),
        ("validation_step", raises, 1, 2),
        ("on_validation_epoch_end", raises, 0, 1),
        ("on_validation_end", raises, 0, 2),
        ("on_train_epoch_end", dies, 1, 1),
        ("on_train_epoch_start", raises, 1, 1),
        ("training_step", raises, 1, 1),
    ],
)
def test_stock_lightning_resumes_to_the_weights_of_an_unbroken_run(hook, action, victim, nodes, tmp_path):
    outcome = run_ranks(broken, hook, action, nodes=nodes, folder=tmp_path, env={"VICTIM": str(victim)})
    (path,) = tmp_path.glob("reports/*/rescue.ckpt")
    assert f"Training state saved: {path.relative_to(tmp_path)}" in outcome.output
    assert outcome.incident["rescue"].endswith("rescue.ckpt")

    unbroken, resumed = run_ranks(unbroken_and_resumed, path).values[0]
    assert resumed == unbroken


class Unscheduled(Scripted):
    def configure_optimizers(self):
        return super().configure_optimizers()[0]


def broken_without_scheduler():
    fit(GuardedDDP(), Unscheduled(validation_step=raises))


def epochs_validated_after(path):
    epochs = []
    model = Unscheduled(on_validation_end=lambda module: epochs.append(module.current_epoch))
    return fit(DDPStrategy(), model, path, num_sanity_val_steps=0), epochs, fit(DDPStrategy(), Unscheduled())


def test_the_validation_that_broke_is_run_again(tmp_path):
    run_ranks(broken_without_scheduler, folder=tmp_path, env={"VICTIM": "1"})
    resumed, epochs, unbroken = run_ranks(epochs_validated_after, *tmp_path.glob("reports/*/rescue.ckpt")).values[0]
    assert (resumed, epochs) == (unbroken, [1, 2])


@pytest.mark.skipif(not hasattr(callbacks, "WeightAveraging"), reason="this Lightning has no WeightAveraging")
def test_averaged_weights_lent_for_validation_are_not_saved_as_the_trained_ones(tmp_path):
    run_ranks(broken, "validation_step", raises, True, folder=tmp_path, env={"VICTIM": "1"})
    unbroken, resumed = run_ranks(unbroken_and_resumed, *tmp_path.glob("reports/*/rescue.ckpt"), True).values[0]
    assert resumed == unbroken


class Lends(callbacks.Callback):
    """As an EMA callback does, with hooks that the guard knows nothing of."""

    def __init__(self, gives_back):
        self.gives_back = gives_back

    def on_validation_start(self, run, module):
        self.kept = {name: value.clone() for name, value in module.state_dict().items()}
        module.load_state_dict({name: value / 2 for name, value in self.kept.items()})

    def on_validation_end(self, run, module):
        if self.gives_back:
            module.load_state_dict(self.kept)


def lent(gives_back):
    fit(GuardedDDP(), Scripted(validation_step=raises), callbacks=[Lends(gives_back)])


@pytest.mark.slow
def test_any_callback_that_lends_weights_is_asked_for_the_trained_ones(tmp_path):
    run_ranks(lent, True, folder=tmp_path, env={"VICTIM": "1"})
    unbroken, resumed = run_ranks(unbroken_and_resumed, *tmp_path.glob("reports/*/rescue.ckpt")).values[0]
    assert resumed == unbroken


def never_given_back():
    lent(False)


def already_nan():
    def spoil(module):
        if module.current_epoch == 1:
            module.net[2].bias.data.fill_(float("nan"))

    fit(GuardedDDP(), Scripted(on_train_epoch_start=spoil, validation_step=raises))


def zero(parameters, lr):
    return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=lr)


def sharded():
    fit(GuardedDDP(rescue=True), Scripted(zero, validation_step=raises), enable_checkpointing=False)


def blocked():
    model = Scripted(validation_step=raises, on_save_checkpoint=lambda _: time.sleep(600))
    fit(GuardedDDP(rescue=True, stage_timeouts={"checkpoint": 1}), model, enable_checkpointing=False)


def in_mid_step():
    def hook(module):
        raises(module)
        module.all_gather(torch.ones(1))

    fit(GuardedDDP(), Scripted(on_before_optimizer_step=hook))


def switched_off():
    fit(GuardedDDP(), Scripted(validation_step=raises), enable_checkpointing=False)


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (sharded, "sharded optimizer"),
        (blocked, "within 1 s"),
        (in_mid_step, "optimizer step"),
        (switched_off, None),
        (already_nan, "the parameter net.0.weight is already NaN"),
        pytest.param(never_given_back, "none would change them back", marks=pytest.mark.slow),
    ],
)
def test_where_rescue_cannot_work_the_message_says_so(job, reason):
    outcome = run_ranks(job, env={"VICTIM": "1"})
    assert outcome.incident["kind"] == "rank_failed"
    assert [name for name in outcome.reports if "rescue" in name] == []
    assert outcome.errors == {0: "GuardError", 1: "ValueError"}
    if reason is None:
        assert outcome.incident["rescue"] == ""
    else:
        assert reason in outcome.incident["rescue"]
        assert outcome.incident["rescue"] in outcome.output
