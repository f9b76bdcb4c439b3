"""The process behind an ``ExitTimer``: it ends its parent once that has run for some time. It imports no package.

Its arguments are the parent's pid, the seconds, the signal that makes the parent exit, and a line to print. It starts
with every signal blocked, and SIGUSR1 starts the time again.
"""

import os
import select
import signal
import sys
import time

_TICK = 0.1  # it counts ticks and reads no clock, so being suspended with the job costs it one at the most
_LAST_WORD = 1.0  # for a standard error that nobody may be reading, and again for the signal to work


def _is_stopped(pid: int) -> bool:
    """By a signal or a debugger. Whoever suspends the ranks may not know of their children."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return stat.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except (OSError, IndexError):
        return False


def _outlives(parent: int, seconds: float) -> bool:
    """Count down, and return whether the parent is still there."""
    left = seconds
    while os.getppid() == parent:
        if signal.SIGUSR1 in signal.sigpending():
            signal.sigwait({signal.SIGUSR1})
            left = seconds
        if left <= 0:
            return True
        time.sleep(_TICK)
        if not _is_stopped(parent):
            left -= _TICK
    return False


def main(parent: int, seconds: float, exit_signal: int, line: str) -> None:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # the backend's sockets must close when the rank dies
    if not _outlives(parent, seconds):
        return
    try:
        if select.select([], [2], [], _LAST_WORD)[1]:
            os.write(2, os.fsencode(f"{line}\n"))
    finally:
        os.kill(parent, exit_signal)
        if _outlives(parent, _LAST_WORD):
            os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
