"""Holds back a SIGTERM that would end the process at once, for as long as it takes to see why it came.

A launcher answers the death of one rank with SIGTERM to the others. Lightning has a handler for it, but only once its
loops run, and a job under ``guard()`` may have none. A handler in Python would not do: it cannot run while the main
thread waits in the backend. faulthandler's is written in C, and here it writes to a pipe that the watchdog reads.
"""

import os
import signal

from lightning_ddp_guard.monitor.node.dumps import DumpOnSignal, free_signals


class SigtermTrap:
    """Holds back a SIGTERM that has no handler, until the watchdog has seen whether a fault came first.

    The main thread makes and closes it. In between the watchdog may use it.
    """

    def __init__(self) -> None:
        self._pipe: tuple[int, int] | None = None
        self._handler: DumpOnSignal | None = None
        self._has_fired = False

    def set(self) -> None:
        """Not where somebody handles or ignores the signal, as a container's first process does by default."""
        is_default = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        if is_default and signal.SIGTERM in free_signals() and os.getpid() != 1:
            self._pipe = os.pipe()
            for end in self._pipe:
                os.set_blocking(end, False)
            self._handler = DumpOnSignal(signal.SIGTERM, self._pipe[1])

    def has_fired(self) -> bool:
        if self._pipe is not None and not self._has_fired:
            try:
                self._has_fired = bool(os.read(self._pipe[0], 1))
            except BlockingIOError:
                return False
        return self._has_fired

    def remove(self) -> None:
        if self._handler is not None:
            self._handler.remove()

    def close(self) -> None:
        self.remove()
        pipe, self._pipe = self._pipe, None
        for end in pipe or ():
            os.close(end)
