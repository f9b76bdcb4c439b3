"""Stacks of ranks that cannot run Python. faulthandler writes them into shared memory, at a crash or on a signal."""

import contextlib
import ctypes
import faulthandler
import io
import os
import platform
import re
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.torch.execution import Line, with_autograd
from lightning_ddp_guard.monitor.node.memory import SharedMemory
from lightning_ddp_guard.monitor.node.ranks import LocalRank

_STACK_SIGNAL = signal.SIGURG  # ignored by default, so it is harmless to a rank that has no handler for it
_FATAL = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL}
# Python cannot signal a thread of another process, and glibc before 2.30 has no function for it either.
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}


@contextlib.contextmanager
def dumping_to(memory: SharedMemory) -> Iterator[None]:
    """Signals that somebody already handles are left alone: a JVM, for one, lives on SIGSEGV."""
    with contextlib.ExitStack() as undo:
        free = free_signals() if memory.descriptor >= 0 else set()
        if _STACK_SIGNAL in free:
            undo.callback(DumpOnSignal(_STACK_SIGNAL, memory.descriptor).remove)
        if free >= _FATAL and not faulthandler.is_enabled():
            undo.enter_context(_dumping_at_a_crash(memory.descriptor))
        yield


def _output(descriptor: int) -> io.FileIO:
    """A file for faulthandler, which keeps it until it is given another.

    So a weak reference to it tells whether a handler is still the guard's, or the user has since set one of their own.
    """
    return io.FileIO(descriptor, "w", closefd=False)


@contextlib.contextmanager
def _dumping_at_a_crash(descriptor: int) -> Iterator[None]:
    output = _output(descriptor)
    faulthandler.enable(output)
    ours = weakref.ref(output)
    del output
    # Scripts ask before they enable it, and the guard's handler is no reason for them not to.
    try:
        with Patches() as patches:
            patches.wrap(faulthandler, "is_enabled", lambda is_enabled, *_: is_enabled() and ours() is None)
            yield
    finally:
        if ours() is not None:
            faulthandler.disable()


class DumpOnSignal:
    """Has faulthandler write every thread's stack to ``descriptor`` on a signal that had no handler."""

    def __init__(self, number: int, descriptor: int) -> None:
        output = _output(descriptor)
        faulthandler.register(number, output, all_threads=True)
        self._number, self._ours = number, weakref.ref(output)

    def remove(self) -> None:
        """Leave in place whatever the user has registered or installed since.

        faulthandler restores the default action, and only Python's main thread can put a handler back. So on another
        thread it does nothing where there is one.
        """
        handler = signal.getsignal(self._number)
        may_install = threading.current_thread() is threading.main_thread()
        if self._ours() is None or not (handler is signal.SIG_DFL or may_install):
            return
        faulthandler.unregister(self._number)
        if handler is not signal.SIG_DFL and handler is not None:
            signal.signal(self._number, handler)


def free_signals() -> set[int]:
    """Those with no handler, not even in native code, which the signal module cannot see. None, if nothing tells."""
    with tolerating(OSError, when="reading the signal handlers"):
        if caught := re.search(rb"SigCgt:\s*(\w+)", Path("/proc/self/status").read_bytes()):
            return {number for number in signal.valid_signals() if not int(caught[1], 16) >> (number - 1) & 1}
    return set()


def request_dump(rank: LocalRank) -> None:
    """Have a silent rank dump its stack, and wake it if it is stopped.

    The signal must go to the main thread itself. One sent to the process is taken by whichever thread wakes first, and
    meanwhile the main thread runs on from the line at which it froze.
    """
    with tolerating(OSError, when="signalling a silent rank"):
        if sys.platform == "linux" and (tgkill := _TGKILL.get(platform.machine())):
            arguments = (tgkill, rank.pid, rank.memory.main.native_thread, _STACK_SIGNAL)
            ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments))
        else:
            os.kill(rank.pid, _STACK_SIGNAL)
        os.kill(rank.pid, signal.SIGCONT)


def read_dump(memory: SharedMemory) -> tuple[str, list[Line]]:
    """The fatal signal's name, if any, and the main thread's stack, outermost frame first."""
    dump = memory.dump()
    fatal = re.search(r"Fatal Python error: (.+)", dump)
    stacks = {}
    for thread, text in re.findall(r"[Tt]hread 0x([0-9a-f]+)\b.*\n((?:  .*\n)*)", dump):
        frames = reversed(re.findall(r'File "(.*)", line (\d+) in (.*)', text))
        stacks[int(thread, 16)] = [(file, int(line), function) for file, line, function in frames]
    main = stacks.pop(memory.main.thread, [])
    return fatal[1] if fatal else "", with_autograd(main, stacks.values())
