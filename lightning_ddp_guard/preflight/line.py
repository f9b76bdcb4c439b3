"""The connection to the master's store, before there is a process group.

It is the store that ``init_process_group`` will use: rank 0 opens the server first and torch shares it. A store call
can block for ever and cannot be interrupted, so each runs on a thread that the caller may walk away from.
"""

import contextlib
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import psutil
from torch.distributed import TCPStore

from lightning_ddp_guard.preflight.probe import SILENCE, describe
from lightning_ddp_guard.preflight.records import Seat

T = TypeVar("T")

_PREFIX = "ddp_guard/rollcall/"
_DIAL_S = 3.0
_STORE_TIMEOUT = timedelta(seconds=60)


class LineError(Exception):
    """The store cannot be reached, or has gone."""

    def __init__(self, why: str, refused: bool = True) -> None:
        super().__init__(why)
        self.refused = refused  # by a host that is up, as opposed to unknown, silent or walled off


def agent_hosts_store() -> bool:
    """Under torchrun the store is the agent's: it is there before rank 0, and may outlive a restart."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def port_holder(port: int) -> tuple[str, bool]:
    """Describe the process that listens on ``port``, and say whether it runs the same script as this one."""
    with contextlib.suppress(psutil.Error, OSError):
        for entry in psutil.net_connections("tcp"):
            if entry.status == psutil.CONN_LISTEN and entry.laddr and entry.laddr.port == port and entry.pid:
                holder = psutil.Process(entry.pid)
                twin = entry.pid != os.getpid() and holder.cmdline()[:2] == psutil.Process().cmdline()[:2]
                return f"{holder.name()} (pid {entry.pid})", twin
    return "", False


class Line:
    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._server: TCPStore | None = None
        self._store: Any = None
        self._tick: Callable[[], None] = lambda: None
        self.address = self.master = ""

    @property
    def connected(self) -> bool:
        return self._store is not None

    def serve(self) -> None:
        """Open the store's server. Raises RuntimeError if the port is taken."""
        self._server = TCPStore(
            "127.0.0.1",
            self._seat.master_port,
            is_master=True,
            timeout=_STORE_TIMEOUT,
            wait_for_workers=False,
            multi_tenant=True,
            use_libuv=os.environ.get("USE_LIBUV", "0" if os.name == "nt" else "1") == "1",
        )

    def connect(self) -> None:
        """Try once. A plain socket goes first: it tells why it failed, where the store would retry in silence."""
        self.address, self.master = self._aside(self._dial)
        self._store = self._aside(
            lambda: TCPStore(self.master, self._seat.master_port, timeout=_STORE_TIMEOUT, wait_for_workers=False)
        )

    def _dial(self) -> tuple[str, str]:
        try:
            with socket.create_connection((self._seat.master_address, self._seat.master_port), _DIAL_S) as call:
                near, far = call.getsockname(), call.getpeername()
                if near == far:  # the kernel lent us the master's own port: give it back at once
                    call.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    raise LineError("Connection refused")
                return near[0].removeprefix("::ffff:"), far[0].removeprefix("::ffff:")
        except OSError as error:
            raise LineError(describe(error), isinstance(error, ConnectionError)) from None
        except UnicodeError:
            raise LineError("that is not a host name", refused=False) from None

    def hang_up(self) -> None:
        self._store = None

    def close(self) -> None:
        self._store = self._server = None

    def get(self, key: str) -> str:
        """The value, or "" if there is none yet."""
        key = _PREFIX + key
        return self._ask(lambda store: store.get(key).decode(errors="replace") if store.check([key]) else "")

    def set(self, values: dict[str, str]) -> None:
        if values:
            self._ask(lambda store: store.multi_set([_PREFIX + key for key in values], list(values.values())))

    def post(self, key: str, line: str) -> None:
        """Add a line to a list."""
        key = _PREFIX + key
        self._ask(lambda store: (store.append(key, f"{line}\n"), store.add(f"{key}/count", 1)))

    def read(self, key: str, skip: int = 0) -> list[str]:
        """The lines of a list after the first ``skip``. Nothing is transferred unless there are some."""
        count = self._ask(lambda store: store.add(f"{_PREFIX}{key}/count", 0))
        return self.get(key).splitlines()[skip:] if count > skip else []

    def _ask(self, call: Callable[[Any], T]) -> T:
        if self._store is None:
            raise LineError("not connected")
        return self._aside(lambda: call(self._store))

    def _aside(self, call: Callable[[], T]) -> T:
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(call())
            except LineError as error:
                outcome.set_exception(error)
            except Exception as error:
                outcome.set_exception(LineError(str(error).partition("\n")[0]))

        thread = threading.Thread(target=run, name="ddp-guard-line", daemon=True)
        thread.start()
        thread.join(0.1)
        while thread.is_alive():
            self._tick()
            thread.join(0.1)
        return outcome.result()

    @contextlib.contextmanager
    def briefly(self, seconds: float) -> Iterator[None]:
        """Run the block as far as it gets in that time, and ignore a store that is gone."""
        deadline = time.monotonic() + seconds

        def tick() -> None:
            if time.monotonic() > deadline:
                raise LineError(SILENCE, refused=False)

        with self.ticking(tick), contextlib.suppress(LineError):
            yield

    @contextlib.contextmanager
    def ticking(self, tick: Callable[[], None]) -> Iterator[None]:
        """In the block, ``tick`` is called at each pause and while a call takes long. It ends the wait by raising."""
        before, self._tick = self._tick, tick
        try:
            yield
        finally:
            self._tick = before

    def pause(self, seconds: float = 0.02) -> None:
        self._tick()
        time.sleep(seconds)
