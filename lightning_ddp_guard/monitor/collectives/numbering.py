"""Sequence numbers for the collectives of the world group's main backend.

DDP makes some collectives from C++, where nothing can intercept them, but the backend counts them all. So a sequence
number is the backend's count plus an offset, which takes out the calls that ranks need not make equally often.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class Numbering:
    """Any thread may use it. The lock is never held across a call that waits for another rank."""

    def __init__(self, counter: Callable[[], int], first: int) -> None:
        self._counter, self._offset = counter, first - counter()
        self._paused_at: int | None = None
        self._lock = threading.RLock()  # a signal handler may make a collective of its own

    def next(self) -> int:
        with self._lock:
            return self._counter() + self._offset

    def settled(self) -> int | None:
        """``next`` for the watchdog, which may not wait: None while the number is about to be corrected."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            return self.next() if self._paused_at is None else None
        finally:
            self._lock.release()

    def use_up(self, seq: int) -> None:
        """The peers have seen a call at ``seq``, so it keeps that number even if the backend rejected it."""
        with self._lock:
            if self.next() == seq:
                self._offset += 1

    def skip_one(self, start: Callable[[], T]) -> T:
        """Make a call that returns at once and counts as one operation, whatever other threads do meanwhile."""
        with self._lock:
            before = self._counter()
            try:
                return start()
            finally:
                self._offset -= min(self._counter() - before, 1)

    @property
    def is_paused(self) -> bool:
        return self._paused_at is not None

    def pause(self) -> None:
        """Leave out all that the backend counts until ``resume``. Only for the thread that makes the collectives."""
        with self._lock:
            if self._paused_at is None:
                self._paused_at = self.next()

    def resume(self) -> None:
        with self._lock:
            if self._paused_at is not None:
                self._offset -= self.next() - self._paused_at
                self._paused_at = None

    def retire(self) -> None:
        """Let go of the process group: the user may destroy it, and expect its port back."""
        with self._lock:
            self._counter, self._offset = int, self.next()
