"""Stacks of ranks that cannot run Python: faulthandler writes them into the journal, at a crash or on a signal."""

import contextlib
import faulthandler
import re
import signal
from collections.abc import Iterator

from lightning_ddp_guard.monitor.journal import Journal

# Ignored by default, so it is harmless to send to a rank that has no handler for it.
STACK_SIGNAL = signal.SIGURG

_FATAL = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)


@contextlib.contextmanager
def recording(journal: Journal) -> Iterator[None]:
    """Signals that somebody already handles are left alone: a JVM, for one, lives on SIGSEGV."""
    with contextlib.ExitStack() as undo:
        caught = _caught_signals()
        if journal.descriptor is not None and not caught & {STACK_SIGNAL}:
            faulthandler.register(STACK_SIGNAL, journal.descriptor)
            undo.callback(faulthandler.unregister, STACK_SIGNAL)
        if journal.descriptor is not None and not caught & set(_FATAL) and not faulthandler.is_enabled():
            faulthandler.enable(journal.descriptor)
            undo.callback(faulthandler.disable)
        yield


def _caught_signals() -> set[int]:
    """Also those caught by native code, of which the signal module knows nothing. All, where that cannot be told."""
    mask = -1
    with contextlib.suppress(OSError), open("/proc/self/status") as status:
        mask = next((int(line.split()[1], 16) for line in status if line.startswith("SigCgt:")), -1)
    return {number for number in (STACK_SIGNAL, *_FATAL) if mask >> (number - 1) & 1}


def parse_dump(dump: str, thread: int) -> tuple[str, list[tuple[str, int, str]]]:
    """The fatal signal's name, if any, and (file, line, function) of ``thread``, outermost first."""
    fatal = re.search(r"Fatal Python error: (.+)", dump)
    stacks = re.findall(rf"[Tt]hread 0x0*{thread:x}\b.*\n((?:  .*\n)*)", dump)
    places = re.findall(r'File "(.*)", line (\d+) in (.*)', stacks[-1] if stacks else "")
    return fatal[1] if fatal else "", [(file, int(line), function) for file, line, function in reversed(places)]
