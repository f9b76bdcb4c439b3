"""A named pipe on which a thread sleeps until another rank of its node has news."""

import contextlib
import os
import select


class Doorbell:
    def __init__(self, listening: int, ringing: int) -> None:
        self._listening, self._ringing = listening, ringing

    @classmethod
    def create(cls, path: str | None) -> "Doorbell":
        """A new bell at ``path``, or a private one for None. Raises OSError."""
        if path is not None:
            os.mkfifo(path, 0o600)
            return cls.attach(path)
        ends = os.pipe()
        for end in ends:
            os.set_blocking(end, False)
        return cls(*ends)

    @classmethod
    def attach(cls, path: str) -> "Doorbell":
        descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)  # both ways, so that a dead peer raises no SIGPIPE
        return cls(descriptor, descriptor)

    def __del__(self) -> None:
        for descriptor in {self._listening, self._ringing}:
            with contextlib.suppress(Exception):
                os.close(descriptor)

    def ring(self) -> None:
        try:  # noqa: SIM105 - on the gate's fast path
            os.write(self._ringing, b"\0")
        except BlockingIOError:
            pass

    def wait(self, seconds: float) -> None:
        """Sleep until a ring, or for that long. Signal handlers run meanwhile."""
        poller = select.poll()  # select() fails on descriptors above 1023
        poller.register(self._listening, select.POLLIN)
        if poller.poll(seconds * 1000):
            os.read(self._listening, 4096)
