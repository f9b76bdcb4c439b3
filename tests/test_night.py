"""The job of docs/production.md goes through a whole night under torchrun, in a namespace with no route out."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.cli.reports import ddp_guard
from tests.harness import run_command
from tests.offline.island import open_island
from tests.reporting.inbox import inbox

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "production.md").read_text(encoding="utf-8")
PROJECT = r"""
import dataclasses, os, re, signal, time
from pathlib import Path
import torch
from lightning.pytorch import LightningDataModule, LightningModule
from lightning_ddp_guard.reporting import events

events.TIMING = dataclasses.replace(events.TIMING, notification=100)  # a busy machine is no dead server

def is_first_time(name):
    is_first = not Path(name).exists()
    Path(name).touch()
    return is_first

def last_stall():
    text = "".join(path.read_text() for path in Path("job").rglob("events.jsonl"))
    return "".join(re.findall(r'"event":"stall.*', text)[-1:])

class Data(LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.linspace(0, 1, 40)[:, None], batch_size=2)

class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        place = self.global_rank, self.global_step
        while place == (1, 4) and not re.match(r'"event":"stall".*"step":4,', last_stall()):
            time.sleep(0.05)
        while self.global_step == 5 and not re.match(r'"event":"stall-cleared"|.*"step":5,', last_stall()):
            time.sleep(0.05)
        if place == (1, 14) and is_first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if place == (1, 22) and is_first_time("pre-empted"):
            os.kill(os.getpid(), signal.SIGTERM)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
"""


def night(folder):
    (folder / "project.py").write_text(PROJECT)
    (folder / "train.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.S)[1])
    shutil.copy(ROOT / "examples" / "cluster" / "restarts.sh", folder)
    launcher = re.findall(r"```sh\n(.*?)```", PAGE, re.S)[-1]
    with inbox() as (url, messages):
        env = {"JOB_DIR": str(folder / "job"), "DEVICES": "2", "DDP_GUARD_NOTIFY": url, "DDP_GUARD_WARN_AFTER": "3"}
        env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
        return run_command(["sh", "-c", launcher], folder, env, timeout=280), messages


@pytest.mark.slow
def test_a_job_stalls_loses_a_rank_is_preempted_and_finishes(tmp_path):
    pytest.importorskip("apprise")
    with open_island() as island:
        (outcome, messages), _ = island.call(night, tmp_path)
    assert outcome.codes == [0], outcome.output
    files = sorted(tmp_path.glob("job/ddp_guard/*/events.jsonl"))
    events = [json.loads(line) for path in files for line in path.read_text().splitlines()]
    events = [event for event in events if event["event"] != "finding"]
    kinds = [event["event"] for event in events]
    assert [message["title"].split()[1] for message in messages] == kinds
    assert all(event["summary"] in each["message"] for event, each in zip(events, messages, strict=True))
    # A busy machine may add a stall of its own.
    assert [kind for kind in kinds if not kind.startswith("stall")] == ["incident", "resumed", "preempted", "resumed"]
    assert re.search(r"Failures:.*ddp-guard: rank 1 died.*Root Cause[^=]*rank +: 1", outcome.output, re.S)

    step = next(event["step"] for event in events if event["event"] == "preempted")
    story = [
        "3 attempts. The last: finished training at step 30",
        "Attempt 1",
        "at step 4, rank 1 has made no progress in stage train",
        "the stall has cleared: rank 1 went on",
        "at step 14, stopped: rank 1 died",
        "A restart can help.",
        "Attempt 2",
        "resuming from",
        "step 14)",
        f"pre-empted by SIGTERM at step {step}",
        "Attempt 3",
        f"step {step})",
        "finished training at step 30",
        "Last collectives",  # of the incident, which follows in full
    ]
    text = ddp_guard("explain", tmp_path / "job").stdout
    ddp_guard("explain", tmp_path / "job", "--html", tmp_path / "night.html")
    for told in (text, (tmp_path / "night.html").read_text()):
        assert re.search(".*".join(map(re.escape, story)), told, re.S), told
    assert re.search(
        r"training +[\d.]+ \w+\n +repeated steps +0 s\n +stalls +[\d.]+ \w+\n +restarts +[\d.]+ \w+\n", text
    )
