"""Why there is no GPU, and whether one sits idle.

``examine`` gathers the facts. It starts a child process, so it runs only after something has been found wrong. Each
rule is a pure function of those facts and the environment, and yields the problem that it sees, if any.
"""

import glob
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from msgspec import Struct

from lightning_ddp_guard._deadlines import TIMING, within
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.preflight.checks.launcher import Environ, number
from lightning_ddp_guard.preflight.records import Problem, startup_incident
from lightning_ddp_guard.records import Finding, Incident, decode

_NO_DEVICE, _NOT_READY, _MISMATCH = 100, 802, 803  # values of CUresult
_ALLOCATIONS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_REQUESTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS")


class Driver(Struct, frozen=True):
    """What libcuda answers."""

    found: bool
    version: int = 0  # the newest CUDA that it supports: 12040 is 12.4
    status: int = 0  # of cuInit
    count: int = 0


class Machine(Struct, frozen=True):
    """The facts about this process's GPUs."""

    torch: str
    cuda: str | None  # the CUDA that torch was built for
    rocm: bool = False
    count: int = 0  # the devices that torch sees
    driver: Driver | None = None  # None: not asked, or no answer
    denied: bool = False  # the device files exist, and none may be opened


def allocated(environ: Environ) -> int:
    """How many GPUs SLURM gave the job on this node."""
    if (count := number(environ, "SLURM_GPUS_ON_NODE")) is not None:
        return count
    for name in _ALLOCATIONS:
        if listing := environ.get(name, "").strip():
            return len(listing.split(","))
    return int(any(environ.get(name, "").rpartition(":")[2].strip() not in ("", "0") for name in _REQUESTS))


def hidden(environ: Environ) -> bool:
    """Whether CUDA_VISIBLE_DEVICES hides every GPU."""
    return environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")


def listed(environ: Environ) -> int:
    """How many GPUs CUDA_VISIBLE_DEVICES names."""
    devices = [device for device in environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if device]
    return 0 if hidden(environ) else len(devices)


def requested(devices: object) -> int:
    """The fewest GPUs that the Trainer's ``devices`` argument needs."""
    if isinstance(devices, list):
        return len(devices)
    return int(str(devices)) if str(devices).isdecimal() else 1


def examine() -> Machine:
    if torch.version.cuda is None:
        return Machine(torch.__version__, None, bool(torch.version.hip), torch.cuda.device_count())
    return Machine(torch.__version__, torch.version.cuda, False, torch.cuda.device_count(), ask_the_driver(), _denied())


def ask_the_driver() -> Driver | None:
    with tolerating(OSError, ValueError, subprocess.SubprocessError, when="asking the CUDA driver"):
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_driver.py"))]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
            try:
                return decode(Driver, within(TIMING.driver, child.communicate)[0])
            finally:
                child.kill()
    return None


def _denied() -> bool:
    refused = False
    for path in glob.glob("/dev/nvidia[0-9]*"):
        try:
            os.close(os.open(path, os.O_RDWR))
            return False
        except OSError as error:
            refused |= isinstance(error, PermissionError)
    return refused


def diagnose(machine: Machine, environ: Environ) -> Problem | None:
    """All of the ``causes`` as one, if there is any."""
    if found := causes(machine, environ):
        return Problem("; ".join(cause.summary for cause in found), " ".join(cause.fix for cause in found))
    return None


def causes(machine: Machine, environ: Environ) -> list[Problem]:
    """Everything that keeps this process from its GPU. Each must be mended, so all are listed."""
    found = [cause for rule in _RULES for cause in rule(machine, environ)]
    if found or _works(machine):
        return found
    summary = "the driver shows no GPU"
    if devices := environ.get("CUDA_VISIBLE_DEVICES"):
        summary += f" for CUDA_VISIBLE_DEVICES={devices}"
    return [Problem(summary, "Compare with `nvidia-smi -L` inside the job.")]


def _works(machine: Machine) -> bool:
    return machine.count > 0 and (machine.driver is None or machine.driver.status == 0)


def _not_requested(machine: Machine, environ: Environ) -> Iterator[Problem]:
    if "SLURM_JOB_ID" in environ and not allocated(environ) and not _works(machine):
        yield Problem(
            "SLURM gave this job no GPU",
            "Ask for them: --gres=gpu:N or --gpus-per-node=N, in submitit gpus_per_node=N, on a partition that has "
            "some.",
        )


def _hidden(machine: Machine, environ: Environ) -> Iterator[Problem]:
    if hidden(environ):
        yield Problem(
            f"CUDA_VISIBLE_DEVICES is {environ['CUDA_VISIBLE_DEVICES'] or 'empty'}, which hides every GPU",
            "Unset it, also in the shell that submits the job: the job inherits that shell's variables.",
        )


def _cpu_build(machine: Machine, environ: Environ) -> Iterator[Problem]:
    if not machine.cuda and not machine.rocm:
        yield Problem(
            f"torch {machine.torch} is a CPU build",
            f"Install a CUDA build of torch for {sys.executable}. An install on a node with no GPU may pick this one.",
        )


def _driver(machine: Machine, environ: Environ) -> Iterator[Problem]:
    driver = machine.driver
    if driver is None or machine.cuda is None:
        return
    major, minor = driver.version // 1000, driver.version % 1000 // 10
    if not driver.found:
        yield Problem(
            "the NVIDIA driver (libcuda.so.1) is not there",
            "Run on a GPU node. A container needs --gpus all (Docker) or --nv (Apptainer).",
        )
    # Within one major version a newer CUDA runs on an older driver.
    elif driver.version and major < int(machine.cuda.partition(".")[0]):
        yield Problem(
            f"the driver supports CUDA {major}.{minor}, but torch was built for CUDA {machine.cuda}",
            f"Install a torch built for CUDA {major}.{minor} or older, or update the driver.",
        )
    elif driver.status == _NOT_READY:
        yield Problem(
            "cuInit gives error 802: the NVSwitch fabric is not ready",
            "Have nvidia-fabricmanager started on this node, in the driver's own version.",
        )
    elif driver.status == _MISMATCH:
        yield Problem(
            "cuInit gives error 803: libcuda and the kernel's driver differ in version",
            "Reboot after a driver update, or take the stray libcuda off LD_LIBRARY_PATH.",
        )
    elif driver.status not in (0, _NO_DEVICE) and not machine.denied:
        yield Problem(f"cuInit gives error {driver.status}", "Run nvidia-smi and dmesg on this node.")


def _denied_access(machine: Machine, environ: Environ) -> Iterator[Problem]:
    if machine.denied:
        yield Problem(
            "this process may not open /dev/nvidia*: its cgroup or user has no access",
            "Ask for the GPUs in the job step itself (srun --gres=gpu:N), or give them to the container.",
        )


def _one_per_task(machine: Machine, environ: Environ) -> Iterator[Problem]:
    tasks = number(environ, "LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE") or 1
    seen = machine.count or listed(environ)
    if 0 < seen < tasks:
        yield Problem(
            f"this task sees {seen} GPU{'s' * (seen > 1)}, but the node runs {tasks} tasks",
            f"Lightning needs every task to see all of the node's GPUs. Ask for --gpus-per-node={tasks}, and leave out "
            "--gpus-per-task and --gpu-bind.",
        )


_RULES = (_not_requested, _hidden, _cpu_build, _driver, _denied_access, _one_per_task)


def blame(error: Exception, rank: int) -> Incident | None:
    """NVML can count GPUs that CUDA cannot start, so a job may get as far as its device or NCCL before it fails."""
    if not any(word in str(error).lower() for word in ("gpu", "cuda", "nvidia", "nccl")):
        return None
    if not (cause := diagnose(examine(), os.environ)):
        return None
    return startup_incident([rank], f"rank {rank} ({socket.gethostname()}) has no GPU: {cause.summary}", cause.fix)


def unused(given: int, used: int, cause: Problem | None) -> Finding | None:
    """``given`` GPUs were allocated on this node, and the Trainer uses ``used`` of them."""
    if used >= given:
        return None
    have = f"{given} {'GPUs were' if given > 1 else 'GPU was'} allocated on this node"
    if used:
        return Finding("gpu-unused", f"{have}, but the Trainer uses {used}", f"Set devices={given}, or ask for fewer.")
    if cause:
        return Finding("gpu-unused", f"{have}, but training runs on the CPU: {cause.summary}", cause.fix)
    return Finding("gpu-unused", f"{have}, but training runs on the CPU", "Set accelerator='gpu', or ask for no GPU.")
