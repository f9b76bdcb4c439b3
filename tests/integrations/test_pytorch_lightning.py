"""One import line for both of Lightning's class trees."""

import copy
import pickle
import sys
from importlib import import_module

import pytest

import lightning_ddp_guard
from lightning_ddp_guard import ValSyncCheck
from lightning_ddp_guard.compat.lightning.trees import STANDALONE, TREES, UNIFIED, guarded_strategy
from tests.harness import run_command

pytest.importorskip(UNIFIED)
pytest.importorskip(STANDALONE)

OTHER = {UNIFIED: STANDALONE, STANDALONE: UNIFIED}
OURS = "from lightning_ddp_guard import GuardedDDP, ValSyncCheck"
both_trees = pytest.mark.parametrize("tree", TREES)


def strategy_class(tree):
    return guarded_strategy("GuardedDDP", tree)


def run(source):
    """Execute `source` as a user's file, and return its variables."""
    variables = {"__name__": "script"}
    exec(source, variables)
    return variables


def trainer_of(tree, **options):
    return import_module(tree).Trainer(accelerator="cpu", devices=2, logger=False, **options)


@both_trees
@pytest.mark.parametrize(
    "source",
    [
        "import {tree}\n{ours}",
        "{ours}\nimport {tree} as pl",
        "{ours}\nfrom {tree}.callbacks import EarlyStopping",
        "from {tree} import Trainer\ndef main():\n    {ours}\n    return GuardedDDP\nGuardedDDP = main()",
        "Net = type('Net', (__import__('importlib').import_module('{tree}').LightningModule,), dict())\n{ours}",
        "import {tree}, pydoc\nGuardedDDP = pydoc.locate('lightning_ddp_guard.GuardedDDP')",
    ],
    ids=["above", "below", "submodule", "in a function", "through a model", "by name, as Hydra does"],
)
def test_the_import_follows_the_file_though_both_trees_are_loaded(source, tree):
    stock = import_module(f"{tree}.strategies").DDPStrategy
    assert issubclass(run(source.format(tree=tree, ours=OURS))["GuardedDDP"], stock)


@both_trees
def test_a_strategy_of_the_other_tree_moves_to_the_trainers(tree):
    strategy = strategy_class(OTHER[tree])(warn_after=7, find_unused_parameters=True)
    assert trainer_of(tree, strategy=strategy).strategy is strategy
    assert type(strategy) is strategy_class(tree)
    assert (strategy._guard_adapter.settings.warn_after, strategy._ddp_kwargs) == (7, {"find_unused_parameters": True})
    packages = {type(part).__module__.partition(".")[0] for part in vars(strategy).values()}
    assert OTHER[tree].partition(".")[0] not in packages


@both_trees
def test_a_subclass_cannot_move_and_the_error_says_what_to_import(tree):
    mine = type("Mine", (strategy_class(OTHER[tree]),), {})
    with pytest.raises(TypeError, match=f"Import {tree}, .* defines Mine"):
        trainer_of(tree, strategy=mine())


def test_any_other_comparison_leaves_a_strategy_alone():
    strategy = strategy_class(STANDALONE)()
    assert (strategy != "auto", strategy != strategy, strategy in {strategy}) == (True, False, True)
    assert type(strategy) is strategy_class(STANDALONE)


@both_trees
def test_the_name_and_the_callback_serve_each_tree_and_survive_pickling(tree):
    trainer = trainer_of(tree, strategy="guarded_ddp", callbacks=ValSyncCheck(padding="keep"))
    for each in (trainer, pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer)):
        assert type(each.strategy) is strategy_class(tree)
        assert type(each.callbacks[0]) is ValSyncCheck


def test_the_explicit_module_needs_no_guess():
    explicit = import_module("lightning_ddp_guard.integrations.pytorch_lightning")
    assert issubclass(explicit.GuardedDDP, import_module(f"{STANDALONE}.strategies").DDPStrategy)
    assert explicit.ValSyncCheck is lightning_ddp_guard.ValSyncCheck


@both_trees
def test_one_yaml_serves_each_trees_cli(tree, tmp_path, monkeypatch):
    config = tmp_path / "config.yaml"
    config.write_text(
        """
trainer:
  accelerator: cpu
  logger: false
  strategy: {class_path: lightning_ddp_guard.GuardedDDP, init_args: {warn_after: 30s}}
  callbacks: [{class_path: lightning_ddp_guard.ValSyncCheck}]
"""
    )
    monkeypatch.setattr(sys, "argv", ["train.py"])
    script = f"""
from {tree}.cli import LightningCLI
from {tree}.demos.boring_classes import BoringModel

cli = LightningCLI(BoringModel, run=False, args=["--config={config}"])
saved = cli.parser.dump(cli.config)
"""
    for _ in ("as written", "as saved"):
        variables = run(script)
        cli = variables["cli"]
        assert type(cli.trainer.strategy) is strategy_class(tree)
        assert cli.trainer.strategy._guard_adapter.settings.warn_after == 30
        assert type(cli.trainer.callbacks[0]) is ValSyncCheck
        config.write_text(variables["saved"])


SCRIPT = """
import sys

from lightning_ddp_guard import GuardedDDP
from lightning_ddp_guard import ValSyncCheck
import pytorch_lightning as pl
import torch

class Mine(GuardedDDP): ...

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def validation_step(self, batch):
        self.log("mean", batch.mean(), sync_dist=True)

if __name__ == "__main__":
    strategy = Mine(start_method="spawn")
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, callbacks=[ValSyncCheck()], logger=False)
    (result,) = trainer.validate(Model(), torch.utils.data.DataLoader(torch.arange(7.0), batch_size=2))
    print(f"mean {result['mean']:.3f}, lightning imported: {'lightning' in sys.modules}")
"""


@pytest.mark.slow
def test_a_fresh_script_with_sorted_imports_spawns_and_never_loads_the_other_tree(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    outcome = run_command([sys.executable, "train.py"], tmp_path)
    assert "mean 3.000, lightning imported: False" in outcome.output  # with the padding it is 2.625
    assert outcome.codes == [0]
