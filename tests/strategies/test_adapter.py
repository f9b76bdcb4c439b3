"""The adapter on instances that were not made guarded, and on a Lightning that lacks a private name."""

import copy
import os
import pickle
import warnings
from unittest import mock

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy

from lightning_ddp_guard import GuardedDDP, GuardWarning
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat import features
from lightning_ddp_guard.loop.events import SIGNAL_FLAG
from lightning_ddp_guard.strategies.hooks import attach
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader


class Mine(DDPStrategy):
    def setup_distributed(self):
        os.environ["MASTER_PORT"] = os.environ["REAL_PORT"]  # the roll call must come after this
        super().setup_distributed()


def gathers(module, batch, index):
    module.all_gather(torch.zeros(1 + module.global_rank))


def validate_attached(cls):
    if cls is Mine:
        os.environ["REAL_PORT"], os.environ["MASTER_PORT"] = os.environ["MASTER_PORT"], "not a port"
    run = trainer(strategy=cls())
    attach(run.strategy, Settings.read())
    run.validate(Scripted(validation_step=gathers), loader(8), verbose=False)


@pytest.mark.parametrize("cls", [DDPStrategy, Mine])
def test_it_guards_a_stock_strategy_or_a_users_subclass_whose_trainer_exists_already(cls):
    outcome = run_ranks(validate_attached, cls)
    assert outcome.incident["kind"] == "mismatch", outcome.output
    assert outcome.errors == {0: "GuardError", 1: "GuardError"}


@pytest.mark.parametrize("cls", [DDPStrategy, Mine, GuardedDDP])
@pytest.mark.parametrize("twin_of", [lambda each: pickle.loads(pickle.dumps(each)), copy.deepcopy, copy.copy])
def test_a_copy_has_an_adapter_of_its_own(cls, twin_of):
    strategy = Trainer(accelerator="cpu", devices=2, strategy=cls(), logger=False).strategy
    attach(strategy, Settings(warn_after=7))
    twin = twin_of(strategy)
    assert isinstance(twin, cls)
    assert type(twin) is type(strategy)
    assert twin._guard_adapter.settings.warn_after == 7
    assert twin._guard_adapter._strategy is twin


def fit_without(path):
    """The name is hidden from the guard's check alone: Lightning itself still needs it."""
    exists = features.exists
    hiding = mock.patch.object(features, "exists", lambda name, owner: not name.endswith(path) and exists(name, owner))
    with hiding, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = trainer(strategy=GuardedDDP(rescue=True))
        run.fit(Scripted(), loader(8), loader(8))
    return run.global_step, [str(each.message) for each in caught if each.category is GuardWarning]


def fit_without_each(paths):
    return [fit_without(path) for path in paths]


def test_a_missing_private_name_turns_its_feature_off_with_one_warning():
    consequences = {
        "_get_sequence_number_for_group": "goes on unguarded",
        "_broadcast_coalesced": "buffers are not compared",
        "_call_strategy_hook": "stages are neither named nor limited",
        "dump_checkpoint": "no rescue checkpoint",
        "_sigterm_notifier_fn": None if features.exists(SIGNAL_FLAG, None) else "pre-empted",
        "_ChildProcessObserver._run": "launcher may kill",
        "_timeout": "keeps its own timeout",
        "nothing is missing": None,
    }
    results = run_ranks(fit_without_each, list(consequences)).values[0]
    for (path, consequence), (steps, told) in zip(consequences.items(), results, strict=True):
        assert steps == results[-1][0] > 0
        assert len(told) == bool(consequence), told
        assert all(path in line and consequence in line for line in told)
