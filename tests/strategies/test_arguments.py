import copy
import math
import pickle
import sys
from datetime import timedelta

import pytest
from jsonargparse import ArgumentParser
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry

from lightning_ddp_guard import GuardedDDP


def test_it_is_registered_and_leaves_ddp_alone():
    assert type(Trainer(accelerator="cpu", devices=2, strategy="guarded_ddp", logger=False).strategy) is GuardedDDP
    assert type(StrategyRegistry.get("ddp")) is DDPStrategy


def test_a_misspelt_keyword_raises_at_once_and_lists_the_valid_ones():
    with pytest.raises(TypeError, match=r"Did you mean 'stage_timeouts'.*timeout.*find_unused_parameters"):
        GuardedDDP(stage_timeout={"train": 5})


def test_the_arguments_of_ddp_pass_through():
    strategy = GuardedDDP(find_unused_parameters=True, process_group_backend="gloo", start_method="spawn")
    assert strategy._ddp_kwargs == {"find_unused_parameters": True}
    assert strategy.process_group_backend == "gloo"


@pytest.mark.parametrize("limits", [None, {"validation": "3h"}, {"data": None}])
def test_the_backends_timeout_comes_after_every_limit(limits):
    strategy = GuardedDDP(stage_timeouts=limits, timeout=timedelta(minutes=10))
    finite = [limit for limit in strategy._guard_adapter.settings.stage_timeouts.values() if limit < math.inf]
    assert strategy._timeout.total_seconds() > max([600, *finite])


def test_a_trainer_that_holds_it_can_be_pickled_and_copied():
    trainer = Trainer(accelerator="cpu", devices=2, strategy=GuardedDDP(warn_after="2 min"), logger=False)
    for twin in (pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer)):
        assert twin.strategy._guard_adapter.settings.warn_after == 120
        assert twin.strategy.launcher.launch.args[0] is twin.strategy._guard_adapter


def test_lightning_cli_offers_every_argument_that_it_offers_for_ddp():
    def offered(cls):
        return set(ArgumentParser().add_class_arguments(cls))

    assert offered(GuardedDDP) > offered(DDPStrategy) > {"timeout", "find_unused_parameters"}


def test_lightning_cli_yaml(tmp_path, monkeypatch):
    config = tmp_path / "config.yaml"
    config.write_text(
        """
trainer:
  accelerator: cpu
  devices: 2
  logger: false
  strategy:
    class_path: lightning_ddp_guard.GuardedDDP
    init_args:
      stage_timeouts: {validation: 120, data: 5m, train: null}
      warn_after: 30s
      report_dir: reports
      offline: false
      port_range: null
      process_group_backend: gloo
      find_unused_parameters: true
  callbacks:
    - class_path: lightning_ddp_guard.ValSyncCheck
      init_args: {padding: keep, ignore: [uneven-batches]}
"""
    )
    monkeypatch.setattr(sys, "argv", ["train.py"])
    cli = LightningCLI(BoringModel, run=False, args=[f"--config={config}"])

    strategy = cli.trainer.strategy
    assert strategy._guard_adapter.settings.stage_timeouts == {"validation": 120, "data": 300, "train": math.inf}
    assert (strategy._guard_adapter.settings.warn_after, strategy._guard_adapter.settings.report_dir) == (30, "reports")
    assert strategy._ddp_kwargs["find_unused_parameters"] is True

    config.write_text(cli.parser.dump(cli.config))
    again = LightningCLI(BoringModel, run=False, args=[f"--config={config}"])
    assert again.trainer.strategy._guard_adapter.settings == strategy._guard_adapter.settings
