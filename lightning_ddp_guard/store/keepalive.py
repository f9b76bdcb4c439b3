"""An idle connection from each node to the store's server, which the kernel closes when either end dies.

That tells a dead process from one that only holds the GIL. It does so without a store call, whose failure would put a
C++ stack trace into the log of a job that has merely ended.
"""

import select
import socket

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._errors import tolerating

_ESTABLISHED = "01"


class Keepalive:
    """``server`` is None for a store that has none. One thread uses it at a time, but any may close it."""

    def __init__(self, server: tuple[str, int] | None) -> None:
        self.server = server
        self.address = ""  # this end, as the kernel's table spells it
        self._socket: socket.socket | None = None
        self._connected_at_start: set[str] = set()

    def open(self) -> None:
        if self.server is None:
            return
        self._socket = socket.create_connection(self.server, TIMING.store_connect)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        host, port, *_ = self._socket.getsockname()
        packed = socket.inet_pton(self._socket.family, host.partition("%")[0])
        self.address = f"{packed[-4:][::-1].hex().upper()}:{port:04X}"

    def close(self) -> None:
        connection, self._socket = self._socket, None
        if connection is not None:
            connection.close()

    def server_is_gone(self) -> bool:
        """Whether the connection has closed and the server refuses a new one. Raises OSError if it cannot tell."""
        if (connection := self._socket) is not None:
            poller = select.poll()
            poller.register(connection, select.POLLIN)
            if not poller.poll(0):
                return False
            self.close()
        try:
            self.open()
        except ConnectionRefusedError:
            return True
        return False

    def note_connections(self) -> None:
        """On the server's host, once every node has connected. One behind address translation is never seen to go."""
        self._connected_at_start = self._connected()

    def closed_connections(self) -> list[str]:
        """The ``address`` of each node that has died since. Empty unless the server is on this host."""
        return sorted(self._connected_at_start - self._connected()) if self._connected_at_start else []

    def _connected(self) -> set[str]:
        if self.server is None:
            return set()
        found, port = set(), f":{self.server[1]:04X}"
        for table in ("/proc/net/tcp", "/proc/net/tcp6"):
            with tolerating(OSError, when="listing the store's connections"), open(table) as lines:
                for _, near, far, state, *_ in map(str.split, lines):
                    if state == _ESTABLISHED and near.endswith(port):
                        found.add(far[-13:])  # an IPv4 peer of an IPv6 socket ends the same way
        return found
