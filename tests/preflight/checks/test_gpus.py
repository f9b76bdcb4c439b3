import os
import shutil
import subprocess

import pytest

from lightning_ddp_guard.preflight.checks import gpus
from lightning_ddp_guard.preflight.checks.gpus import Driver, Machine
from lightning_ddp_guard.preflight.records import Problem

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0,1"}


def machine(count=0, version=12080, status=0, cuda="12.8", **facts):
    return Machine("2.9.0", cuda, count=count, **{"driver": Driver(True, version, status, count)} | facts)


@pytest.mark.parametrize(
    ("facts", "environ", "words"),
    [
        (Machine("2.9.0+cpu", None), JOB, ["CPU build"]),
        (machine(status=100), {"SLURM_JOB_ID": "7"}, ["SLURM gave this job no GPU"]),
        (machine(status=100), {**JOB, "CUDA_VISIBLE_DEVICES": ""}, ["CUDA_VISIBLE_DEVICES is empty"]),
        (machine(2, version=12040, cuda="13.0"), JOB, ["supports CUDA 12.4, but torch was built for CUDA 13.0"]),
        (machine(8, status=802), JOB, ["802"]),
        (machine(status=803), JOB, ["803"]),
        (machine(status=999), JOB, ["error 999"]),
        (machine(status=100, denied=True), JOB, ["cgroup"]),
        (machine(driver=Driver(False)), {}, ["libcuda"]),
        (machine(1), {**JOB, "SLURM_NTASKS_PER_NODE": "4"}, ["sees 1 GPU, but the node runs 4 tasks"]),
        (machine(status=100), {"CUDA_VISIBLE_DEVICES": "7"}, ["no GPU for CUDA_VISIBLE_DEVICES=7"]),
        (Machine("2.9.0+cpu", None), {"SLURM_JOB_ID": "7"}, ["gave this job no GPU", "CPU build"]),
        (machine(2), JOB, []),
        (machine(2, version=12020), JOB, []),  # an older driver of the same major version works
        (machine(2), {"SLURM_JOB_ID": "7"}, []),  # a cluster whose GPUs are no GRES
        (Machine("2.9.0+rocm", None, rocm=True, count=2), JOB, []),
    ],
)
def test_causes(facts, environ, words):
    found = gpus.causes(facts, environ)
    assert len(found) == len(words)
    assert all(expected in cause.summary and cause.fix for expected, cause in zip(words, found, strict=True))


@pytest.mark.parametrize(
    ("environ", "count"),
    [
        ({}, 0),
        ({"SLURM_GPUS_ON_NODE": "4", "SLURM_JOB_GPUS": "0"}, 4),
        ({"SLURM_JOB_GPUS": "0"}, 1),
        ({"SLURM_STEP_GPUS": "2,3"}, 2),
        ({"SLURM_GPUS_PER_NODE": "a100:2"}, 1),
        ({"SLURM_GPUS_PER_NODE": "0", "SLURM_JOB_GPUS": ""}, 0),
    ],
)
def test_allocated(environ, count):
    assert gpus.allocated(environ) == count


def test_unused():
    assert gpus.unused(2, 2, None) is None
    assert "devices=4" in str(gpus.unused(4, 1, None))
    assert "CPU: why" in str(gpus.unused(1, 0, Problem("why", "how")))


def test_an_error_that_is_not_about_gpus_is_not_blamed_on_them(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.blame(ValueError("port must be below 65536"), 3) is None
    assert gpus.blame(ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!"), 3).culprits == [3]


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize(
    ("init", "answer"), [("return 802;", Driver(True, 12040, 802, 0)), ("__builtin_trap();", None)]
)
def test_the_driver_is_asked_in_a_child_that_may_crash(tmp_path, monkeypatch, init, answer):
    source = f"""
        int cuDriverGetVersion(int *version) {{ *version = 12040; return 0; }}
        int cuDeviceGetCount(int *count) {{ return 3; }}
        int cuInit(unsigned flags) {{ {init} }}"""
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    assert gpus.ask_the_driver() == answer
