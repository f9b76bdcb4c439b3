"""The way to the other nodes: connections to the process group's store, and what their state tells of the far end."""

import contextlib
import select
import socket
from datetime import timedelta

import psutil
from torch.distributed import HashStore, PrefixStore, Store, TCPStore

_CONNECT_S = 10.0
_ESTABLISHED = "01"


class Wire:
    """Keys live under a prefix of this attempt's own. Any method may block or raise while the store is in trouble."""

    def __init__(self, store: Store, prefix: str, rank_zero_hosts: bool) -> None:
        self.rank_zero_hosts = rank_zero_hosts
        self._shared, self._prefix = _unwrapped(store), prefix
        self._server = self._shared if isinstance(self._shared, TCPStore) else None
        self._closed = HashStore()  # made now: `close` may run while the interpreter shuts down
        self._clients: dict[str, Store] = {}
        self.line: str | None = None  # the address of this process's idle connection, as the kernel's table spells it
        self._line: socket.socket | None = None
        self._lines_at_start: set[str] = set()

    @property
    def shared(self) -> Store:
        """The process group's own client: for brief calls only, since a call holds its client."""
        return PrefixStore(self._prefix, self._shared)

    def client(self, purpose: str) -> Store:
        """A connection for one thread. It is made once: each costs the server a reverse DNS look-up."""
        if purpose not in self._clients:
            client = self._shared
            if self._server is not None:
                client = TCPStore(self._server.host, self._server.port, timeout=timedelta(seconds=_CONNECT_S))
                client.set_timeout(timedelta(days=24))  # about the most that fits poll()'s milliseconds
            self._clients[purpose] = PrefixStore(self._prefix, client)
        return self._clients[purpose]

    def reconnect(self, purpose: str) -> None:
        self._clients.pop(purpose, None)

    def open_line(self) -> None:
        """Hold an idle connection to the server.

        The kernel closes it when either end dies. That tells death from a held GIL, and does so without a store call,
        whose failure would put a C++ stack trace into the log of a job that has merely ended.
        """
        if self._server is None:
            return
        self._line = socket.create_connection((self._server.host, self._server.port), _CONNECT_S)
        self._line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        host, port, *_ = self._line.getsockname()
        packed = socket.inet_pton(self._line.family, host.partition("%")[0])
        self.line = f"{packed[-4:][::-1].hex().upper()}:{port:04X}"

    def close_line(self) -> None:
        if self._line is not None:
            self._line.close()
            self._line = None

    def close(self) -> None:
        """Let go of the store at once, whoever still refers to this wire: its server may be in this process."""
        self.close_line()
        self._shared, self._server, self._clients = self._closed, None, {}

    def server_is_gone(self) -> bool:
        """Whether the line has dropped and the server refuses a new one."""
        try:
            if self._line is not None:
                poller = select.poll()
                poller.register(self._line, select.POLLIN)
                if not poller.poll(0):
                    return False
                self.close_line()
            self.open_line()
        except ConnectionRefusedError:
            return True
        return False

    def note_lines(self) -> None:
        """On the server's host, once every node has its line. One behind address translation is never seen to drop."""
        self._lines_at_start = self._established()

    def dropped_lines(self) -> list[str]:
        return sorted(self._lines_at_start - self._established()) if self._lines_at_start else []

    def _established(self) -> set[str]:
        """The far ends of the server's connections. Empty unless the server is on this host."""
        found = set()
        for table in ("/proc/net/tcp", "/proc/net/tcp6") if self._server else ():
            with contextlib.suppress(OSError), open(table) as lines:
                for _, near, far, state, *_ in map(str.split, lines):
                    if state == _ESTABLISHED and self._server and near.endswith(f":{self._server.port:04X}"):
                        found.add(far[-13:])  # an IPv4 peer of an IPv6 socket ends the same way
        return found


def hosts_store(store: Store) -> bool:
    """Whether the store's server runs in this process, and not, say, in torchrun's agent."""
    server = _unwrapped(store)
    process = psutil.Process()
    with contextlib.suppress(psutil.Error, OSError):
        connections = (getattr(process, "net_connections", None) or process.connections)("tcp")  # psutil < 6
        return isinstance(server, TCPStore) and any(
            each.status == psutil.CONN_LISTEN and each.laddr.port == server.port for each in connections
        )
    return False


def _unwrapped(store: Store) -> Store:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store
