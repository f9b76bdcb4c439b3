"""The example in docs/reference.md does what the page says."""

import re
import sys
from pathlib import Path

import pytest
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
OWN = """
trainer:
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: loss}
"""


@pytest.mark.parametrize("own", [OWN, "trainer: {max_epochs: 1}"], ids=["with a callback", "with none"])
def test_the_lightning_cli_example_adds_to_the_users_callbacks(tmp_path, monkeypatch, own):
    (example,) = re.findall(r"```yaml\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.S)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("config.yaml").write_text(own)
    Path("guard.yaml").write_text(example)
    arguments = ["--config=config.yaml", "--config=guard.yaml", "--trainer.accelerator=cpu", "--seed_everything=false"]
    trainer = LightningCLI(BoringModel, run=False, args=arguments).trainer

    callbacks = [type(callback).__name__ for callback in trainer.callbacks]
    assert type(trainer.strategy).__name__ == "GuardedDDP"
    assert callbacks.count("ValSyncCheck") == 1
    assert ("EarlyStopping" in callbacks) == (own == OWN)
