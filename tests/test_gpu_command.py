"""`python dev.py gpu` and its table, as far as they run without a GPU."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.harness import run_command
from tests.promises.table import describe_machine

ROOT = Path(__file__).parent.parent
PROMISES = [sys.executable, "-m", "tests.promises"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}

# A plugin that stands in for the promises' bodies.
VERDICTS = """
import pytest

@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if "killed" in pyfuncitem.name:
        pytest.{}("as told")
    return True
"""


def rows(output):
    return re.findall(r"^\| (.*?) +\| (\w+) +\| \d+ +\|$", output, re.MULTILINE)


def test_without_a_gpu_the_task_says_so_and_installs_nothing(tmp_path):
    for name in ("dev.py", "lightning_ddp_guard/preflight/checks/_driver.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    outcome = run_command([sys.executable, "dev.py", "gpu"], tmp_path, NO_GPU)
    assert (outcome.codes, outcome.output[:8]) == ([1], "No GPU: ")
    assert not (tmp_path / ".venv").exists()


@pytest.mark.slow
def test_without_a_gpu_the_promises_refuse_to_run(tmp_path):
    outcome = run_command(PROMISES, tmp_path, NO_GPU)
    assert outcome.codes == [1]
    assert "No GPU: CUDA_VISIBLE_DEVICES is empty" in outcome.output


@pytest.mark.slow
def test_a_kept_promise_is_a_row_under_the_versions(tmp_path):
    outcome = run_command([*PROMISES, "--device=cpu", "-k", "killed"], tmp_path)
    assert outcome.codes == [0], outcome.output
    assert rows(outcome.output) == [("a killed rank is named", "passed")]
    assert f"\n- torch: {torch.__version__}\n" in outcome.output
    assert "1 of 1 passed" in outcome.output


@pytest.mark.slow
@pytest.mark.parametrize(("verdict", "result"), [("skip", "SKIPPED"), ("fail", "FAILED")])
def test_a_promise_that_was_skipped_or_broken_fails_the_command(verdict, result, tmp_path):
    (tmp_path / "verdicts.py").write_text(VERDICTS.format(verdict))
    outcome = run_command([*PROMISES, "--device=cpu", "-p", "verdicts", "-k", "killed or bf16"], tmp_path)
    assert outcome.codes == [1], outcome.output
    assert rows(outcome.output) == [
        ("a killed rank is named", result),
        ("the weights equal stock to the bit: bf16-mixed", "passed"),
    ]


@pytest.mark.parametrize(
    ("names", "gpus", "shared"), [(["A"], "1 x A", "yes"), (["A", "B", "A", "A"], "3 x A, 1 x B", "no")]
)
def test_the_header_counts_the_gpus(names, gpus, shared, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(names))
    monkeypatch.setattr("torch.cuda.get_device_name", names.__getitem__)
    monkeypatch.setattr("torch.cuda.nccl.version", lambda: (2, 28, 9))
    facts = describe_machine("cuda")
    assert (facts["GPUs"], facts["Ranks share a GPU"], facts["NCCL"]) == (gpus, shared, "2.28.9")
