import math
import random
from datetime import timedelta

import pytest

from lightning_ddp_guard._durations import format_duration, parse_duration
from lightning_ddp_guard._settings import Settings, disabled


@pytest.mark.parametrize(
    "value", [90, 90.0, timedelta(seconds=90), "90", " 90 S ", "1.5m", "1.5 Minutes", "0:01:30", "1m30s", "0.025H"]
)
def test_durations(value):
    assert parse_duration(value, "x") == pytest.approx(90)


@pytest.mark.parametrize("value", [0, -5, "-5", "", "soon", "5 lightyears", "1:30", "1..5", True, math.nan, [5]])
def test_a_bad_duration_names_the_setting_and_what_is_valid(value):
    with pytest.raises(ValueError, match=r"warn_after is .*Valid: seconds"):
        Settings.read(warn_after=value)


def test_a_formatted_duration_reads_back():
    rng = random.Random(0)
    for seconds in (10 ** rng.uniform(0, 6) for _ in range(300)):
        assert parse_duration(format_duration(seconds), "x") == pytest.approx(seconds, rel=0.05)


def test_variables_fill_in_and_arguments_win(monkeypatch):
    monkeypatch.setenv("DDP_GUARD_STAGE_TIMEOUTS", " Validation = 120 , DATA=5 m,train=none,")
    monkeypatch.setenv("DDP_GUARD_WARN_AFTER", "2 min")
    monkeypatch.setenv("DDP_GUARD_OFFLINE", "Auto")
    monkeypatch.setenv("DDP_GUARD_RESCUE", "no")
    monkeypatch.setenv("DDP_GUARD_PORT_RANGE", "20000 - 20100")
    monkeypatch.setenv("DDP_GUARD_REPORT_DIR", "")

    assert Settings.read() == Settings(
        {"validation": 120, "data": 300, "train": math.inf}, 120, None, False, "auto", (20000, 20100)
    )
    given = Settings.read(stage_timeouts="AUTO", warn_after=60, offline=False, rescue=True)
    assert given == Settings("auto", 60, None, True, False, (20000, 20100))


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("DDP_GUARD_STAGE_TIMEOUTS", "val=5")
    with pytest.raises(ValueError, match=r"DDP_GUARD_STAGE_TIMEOUTS: 'val'.*Valid: startup, data, train"):
        Settings.read()
    monkeypatch.setenv("DDP_GUARD_DISABLE", "maybe")
    with pytest.raises(ValueError, match="DDP_GUARD_DISABLE"):
        disabled()


@pytest.mark.parametrize(
    "arguments",
    [
        {"stage_timeouts": 120},
        {"stage_timeouts": "validation"},
        {"offline": "sometimes"},
        {"rescue": 2},
        {"report_dir": 5},
        {"port_range": (20100, 20000)},
        {"port_range": "20000"},
        {"port_range": (80, 90)},
        {"port_range": (20000, 70000)},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=rf"{next(iter(arguments))}.*Valid"):
        Settings.read(**arguments)
