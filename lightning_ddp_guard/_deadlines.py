"""Waiting with a deadline.

A disk, a pipe or the store can block for ever, and Python cannot interrupt such a call. So the call runs on a daemon
thread, which its caller may walk away from. ``ThreadPoolExecutor`` cannot serve: it joins its threads at exit.
"""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from lightning_ddp_guard._durations import format_duration

T = TypeVar("T")


class Task(Generic[T]):
    """A call that runs on a thread of its own, named ``ddp-guard-<name>``. Any thread may wait for it."""

    def __init__(self, call: Callable[[], T], name: str = "task") -> None:
        self._value: T
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(call,), name=f"ddp-guard-{name}", daemon=True)
        self._thread.start()

    def _run(self, call: Callable[[], T]) -> None:
        try:
            self._value = call()
        except Exception as error:
            self._error = error

    def finished(self, wait: float = 0.0) -> bool:
        """Whether the call has ended, or does within ``wait`` seconds."""
        self._thread.join(wait)
        return not self._thread.is_alive()

    def result(self) -> T:
        """Return what the finished call returned, or raise what it raised."""
        if self._error is not None:
            raise self._error
        return self._value


def within(seconds: float, call: Callable[[], T], meanwhile: Callable[[], object] = lambda: None) -> T:
    """Return or raise as ``call`` does, or raise TimeoutError, which is an OSError, if it takes longer than that.

    ``meanwhile`` runs ten times a second on the waiting thread, and may end the wait by raising.
    """
    task, deadline = Task(call), time.monotonic() + seconds
    while not task.finished(wait=0.1):
        meanwhile()
        if time.monotonic() > deadline:
            raise TimeoutError(f"it did not finish within {format_duration(seconds)}")
    return task.result()


def polling(seconds: float, longest_pause: float = 0.02) -> Iterator[float]:
    """Yield the time waited so far, at once and then after pauses that grow, until ``seconds`` have passed."""
    start, pause = time.monotonic(), 0.0005
    yield 0.0
    while time.monotonic() - start < seconds:
        time.sleep(pause)
        pause = min(pause * 1.3, longest_pause)
        yield time.monotonic() - start
