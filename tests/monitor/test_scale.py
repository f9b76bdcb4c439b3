"""The real gate, watchdog and diagnosis on several nodes, and on eight real ranks."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader


@pytest.mark.slow
def test_simulated_nodes_name_the_one_odd_rank():
    command = [sys.executable, "-m", "benchmarks.scale", "32"]  # it exits 1 on a wrong verdict
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout.split("|")[-2]) <= 24  # the lines of the message


def gathers(module, batch, index):
    module.all_gather(batch.double() if (module.global_rank, module.current_epoch, index) == (5, 1, 1) else batch)


def fit():
    trainer(max_epochs=2).fit(Scripted(validation_step=gathers), loader(24), loader(24))


@pytest.mark.slow
def test_eight_real_ranks_on_two_nodes():
    outcome = run_ranks(fit, ranks=8, nodes=2)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("mismatch", [5])
    assert outcome.output.count(f"ddp-guard: {outcome.incident['summary']}") == 2
    assert set(outcome.errors.values()) == {"GuardError"}
