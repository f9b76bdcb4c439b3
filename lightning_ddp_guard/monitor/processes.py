"""Ending a rank that will not end by itself, with its DataLoader workers and nothing else."""

import contextlib
import os
import signal
from collections.abc import Collection
from typing import NoReturn

import psutil

from lightning_ddp_guard.reporting.terminal import flush


def kill_rank(pid: int, ranks: Collection[int]) -> None:
    """``ranks`` are the pids of the node's ranks: Lightning's launcher makes them children of the first."""
    _kill_workers(pid, ranks)
    with contextlib.suppress(OSError):
        os.kill(pid, signal.SIGKILL)


def exit_now(ranks: Collection[int]) -> NoReturn:
    flush()
    _kill_workers(os.getpid(), ranks)
    os._exit(1)


def _kill_workers(pid: int, ranks: Collection[int]) -> None:
    """Other children, such as a tracker's upload service, see their parent go and finish their work."""
    with contextlib.suppress(psutil.Error, OSError):
        parent = psutil.Process(pid)
        command = parent.cmdline()
        for child in parent.children():
            with contextlib.suppress(psutil.Error):
                line = " ".join(child.cmdline())
                is_worker = child.cmdline() == command or "multiprocessing.spawn" in line or "forkserver" in line
                if is_worker and child.pid not in ranks:
                    for process in [*child.children(recursive=True), child]:
                        process.kill()
