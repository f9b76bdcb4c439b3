"""A listener that says who it is, and a caller that checks."""

import contextlib
import errno
import os
import secrets
import select
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from lightning_ddp_guard.preflight.records import Endpoint

SILENCE = "no answer"
_SILENCE_S = 3.5  # long enough for two lost SYN packets to be sent again
_REFUSAL_S = 1.0  # a refusal must last, since rules for a new container can lag behind it


class Beacon:
    """Greets every caller with a token, so that another machine with the same address is not taken for this one."""

    def __init__(self, listener: socket.socket) -> None:
        self.token = secrets.token_hex(8)
        self.port: int = listener.getsockname()[1]
        self._listener = listener
        self._wake, self._woken = socket.socketpair()
        self._thread = threading.Thread(target=self._serve, name="ddp-guard-beacon", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        self._listener.setblocking(False)
        poll = select.poll()
        for source in (self._listener, self._woken):
            poll.register(source, select.POLLIN)
        with contextlib.ExitStack() as callers:
            # Callers hang up first. Otherwise this port would be left in TIME_WAIT just as the backend wants it.
            while self._woken.fileno() not in dict(poll.poll()):
                with contextlib.suppress(OSError):
                    callers.enter_context(self._listener.accept()[0]).send(self.token.encode())

    def close(self) -> None:
        self._wake.send(b"x")
        self._thread.join()
        for end in (self._listener, self._wake, self._woken):
            end.close()


def describe(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return SILENCE
    return os.strerror(error.errno) if error.errno and error.errno in errno.errorcode else str(error.strerror or error)


def reach(target: Endpoint) -> str:
    """Return why ``target`` cannot be reached, or ""."""
    start = time.monotonic()
    while (failure := _call(target)) and time.monotonic() - start < _REFUSAL_S:
        time.sleep(0.25)
    return failure


def reach_all(targets: Sequence[Endpoint]) -> tuple[str, ...]:
    with ThreadPoolExecutor(max(1, len(targets)), "ddp-guard-probe") as pool:
        return tuple(pool.map(reach, targets))


def _call(target: Endpoint) -> str:
    try:
        connection = socket.create_connection((target.address, target.port), _SILENCE_S)
    except OSError as error:
        return describe(error)
    with connection:
        try:
            greeting = connection.recv(len(target.token))
        except TimeoutError:
            return ""  # the path is open; the other process may only be busy
        except OSError as error:
            return describe(error)
    return "" if greeting and target.token.encode().startswith(greeting) else "something else answers at that address"
