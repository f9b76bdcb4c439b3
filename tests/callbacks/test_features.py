"""The check of private upstream names."""

import pytest
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from torchmetrics import Metric

from lightning_ddp_guard import GuardWarning
from lightning_ddp_guard.callbacks import train_sync_check, val_sync_check
from lightning_ddp_guard.compat.features import Feature, names_in
from lightning_ddp_guard.compat.torch import data
from tests.callbacks.scripts import alone
from tests.harness import trainer


@pytest.mark.parametrize("module", [val_sync_check, train_sync_check, data])
def test_the_installed_libraries_have_every_name(module):
    run = trainer(**alone())
    run.state.fn = TrainerFn.FITTING
    run.strategy.connect(LightningModule())
    features = [value for value in vars(module).values() if isinstance(value, Feature)]
    assert features and all(feature.is_available(run) for feature in features)


def test_an_attribute_of_instances_counts_but_a_method_that_is_only_called_does_not(monkeypatch):
    feature = Feature("nothing works", names_in("torchmetrics:Metric", "_computed", "_sync_dist"))
    assert feature.is_available()
    monkeypatch.delattr(Metric, "_sync_dist")
    with pytest.warns(GuardWarning, match="lacks Metric._sync_dist, so nothing works"):
        assert not feature.is_available()
