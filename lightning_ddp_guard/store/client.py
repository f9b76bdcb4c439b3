"""The guard's client for PyTorch's store.

A store call can block for ever, and cannot be interrupted. So under ``checking`` or ``briefly`` each call runs on a
thread that the caller may walk away from. Outside them it runs on the caller's thread, which is for the threads that
nobody waits for, and costs nothing.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from torch.distributed import PrefixStore, Store, TCPStore

from lightning_ddp_guard._deadlines import TIMING, now, within
from lightning_ddp_guard._errors import tolerating

T = TypeVar("T")

_NO_TIMEOUT = timedelta(days=24)  # about the most that fits poll()'s milliseconds


class StoreError(OSError):
    """The store cannot be reached, or has gone."""


class StoreTimeout(StoreError):
    """The store did not answer in time. It may only be slow."""


class StoreClient:
    """Keys under one prefix, on ``store`` or on a connection of its own. Any call may raise StoreError.

    One thread uses a client at a time, since a call that blocks holds the connection.
    """

    def __init__(self, prefix: str, store: Store | None = None) -> None:
        self._prefix = prefix
        self._store = store and PrefixStore(prefix, store)
        self._check: Callable[[], object] | None = None

    @property
    def connected(self) -> bool:
        return self._store is not None

    def connect(self, host: str, port: int) -> None:
        """Open few connections: each costs the server a reverse DNS look-up."""

        def connect() -> Store:
            store = TCPStore(host, port, timeout=timedelta(seconds=TIMING.store_connect), wait_for_workers=False)
            store.set_timeout(_NO_TIMEOUT)
            return PrefixStore(self._prefix, store)

        self._store = self.run(connect)

    def disconnect(self) -> None:
        self._store = None

    # Values

    def get(self, key: str) -> bytes:
        """The value, or nothing if the key has none yet."""
        return self._ask(lambda store: store.get(key) if store.check([key]) else b"")

    def wait_for(self, *keys: str) -> list[bytes]:
        """The values, once every key has one."""
        return list(self._ask(lambda store: store.multi_get(list(keys))))

    def set(self, values: Mapping[str, str | bytes]) -> None:
        if values:
            self._ask(lambda store: store.multi_set(list(values), list(values.values())))

    def compare_set(self, key: str, expected: str | bytes, value: str | bytes) -> bytes:
        """Set ``key`` if it holds ``expected``, where empty stands for no value. Returns what it holds afterwards."""
        return bytes(self._ask(lambda store: store.compare_set(key, expected, value)))

    def add(self, key: str, amount: int) -> int:
        return int(self._ask(lambda store: store.add(key, amount)))

    def append(self, key: str, text: str) -> None:
        self._ask(lambda store: store.append(key, text))

    def delete(self, key: str) -> None:
        self._ask(lambda store: store.delete_key(key))

    # Deadlines

    @contextlib.contextmanager
    def checking(self, check: Callable[[], object]) -> Iterator[None]:
        """In the block, ``check`` is called at each pause and while a call takes long. It ends the wait by raising."""
        before, self._check = self._check, check
        try:
            yield
        finally:
            self._check = before

    @contextlib.contextmanager
    def deadline(self, seconds: float) -> Iterator[None]:
        """Raise StoreTimeout from a call or a pause once the block has taken that long."""
        end = now() + seconds

        def check() -> None:
            if now() > end:
                raise StoreTimeout("no answer")

        with self.checking(check):
            yield

    @contextlib.contextmanager
    def briefly(self, seconds: float) -> Iterator[None]:
        """Run the block as far as it gets in that time, and carry on if the store is gone."""
        with tolerating(StoreError, when="using the store"), self.deadline(seconds):
            yield

    def pause(self, seconds: float = 0.02) -> None:
        """Sleep between two polls, under the deadline."""
        if self._check is not None:
            self._check()
        time.sleep(seconds)

    def run(self, call: Callable[[], T]) -> T:
        """Run any call that may block on the network under the deadline."""

        def translated() -> T:
            try:
                return call()
            except RuntimeError as error:  # torch's DistStoreError and DistNetworkError among them
                raise StoreError(str(error).partition("\n")[0]) from error

        if self._check is None:
            return translated()
        return within(math.inf, translated, meanwhile=self._check)

    def _ask(self, call: Callable[[Any], T]) -> T:
        """The store is ``Any`` to ``call``, since torch's stubs lack some of its methods, and its bytes."""
        store = self._store
        if store is None:
            raise StoreError("not connected")
        return self.run(lambda: call(store))
