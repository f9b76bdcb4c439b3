"""Advice on loggers whose libraries need a server to be built at all. WandbLogger is in tests/strategies."""

import pytest

from lightning_ddp_guard.compat.lightning.loggers import inspect_logger
from lightning_ddp_guard.offline.loggers import advise
from lightning_ddp_guard.offline.mode import Mode

MODE = Mode("", keep_online=("corp.test",), ours=("COMET_START_ONLINE", "NEPTUNE_MODE"))


def named(name, **fields):
    instance = type("Mine", (type(name, (), {}),), {})()
    vars(instance).update(fields)
    return instance


@pytest.mark.parametrize(
    ("logger", "expected"),
    [
        (named("CometLogger", _experiment=object()), "online=False"),
        (named("CometLogger", _experiment=type("OfflineExperiment", (), {})()), None),
        (named("NeptuneLogger", _neptune_run_kwargs={"mode": "async"}), "mode='offline'"),
        (named("NeptuneLogger", _neptune_run_kwargs={}), None),
        (named("MLFlowLogger", _tracking_uri="https://me:secret@mlflow.test/x"), "needs https://mlflow.test."),
        (named("MLFlowLogger", _tracking_uri="https://mlflow.corp.test"), None),
        (named("MLFlowLogger", _tracking_uri="http://localhost:5000"), None),
        (named("MLFlowLogger", _tracking_uri="file:./mlruns"), None),
        (named("LitLogger"), "no offline mode"),
        (named("WandbLogger", _save_dir=".", _log_model="all"), "WANDB_DATA_DIR"),
        (named("WandbLogger", _save_dir="."), None),
    ],
)
def test_advice(logger, expected):
    advice = advise(inspect_logger(logger), MODE, {"WANDB_MODE": "offline"})
    assert [expected in sentence for sentence in advice] == ([True] if expected else [])
