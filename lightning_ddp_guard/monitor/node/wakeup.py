"""A pipe on which a thread sleeps until another thread, or another rank of its node, has news for it."""

import os
import select
import threading
import weakref

_thread = threading.local()


def wakeups_sent() -> int:
    """By this thread, at one byte each."""
    return getattr(_thread, "sent", 0)


class Wakeup:
    """A pipe on which a thread sleeps until it is woken.

    One thread waits. Any thread of any rank may wake it, even from a signal handler: no lock is involved.
    """

    def __init__(self, reading: int, writing: int) -> None:
        self._reading, self._writing = reading, writing
        for descriptor in {reading, writing}:
            os.set_blocking(descriptor, False)
            weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def private(cls) -> "Wakeup":
        return cls(*os.pipe())

    @classmethod
    def attach(cls, path: str) -> "Wakeup":
        descriptor = os.open(path, os.O_RDWR)  # both ways, so that a dead peer raises no SIGPIPE
        return cls(descriptor, descriptor)

    def wake(self) -> None:
        try:
            _thread.sent = os.write(self._writing, b"\0") + wakeups_sent()
        except BlockingIOError:
            return  # the pipe is full of calls to wake already

    def wait(self, seconds: float) -> None:
        """Sleep until woken, or for that long. Signal handlers run meanwhile."""
        poller = select.poll()  # select() fails on descriptors above 1023
        poller.register(self._reading, select.POLLIN)
        if poller.poll(seconds * 1000):
            os.read(self._reading, 4096)
