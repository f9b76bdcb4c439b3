"""The waits of a start-up: each is explained at ``warn_after`` and ended at the limit."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.preflight.line import Line
from lightning_ddp_guard.preflight.records import Seat
from lightning_ddp_guard.preflight.voice import Voice, first_on_node, release
from lightning_ddp_guard.records.incident import Incident

GRACE_S = 5.0  # for the others to learn of a fault and print it: launchers kill every rank once one exits
EVIDENT_S = 8.0  # how long to wait where the cause is all but certain


class Stop(Exception):
    """The start-up has failed, and the incident is yet to be reported."""

    def __init__(self, incident: Incident) -> None:
        self.incident = incident


def after(incident: Incident, seconds: float) -> Incident:
    return dataclasses.replace(incident, where=f"stage startup, after {format_duration(seconds)}")


class Clock:
    def __init__(self, seat: Seat, line: Line, voice: Voice, warn_after: float, limit: float) -> None:
        self.warn_after, self.limit = warn_after, limit
        self._seat, self._line, self._voice = seat, line, voice
        self._start = time.monotonic()

    @property
    def waited(self) -> float:
        return time.monotonic() - self._start

    @contextlib.contextmanager
    def waiting(
        self, explain: Callable[[], Incident], grace: float = 0, evident: Callable[[], bool] = lambda: False
    ) -> Iterator[None]:
        """In the block, ``pause`` and slow store calls warn, early if the cause is ``evident``, and raise Stop."""
        warned = False

        def tick() -> None:
            nonlocal warned
            waited = self.waited
            if waited > self.limit + grace:
                raise Stop(after(explain(), waited))
            if not warned and (waited > self.warn_after or (waited > EVIDENT_S and evident())):
                warned = True
                self.warn(after(explain(), waited))

        self._start = time.monotonic()
        with self._line.ticking(tick):
            yield

    def pause(self) -> None:
        """Poll fast at first, and never so fast that a large job swamps the store."""
        self._line.pause(min(0.002 + self.waited / 10, 0.1) + self._seat.world_size / 20000)

    def warn(self, incident: Incident) -> None:
        if first_on_node(f"waiting {self._seat.master}"):
            self._voice.still_waiting(incident, self.limit)

    def close(self) -> None:
        release(f"waiting {self._seat.master}")
