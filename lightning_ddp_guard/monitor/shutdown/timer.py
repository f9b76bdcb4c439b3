"""A deadline that needs no interpreter: it ends the process even if a thread holds the GIL, or Python is shutting down.

A child process keeps the time (``_countdown.py``). From within, a held GIL and a suspension look the same, and every
timer of the kernel's runs on through a suspension. From outside they can be told apart.
"""

import atexit
import ctypes
import faulthandler
import os
import signal
import sys
import threading
from pathlib import Path

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard._errors import log, tolerating
from lightning_ddp_guard.monitor.node.dumps import free_signals

_COUNTDOWN = str(Path(__file__).with_name("_countdown.py"))
_STDERR = 2

_latest: list["ExitTimer"] = []  # the last to be armed in this process, if any


class ExitTimer:
    """Ends the process unless it is wound up or disarmed in time, even with the GIL held.

    One thread at a time uses it. ``reason`` completes the line, and ``{}`` in it stands for the time.
    """

    def __init__(self, seconds: float, reason: str) -> None:
        self._seconds = seconds
        self._line = f"ddp-guard: ending this process: {reason.format(format_duration(seconds))}."
        self._child: int | None = None
        self._uses_faulthandler = self._uses_hangup = False

    def arm(self) -> None:
        """Start the time, or start it again. Any other timer of this process is disarmed."""
        if self not in _latest:
            while _latest:
                _latest.pop().disarm()
            _latest.append(self)
        if self._child is not None:
            with tolerating(OSError, when="starting the exit timer again"):
                os.kill(self._child, signal.SIGUSR1)
            return
        if not self._uses_faulthandler:
            try:
                self._child = self._start_child()
                return
            except OSError:
                log.debug("The exit timer has no process, so it will count a suspension too", exc_info=True)
                self._uses_faulthandler = True
        with tolerating(RuntimeError, OSError, when="starting the timer's thread"):
            faulthandler.dump_traceback_later(self._seconds, exit=True, file=_STDERR)

    def disarm(self) -> None:
        if self._uses_faulthandler:
            faulthandler.cancel_dump_traceback_later()
        child, self._child, self._uses_faulthandler = self._child, None, False
        if child is not None:
            with tolerating(OSError, when="ending the exit timer"):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
        if self._uses_hangup and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
            _set_hangup_handler(None)
        self._uses_hangup = False

    def _start_child(self) -> int:
        # A handler is passed its signal's number. So `_exit` answers SIGHUP with status 1, that of a stopped job.
        self._uses_hangup = signal.getsignal(signal.SIGHUP) is signal.SIG_DFL and signal.SIGHUP in free_signals()
        if self._uses_hangup:
            _set_hangup_handler("_exit")
        exit_signal = signal.SIGHUP if self._uses_hangup else signal.SIGKILL
        arguments = map(str, (os.getpid(), self._seconds, int(exit_signal), self._line))
        command = [sys.executable, "-I", "-S", _COUNTDOWN, *arguments]
        # A launcher signals a rank's children with it, and may do so before this one could set a handler.
        return os.posix_spawn(sys.executable, command, os.environ, setsigmask=signal.valid_signals())


def _set_hangup_handler(function: str | None) -> None:
    """Have a function of libc handle SIGHUP, or restore the default."""
    libc = ctypes.CDLL(None)
    libc.signal(int(signal.SIGHUP), function and libc[function])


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


os.register_at_fork(after_in_child=_latest.clear)
