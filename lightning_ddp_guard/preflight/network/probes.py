"""Whether a port can be reached, and why not: a listener that says who it is, and a caller that checks."""

import contextlib
import errno
import functools
import math
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Sequence

from lightning_ddp_guard._deadlines import TIMING, NoThread, Task, now
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.preflight.records import Endpoint, Library


class ProbeListener:
    """Greets every caller with a token, so that another machine with the same address is not taken for this one.

    It serves on a thread of its own until its maker calls ``close``.
    """

    def __init__(self, server: socket.socket) -> None:
        self._token = secrets.token_hex(8)
        self._server = server
        self._wake, self._woken = socket.socketpair()
        self._task: Task[None] | None = None
        with tolerating(NoThread, when="serving probes"):  # the kernel still connects them, which is enough
            self._task = Task(self._serve, "probe-listener")

    def endpoint(self, library: Library, address: str, spare: bool = False) -> Endpoint:
        return Endpoint(socket.gethostname(), library, address, self._server.getsockname()[1], self._token, spare)

    def _serve(self) -> None:
        self._server.setblocking(False)
        poll = select.poll()
        for source in (self._server, self._woken):
            poll.register(source, select.POLLIN)
        with contextlib.ExitStack() as callers:
            # Callers hang up first. Otherwise this port would be left in TIME_WAIT just as the backend wants it.
            while self._woken.fileno() not in dict(poll.poll()):
                with tolerating(OSError, when="answering a probe"):
                    callers.enter_context(self._server.accept()[0]).send(self._token.encode())

    def close(self) -> None:
        self._wake.send(b"x")
        if self._task is not None:
            self._task.finished(wait=TIMING.tidy)
        for end in (self._server, self._wake, self._woken):
            end.close()


def describe(error: OSError) -> str:
    """Why a connection failed, in the system's words and with no address."""
    if isinstance(error, TimeoutError):
        return "no answer"
    if error.errno and error.errno in errno.errorcode:
        return os.strerror(error.errno)
    return str(error.strerror or error)


def is_shortage(error: OSError) -> bool:
    """Whether the caller has run out of something, which says nothing about the path."""
    return error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)


def dial(host: str, port: int) -> tuple[str, str]:
    """Connect and hang up. Returns the addresses of the near and the far end, or raises OSError."""
    try:
        connection = socket.create_connection((host, port), TIMING.dial)
    except UnicodeError:
        raise OSError("that is not a host name") from None
    with connection:
        near, far = connection.getsockname(), connection.getpeername()
        if near == far:  # the kernel lent us the very port that we called: give it back at once
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            raise ConnectionRefusedError("Connection refused")
    return near[0].removeprefix("::ffff:"), far[0].removeprefix("::ffff:")


def reach(target: Endpoint) -> str:
    """Return why ``target`` cannot be reached, or "". Raises OSError for a shortage."""
    start = now()
    while (failure := _call(target)) and now() - start < TIMING.probe_refusal:
        time.sleep(0.25)
    return failure


def reach_all(targets: Sequence[Endpoint]) -> tuple[str, ...]:
    """``reach`` for each, all at the same time."""
    tasks = [Task(functools.partial(reach, target), "probe", or_inline=True) for target in targets]
    for task in tasks:
        task.finished(wait=math.inf)
    return tuple(task.result() for task in tasks)


def _call(target: Endpoint) -> str:
    try:
        with socket.create_connection((target.address, target.port), TIMING.probe_silence) as connection:
            try:
                greeting = connection.recv(len(target.token))
            except TimeoutError:
                return ""  # the path is open; the other process may only be busy
    except OSError as error:
        if is_shortage(error):
            raise
        return describe(error)
    if greeting and target.token.encode().startswith(greeting):
        return ""
    return "something else answers at that address"
