"""What a launcher is told: `retry`, torchrun's error file, and the script that restarts."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure

from lightning_ddp_guard import guard
from lightning_ddp_guard.diagnosis.failures import NAMED
from lightning_ddp_guard.diagnosis.failures.retry import BY_FAILURE
from lightning_ddp_guard.records import RankState
from lightning_ddp_guard.reporting import events, publishing
from tests.cli.reports import RUN, ddp_guard, mismatch, refusal, save
from tests.harness import run_ranks

RESTARTS = Path(__file__).parents[2] / "examples" / "cluster" / "restarts.sh"


@pytest.mark.parametrize(
    ("kind", "failure", "repeats", "retry"),
    [
        ("mismatch", "", "", False),
        ("finding", "", "", False),
        ("stall", "", "", True),
        ("rank_lost", "", "", True),
        ("rank_lost", "", RUN, False),
        ("rank_failed", "", "", None),
        ("rank_failed", "", RUN, False),
        ("rank_failed", "unused-parameters", "", False),
        ("rank_failed", "gpu-hardware", "", True),
        ("rank_failed", "cuda-out-of-memory", "", None),
        ("startup", "", "", None),
    ],
)
def test_whether_a_restart_can_help(kind, failure, repeats, retry):
    incident = replace(mismatch(), kind=kind, repeats=repeats, ranks=(RankState(0), RankState(1, failure=failure)))
    assert publishing.stamp(incident, RUN).retry is retry
    assert BY_FAILURE.keys() <= NAMED.keys()


def test_only_the_last_attempts_own_incident_forbids_a_restart(tmp_path):
    assert [ddp_guard("should-retry", path).exit_code for path in (tmp_path, tmp_path / "absent")] == [0, 0]
    for retry in (True, None):
        save(tmp_path / RUN, replace(mismatch(), retry=retry))
        assert ddp_guard("should-retry", tmp_path).exit_code == 0
    save(tmp_path / RUN, replace(mismatch(), retry=False))
    assert "will not help: rank 1 called" in refusal("should-retry", tmp_path)
    events.emit(events.of_resume("a.ckpt", "resuming"), f"{tmp_path}/20990101-000000-abcd")
    events.flush(60)
    assert ddp_guard("should-retry", tmp_path).exit_code == 0


def one_rank_gathers(folder):
    os.environ["TORCHELASTIC_ERROR_FILE"] = f"{folder}/error-{os.environ['RANK']}.json"
    dist.init_process_group("gloo")
    with guard():
        dist.barrier() if dist.get_rank() == 2 else dist.all_reduce(torch.zeros(1))


def test_torchruns_summary_has_the_rank_at_fault_as_the_root_cause(tmp_path):
    outcome = run_ranks(one_rank_gathers, tmp_path, ranks=3)
    failures = {rank: ProcessFailure(rank, 1, 1, f"{tmp_path}/error-{rank}.json") for rank in range(3)}
    root_cause = str(ChildFailedError("train.py", failures)).partition("Root Cause")[2]
    assert outcome.incident["retry"] is outcome.events[0]["retry"] is False
    assert all(part in root_cause for part in ("rank      : 2", outcome.incident["summary"], "restart will not help"))


def restarts(folder, verdict, command):
    """With a stand-in for `ddp-guard` that exits with `verdict`."""
    (folder / "ddp-guard").write_text(f"#!/bin/sh\nexit {verdict}\n")
    (folder / "ddp-guard").chmod(0o755)
    env = {"PATH": f"{folder}:{os.environ['PATH']}"}
    return subprocess.Popen(["sh", RESTARTS, "3", *command], env=env, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(("verdict", "own", "status", "attempts"), [(0, 0, 0, 1), (0, 1, 1, 3), (1, 1, 42, 1)])
def test_the_recipe_restarts_only_while_that_can_help(tmp_path, verdict, own, status, attempts):
    with restarts(tmp_path, verdict, ["sh", "-c", f"echo ran; exit {own}"]) as job:
        assert (job.stdout.read(), job.wait()) == ("ran\n" * attempts, status)


def test_the_recipe_passes_sigterm_on_and_does_not_restart(tmp_path):
    saves = "from signal import *; pthread_sigmask(SIG_BLOCK, [15]); print(flush=True); sigwait([15]); print('saved')"
    with restarts(tmp_path, 0, [sys.executable, "-c", saves]) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGTERM)
        assert (job.stdout.read(), job.wait()) == ("saved\n", 143)
