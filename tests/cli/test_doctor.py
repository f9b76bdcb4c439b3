import json
import os
import socket
import sys

import pytest
import torch
from click.testing import CliRunner

from lightning_ddp_guard.cli import app
from tests.harness import run_ranks
from tests.preflight.parts import needs_helper, unused_range


def doctor(*options, absent=None, without=()):
    """Return the exit status and the standard output."""
    name = f"out{os.environ['RANK']}"
    if os.environ["RANK"] == absent:
        return None
    for variable in without:
        del os.environ[variable]
    with open(name, "w+") as out:
        sys.stdout.flush()
        os.dup2(out.fileno(), 1)
        code = app(["doctor", *options], standalone_mode=False)
        out.seek(0)
        return code, out.read()


def alone(*options):
    return doctor(*options, without=("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"))


def without_rank_1(*options):
    return doctor(*options, absent="1")


def results(text):
    report = json.loads(text)
    return report["ok"], {check["name"]: check["status"] for check in report["checks"]}


def test_alone_it_prints_a_table():
    [(code, text)] = run_ranks(alone, "--cpu", ranks=1).values
    assert code == 0
    assert [line.split()[:2] for line in text.splitlines()[:3]] == [
        ["check", "result"],
        ["versions", "ok"],
        ["launcher", "ok"],
    ]


@needs_helper
def test_rank_0_speaks_for_a_healthy_job():
    options = ("--json", "--cpu", "--port-range={}-{}".format(*unused_range(4)))
    (code, text), other = run_ranks(doctor, *options, nodes=2).values
    assert (code, other) == (0, (0, ""))
    passed = dict.fromkeys(("versions", "launcher", "port range", "roll call", "paths", "process group"), "ok")
    assert results(text) == (True, {**passed, "gpu": "skip"})
    assert json.loads(text)["checks"][0]["hosts"] == ["node0", "node1"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_an_allocated_gpu_that_is_missing_fails_every_rank_but_the_other_checks_run():
    (code, text), other = run_ranks(doctor, "--json", env={"SLURM_JOB_GPUS": "0"}).values
    ok, checks = results(text)
    assert (code, other, ok, checks["gpu"], checks["process group"]) == (1, (1, ""), False, "fail", "ok")


def test_an_absent_rank_fails_the_roll_call():
    (code, text), _ = run_ranks(without_rank_1, "--cpu", "--timeout=0.3s").values
    assert code == 1
    assert "rank 1: " in text


@needs_helper
def test_a_used_up_range_and_wrong_trainer_arguments_are_failures():
    low, _ = unused_range(1)
    with socket.create_server(("", low)):
        [(code, text)] = run_ranks(
            alone, "--json", "--cpu", "--num-nodes=2", f"--port-range={low}-{low}", ranks=1
        ).values
    checks = results(text)[1]
    assert (code, checks["port range"], checks["launcher"]) == (1, "fail", "fail")


@pytest.mark.parametrize("option", ["--port-range=20100-20000", "--port-range=80", "--timeout=soon", "--devices=0"])
def test_a_bad_option_exits_with_2(option):
    assert CliRunner().invoke(app, ["doctor", option]).exit_code == 2
