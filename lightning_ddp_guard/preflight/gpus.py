"""Why there is no GPU, and whether one sits idle. Only ``examine`` costs anything, and it runs after a failure."""

import contextlib
import errno
import glob
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from lightning_ddp_guard.preflight.launchers import Environ, number
from lightning_ddp_guard.preflight.records import parse, startup_incident
from lightning_ddp_guard.records.findings import Finding
from lightning_ddp_guard.records.incident import Incident

_DRIVER_S = 30
_NO_DEVICE, _NOT_READY, _MISMATCH = 100, 802, 803  # values of CUresult
_ALLOCATIONS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")
_REQUESTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS")


@dataclass(frozen=True)
class Driver:
    found: bool
    version: int = 0  # the newest CUDA that it supports: 12040 is 12.4
    status: int = 0  # of cuInit
    count: int = 0


@dataclass(frozen=True)
class Machine:
    torch: str
    cuda: str | None  # the CUDA that torch was built for
    rocm: bool = False
    count: int = 0  # the devices that torch sees
    driver: Driver | None = None  # None: not asked, or no answer
    denied: bool = False  # the device files exist, and none may be opened


class Cause(NamedTuple):
    summary: str
    fix: str


def allocated(environ: Environ) -> int:
    """How many GPUs SLURM gave the job on this node."""
    if (count := number(environ, "SLURM_GPUS_ON_NODE")) is not None:
        return count
    for name in _ALLOCATIONS:
        if listing := environ.get(name, "").strip():
            return len(listing.split(","))
    return int(any(environ.get(name, "").rpartition(":")[2].strip() not in ("", "0") for name in _REQUESTS))


def hidden(environ: Environ) -> bool:
    return environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")


def examine() -> Machine:
    cuda = torch.version.cuda
    if cuda is None:
        return Machine(torch.__version__, None, bool(torch.version.hip), torch.cuda.device_count())
    return Machine(torch.__version__, cuda, False, torch.cuda.device_count(), ask_the_driver(), _denied())


def ask_the_driver() -> Driver | None:
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_driver.py"))]
        return parse(Driver, subprocess.run(command, capture_output=True, text=True, timeout=_DRIVER_S).stdout)
    return None


def _denied(pattern: str = "/dev/nvidia[0-9]*") -> bool:
    refusals = []
    for path in glob.glob(pattern):
        try:
            os.close(os.open(path, os.O_RDWR))
        except OSError as error:
            refusals.append(error.errno in (errno.EPERM, errno.EACCES))
        else:
            return False
    return any(refusals)


def causes(machine: Machine, environ: Environ) -> list[Cause]:
    """Everything that keeps this process from its GPU. Each must be mended, so all are listed."""
    found = [cause for rule in _RULES if (cause := rule(machine, environ))]
    return found or list(filter(None, [_nothing_seen(machine, environ)]))


def _works(machine: Machine) -> bool:
    return machine.count > 0 and (machine.driver is None or machine.driver.status == 0)


def _cpu_build(machine: Machine, environ: Environ) -> Cause | None:
    if machine.cuda or machine.rocm:
        return None
    return Cause(
        f"torch {machine.torch} is a CPU build",
        f"Install a CUDA build of torch for {sys.executable}. An install on a node with no GPU may pick this one.",
    )


def _not_requested(machine: Machine, environ: Environ) -> Cause | None:
    if "SLURM_JOB_ID" not in environ or allocated(environ) or _works(machine):
        return None
    return Cause(
        "SLURM gave this job no GPU",
        "Ask for them: --gres=gpu:N or --gpus-per-node=N, in submitit gpus_per_node=N, on a partition that has some.",
    )


def _hidden(machine: Machine, environ: Environ) -> Cause | None:
    if not hidden(environ):
        return None
    return Cause(
        f"CUDA_VISIBLE_DEVICES is {environ['CUDA_VISIBLE_DEVICES'] or 'empty'}, which hides every GPU",
        "Unset it, also in the shell that submits the job: the job inherits that shell's variables.",
    )


def _driver(machine: Machine, environ: Environ) -> Cause | None:
    driver = machine.driver
    if driver is None or machine.cuda is None:
        return None
    if not driver.found:
        return Cause(
            "the NVIDIA driver (libcuda.so.1) is not there",
            "Run on a GPU node. A container needs --gpus all (Docker) or --nv (Apptainer).",
        )
    supported = (driver.version // 1000, driver.version % 1000 // 10)
    needed = tuple(int(part) for part in machine.cuda.split(".")[:2])
    # Within one major version a newer CUDA runs on an older driver.
    if driver.version and supported[0] < needed[0]:
        return Cause(
            f"the driver supports CUDA {supported[0]}.{supported[1]}, but torch was built for CUDA {machine.cuda}",
            f"Install a torch built for CUDA {supported[0]}.{supported[1]} or older, or update the driver.",
        )
    if driver.status == _NOT_READY:
        return Cause(
            "cuInit gives error 802: the NVSwitch fabric is not ready",
            "Have nvidia-fabricmanager started on this node, in the driver's own version.",
        )
    if driver.status == _MISMATCH:
        return Cause(
            "cuInit gives error 803: libcuda and the kernel's driver differ in version",
            "Reboot after a driver update, or take the stray libcuda off LD_LIBRARY_PATH.",
        )
    if driver.status not in (0, _NO_DEVICE) and not machine.denied:
        return Cause(f"cuInit gives error {driver.status}", "Run nvidia-smi and dmesg on this node.")
    return None


def _denied_access(machine: Machine, environ: Environ) -> Cause | None:
    if not machine.denied:
        return None
    return Cause(
        "this process may not open /dev/nvidia*: its cgroup or user has no access",
        "Ask for the GPUs in the job step itself (srun --gres=gpu:N), or give them to the container.",
    )


def _one_per_task(machine: Machine, environ: Environ) -> Cause | None:
    tasks = number(environ, "LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE") or 1
    listed = environ.get("CUDA_VISIBLE_DEVICES", "")
    seen = machine.count or (len(listed.split(",")) if listed and not hidden(environ) else 0)
    if not 0 < seen < tasks:
        return None
    return Cause(
        f"this task sees {seen} GPU{'s' * (seen > 1)}, but the node runs {tasks} tasks",
        f"Lightning needs every task to see all of the node's GPUs. Ask for --gpus-per-node={tasks}, and leave out "
        "--gpus-per-task and --gpu-bind.",
    )


def _nothing_seen(machine: Machine, environ: Environ) -> Cause | None:
    if _works(machine):
        return None
    listed = environ.get("CUDA_VISIBLE_DEVICES")
    return Cause(
        "the driver shows no GPU" + (f" for CUDA_VISIBLE_DEVICES={listed}" if listed else ""),
        "Compare with `nvidia-smi -L` inside the job.",
    )


_RULES = (_not_requested, _hidden, _cpu_build, _driver, _denied_access, _one_per_task)


def together(found: Sequence[Cause]) -> Cause:
    return Cause("; ".join(cause.summary for cause in found), " ".join(cause.fix for cause in found))


def blame(error: Exception, rank: int) -> Incident | None:
    """NVML can count GPUs that CUDA cannot start, so a job may get as far as its device or NCCL before it fails."""
    if not any(word in str(error).lower() for word in ("gpu", "cuda", "nvidia", "nccl")):
        return None
    if not (found := causes(examine(), os.environ)):
        return None
    cause = together(found)
    return startup_incident([rank], f"rank {rank} ({socket.gethostname()}) has no GPU: {cause.summary}", cause.fix)


def unused(given: int, used: int, cause: Cause | None) -> Finding | None:
    """``given`` GPUs were allocated on this node, and the Trainer uses ``used`` of them."""
    if used >= given:
        return None
    have = f"{given} GPU{'s were' if given > 1 else ' was'} allocated on this node"
    if used:
        return Finding("gpu-unused", f"{have}, but the Trainer uses {used}", f"Set devices={given}, or ask for fewer.")
    if cause:
        return Finding("gpu-unused", f"{have}, but training runs on the CPU: {cause.summary}", cause.fix)
    return Finding("gpu-unused", f"{have}, but training runs on the CPU", "Set accelerator='gpu', or ask for no GPU.")
