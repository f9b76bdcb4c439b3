"""A deadline that needs no interpreter: it ends the process even if a thread holds the GIL, or Python is shutting down.

It is faulthandler's timer, of which a process has one. That can print nothing but every thread's stack, so its output
goes to a shell that waits beside the rank and prints one line in its place.
"""

import atexit
import faulthandler
import subprocess
import threading

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard._errors import tolerating

_SCRIPT = 'trap "" TERM INT; read -r _ && printf "%s\\n" "$1" >&2'  # if the rank ends by itself, nothing is read
_STDERR = 2


class ExitTimer:
    """One thread at a time uses it. ``reason`` completes the line, and ``{}`` in it stands for the time."""

    def __init__(self, seconds: float, reason: str) -> None:
        self._seconds = seconds
        self._line = f"ddp-guard: ending this process: {reason.format(format_duration(seconds))}."
        self._printer: subprocess.Popen[bytes] | None = None
        self._is_armed = False

    def arm(self) -> None:
        """Start the time, or start it again."""
        if not self._is_armed:
            with tolerating(OSError, when="starting the process that prints the timer's line"):
                command = ["/bin/sh", "-c", _SCRIPT, "ddp-guard", self._line]
                self._printer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        self._is_armed = True
        output = self._printer.stdin if self._printer else None
        with tolerating(RuntimeError, OSError, when="starting the timer's thread"):
            faulthandler.dump_traceback_later(self._seconds, exit=True, file=output or _STDERR)

    def disarm(self) -> None:
        if self._is_armed:
            faulthandler.cancel_dump_traceback_later()
        printer, self._printer, self._is_armed = self._printer, None, False
        if printer is not None:
            with printer:
                printer.kill()  # a forked child may hold the pipe open


def limit_exit() -> None:
    """The job has been stopped, and this process is on its way out. See that it gets there."""
    ours = (threading.main_thread(), threading.current_thread())
    if names := [thread.name for thread in threading.enumerate() if not thread.daemon and thread not in ours]:
        shown = ascii(names[0]).replace("{", "{{").replace("}", "}}")
        ExitTimer(TIMING.threads_exit, f"the job has been stopped, and its thread {shown} still runs after {{}}").arm()
        atexit.register(_limit_exit_handlers)  # the last to be registered is the first to run
    else:
        _limit_exit_handlers()


def _limit_exit_handlers() -> None:
    ExitTimer(TIMING.interpreter_exit, "the job has been stopped, and Python has not exited after {}").arm()
