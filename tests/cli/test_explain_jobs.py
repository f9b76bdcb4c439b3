"""``explain`` and ``status`` on what real jobs leave."""

import json
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch.utils.data import DataLoader

from tests.cli.reports import ddp_guard
from tests.harness import run_ranks, trainer


class Model(LightningModule):
    def __init__(self, fault):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.fault = fault

    def training_step(self, batch, index):
        if self.fault == "sleep" and self.global_rank == 1 and index == 2:
            time.sleep(300)
        return self.layer(batch).sum()

    def on_train_epoch_end(self):
        if self.global_rank == 1:
            self.all_gather(torch.zeros(3))
        self.trainer.strategy.barrier()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(fault):
    trainer().fit(Model(fault), DataLoader(torch.ones(24, 2), batch_size=2))


def unguarded():
    dist.init_process_group("gloo")
    if dist.get_rank() == 1:
        while len(list(Path().glob("*.done"))) < 2:
            time.sleep(0.05)
        return
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.5))
    try:
        dist.all_reduce(torch.ones(1))
    except RuntimeError:
        sys.excepthook(*sys.exc_info())  # torch's, which labels each line as it does for an uncaught error
    Path(f"{dist.get_rank()}.done").touch()


def test_the_log_of_a_real_gloo_timeout():
    log = run_ranks(unguarded, ranks=3).output
    (found,) = json.loads(ddp_guard("explain", "--json", stdin=log).stdout)["verdicts"]
    assert (found["kind"], found["waiting"], found["suspects"]) == ("gloo-timeout", [0, 2], [1])
    assert found["rows"][0][2].startswith("all_reduce, test_explain_jobs.py:")


def test_a_real_incident(tmp_path):
    outcome = run_ranks(fit, "gather", ranks=3, folder=tmp_path)
    text = ddp_guard("explain", tmp_path / "reports").stdout
    assert outcome.incident["summary"] in text
    assert [line.split()[1] for line in text.splitlines() if "first divergence" in line] == ["all_gather", "barrier"]
    assert json.loads(ddp_guard("explain", tmp_path / "reports", "--json").stdout) == outcome.incident
    assert ddp_guard("explain", tmp_path / "reports", "--html", tmp_path / "page.html").exit_code == 0
    assert "self.all_gather(torch.zeros(3))" in (tmp_path / "page.html").read_text()


def test_status_of_a_running_job_and_after_it_was_killed(tmp_path):
    def status():
        result = ddp_guard("status", tmp_path / "reports", "--json")
        return json.loads(result.stdout) if result.exit_code == 0 else {}

    def watch_then_kill(pids):
        deadline = time.monotonic() + 80
        while time.monotonic() < deadline:
            seen.update(status())
            if seen.get("waiting") == [0, 2] and seen["ranks"][1]["batch"] == 2:
                break
            time.sleep(0.2)
        for stop in (signal.SIGSTOP, signal.SIGKILL):  # frozen first, so that none sees another die
            for pid in pids:
                os.kill(pid, stop)

    seen = {}
    outcome = run_ranks(fit, "sleep", ranks=3, folder=tmp_path, meanwhile=watch_then_kill)
    assert (seen["state"], seen["waiting"], seen["awaited"]) == ("running", [0, 2], [1])
    assert outcome.incident is None
    after = status()
    assert (after["state"], after["awaited"]) == ("ended", [1])
    assert [(rank["stage"], rank["batch"]) for rank in after["ranks"]] == [("train", 2)] * 3
    assert "no incident" in ddp_guard("explain", tmp_path / "reports").stdout
