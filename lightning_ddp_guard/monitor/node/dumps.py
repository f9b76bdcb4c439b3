"""Stacks of ranks that cannot run Python. faulthandler writes them into shared memory, at a crash or on a signal."""

import contextlib
import ctypes
import faulthandler
import os
import platform
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from lightning_ddp_guard._errors import tolerating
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
            faulthandler.register(_STACK_SIGNAL, memory.descriptor)
            undo.callback(faulthandler.unregister, _STACK_SIGNAL)
        if free >= _FATAL and not faulthandler.is_enabled():
            faulthandler.enable(memory.descriptor)
            undo.callback(faulthandler.disable)
        yield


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
