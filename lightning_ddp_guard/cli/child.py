"""Runs a command as a child that gets each signal once, and ends this process as the child ended.

A signal for this process alone must be passed on. One for the whole job, as from Ctrl-C or SLURM, has reached the child
already, and a second would cut its clean-up short. The two look alike from here, so an idle *sibling* of the
child says whether it has had the signal too.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

_PASSED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2")  # by name: Windows imports this too
# It inherits them blocked. For each number that it reads, it answers whether that signal has come.
_SIBLING = """
import signal, sys
for line in sys.stdin:
    print(int(signal.sigtimedwait([int(line)], 0.1) is not None), flush=True)
"""


def run_child(command: Sequence[str]) -> int:
    """Returns the status as ``Popen`` gives it. Raises OSError if the command cannot be started."""
    sys.stdout.flush()
    awaited = {signal.Signals[name] for name in (*_PASSED, "SIGCHLD")}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    arguments, pipe = [sys.executable, "-I", "-S", "-c", _SIBLING], subprocess.PIPE
    with subprocess.Popen(arguments, stdin=pipe, stdout=pipe, text=True, bufsize=1) as sibling:
        child = subprocess.Popen(command, close_fds=False, preexec_fn=lambda: _unblock(mask))
        while child.poll() is None:
            if (number := signal.sigwait(awaited)) != signal.SIGCHLD and not _has_had(sibling, number):
                child.send_signal(number)
    return child.returncode


def end_as(status: int) -> NoReturn:
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)  # a container's first process ignores its own signal


def _unblock(mask: set[int | signal.Signals]) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _has_had(sibling: "subprocess.Popen[str]", number: int) -> bool:
    assert sibling.stdin is not None
    assert sibling.stdout is not None
    if sibling.poll() is not None:
        return False
    sibling.stdin.write(f"{int(number)}\n")
    return sibling.stdout.readline().strip() == "1"
