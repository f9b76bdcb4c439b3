import os
import signal
import sys

import pytest

from tests.offline.island import Attempts, open_island
from tests.offline.sentry_server import messages

OFFLINE = [sys.executable, "-m", "lightning_ddp_guard.cli", "offline"]
UNAWARE = """
    import os, sys, sentry_sdk
    sentry_sdk.init("https://key@a.test/1")
    sentry_sdk.capture_message(f"{os.environ.get('WANDB_MODE')} {sys.argv[1:]}")
    sys.exit(3)
"""


@pytest.fixture(scope="module")
def island():
    with open_island() as opened:
        yield opened


def test_a_script_that_knows_nothing_of_the_guard_is_covered(island, tmp_path):
    through_a_shell = [*OFFLINE, "--report-dir", "out", "--", "sh", "-c", '"$@" --auto "a b"', "sh"]
    run = island.python(UNAWARE, tmp_path, before=through_a_shell, check=False)
    assert (run.code, run.out, run.attempts) == (3, "", Attempts())
    assert messages(tmp_path / "out" / "telemetry") == ["offline ['--auto', 'a b']"]
    assert run.err.count("offline mode") == 1


def test_the_dashes_may_be_left_out_and_options_reach_the_command(island, tmp_path):
    run = island.python(UNAWARE, tmp_path, before=[*OFFLINE, "--sentry", "drop"], flags=["-u"], check=False)
    assert (run.code, run.attempts, os.listdir(tmp_path)) == (3, Attempts(), ["script.py"])


def test_the_command_takes_the_process_over_with_default_signals(island, tmp_path):
    assert island.run([*OFFLINE, "--", "sh", "-c", "kill -PIPE $$"], tmp_path, check=False).code == -signal.SIGPIPE


def test_disable_runs_the_command_as_it_is(island, tmp_path):
    run = island.run([*OFFLINE, "--", "sh", "-c", "echo ${WANDB_MODE-unset}"], tmp_path, {"DDP_GUARD_DISABLE": "1"})
    assert (run.out, run.err) == ("unset\n", "")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--", "no-such-program"], 127, "not found: 'no-such-program'"),
        (["--", "train.py"], 126, "python train.py"),
        (["--sentry", "keep", "--", "true"], 2, "spool"),
        ([], 2, "COMMAND"),
    ],
)
def test_mistakes_are_explained(island, tmp_path, arguments, code, message):
    (tmp_path / "train.py").touch()
    run = island.run([*OFFLINE, *arguments], tmp_path, check=False)
    assert run.code == code
    assert message in run.err
    assert "Traceback" not in run.err
