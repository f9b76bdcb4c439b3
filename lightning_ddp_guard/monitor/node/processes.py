"""The ranks as processes: whether one exists, and ending one with its DataLoader workers and nothing else.

``ranks`` are always the pids of the node's ranks, which are spared: Lightning's launcher makes them children of the
first.
"""

import os
import signal
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

import psutil

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.reporting.terminal import flush, say


def is_gone(pid: int) -> bool:
    with tolerating(psutil.Error, OSError, when="looking for a rank's process"):
        try:
            return psutil.Process(pid).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
        except psutil.NoSuchProcess:
            return True
    return False


def exit_status(pid: int) -> int | None:
    """As ``Popen.returncode`` gives it. Linux tells it to anybody, but only until the parent has collected it."""
    with tolerating(OSError, ValueError, when="reading a rank's exit status"):
        state, *_, status = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if state == b"Z" and int(status):  # zero also stands for "not allowed to know"
            return os.waitstatus_to_exitcode(int(status))
    return None


def is_traced(pid: int) -> bool:
    """Whether a native debugger such as gdb has stopped it, which the kernel tells apart from SIGSTOP."""
    with tolerating(psutil.Error, OSError, when="looking for a rank's process"):
        return psutil.Process(pid).status() == psutil.STATUS_TRACING_STOP
    return False


def kill_rank(pid: int, ranks: Collection[int]) -> None:
    _kill_workers(pid, ranks)
    with tolerating(OSError, when="killing a rank"):
        os.kill(pid, signal.SIGKILL)


def exit_now(ranks: Collection[int], line: str) -> NoReturn:
    flush()
    say(line)
    _kill_workers(os.getpid(), ranks)
    os._exit(1)


def _kill_workers(pid: int, ranks: Collection[int]) -> None:
    """Other children, such as a tracker's upload service, see their parent go and finish their work."""
    with tolerating(psutil.Error, OSError, when="listing a rank's workers"):
        parent = psutil.Process(pid)
        command = parent.cmdline()
        for child in parent.children():
            with tolerating(psutil.Error, when="killing a worker"):
                line = " ".join(child.cmdline())
                is_worker = child.cmdline() == command or "multiprocessing.spawn" in line or "forkserver" in line
                if is_worker and child.pid not in ranks:
                    for process in [*child.children(recursive=True), child]:
                        process.kill()
