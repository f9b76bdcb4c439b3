"""Whole scripts under the real launchers. But for a kill in fit, the fault comes in the second Trainer call."""

import sys
from pathlib import Path

import pytest

from tests.harness import free_port, run_command
from tests.models import marked_line
from tests.strategies import launched

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


@pytest.mark.parametrize(
    ("launcher", "fault", "kind"),
    [
        ("popen", "kill", "rank_lost"),
        pytest.param("fork", "mismatch", "mismatch", marks=pytest.mark.slow),
        pytest.param("spawn", "raise", "rank_failed", marks=pytest.mark.slow),
        *(
            pytest.param(launcher, "kill in fit", "rank_lost", marks=pytest.mark.slow)
            for launcher in ("torchrun", "spawn", "fork")
        ),
    ],
)
def test_a_fault_is_named_and_the_job_ends(launcher, fault, kind, tmp_path):
    start = [*TORCHRUN, f"--master-port={free_port()}"] if launcher == "torchrun" else [sys.executable]
    method = "popen" if launcher == "torchrun" else launcher
    outcome = run_command([*start, Path(launched.__file__), method, fault], tmp_path)

    assert outcome.codes != [0]
    assert outcome.incident["kind"] == kind, outcome.output
    assert 1 in outcome.incident["culprits"]
    from_ranks = outcome.output.partition("ChildFailedError")[0]  # torchrun's summary repeats the headline
    assert from_ranks.count(f"ddp-guard: {outcome.incident['summary']}") == 1
    assert "gloo/transport" not in outcome.output
    if fault == "kill in fit":
        assert len(list(tmp_path.glob("reports/*/rescue.ckpt"))) == 1
    if kind == "mismatch":
        assert f"launched.py:{marked_line(launched.fault)}" in outcome.output
