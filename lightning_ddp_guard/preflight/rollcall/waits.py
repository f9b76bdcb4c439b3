"""The waits of a start-up: each is explained at ``warn_after`` and ended at the limit."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

from lightning_ddp_guard._deadlines import TIMING, now
from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.preflight.publisher import Publisher, first_on_node, release
from lightning_ddp_guard.preflight.records import Placement
from lightning_ddp_guard.records import Incident
from lightning_ddp_guard.reporting import events
from lightning_ddp_guard.reporting.message import render
from lightning_ddp_guard.store.client import StoreClient


class StartFailed(Exception):
    """Ends a wait with the incident that the job is to be stopped with."""

    def __init__(self, incident: Incident) -> None:
        self.incident = incident


class Waits:
    """Times one wait after another. It belongs to the thread that uses ``client``."""

    def __init__(
        self, place: Placement, client: StoreClient, publisher: Publisher, warn_after: float, limit: float
    ) -> None:
        self.warn_after, self.limit = warn_after, limit
        self.cutoff = math.inf  # the time at which any wait ends, however new it is
        self._place, self._client, self._publisher = place, client, publisher
        self._start = now()

    @property
    def waited(self) -> float:
        return now() - self._start

    @contextlib.contextmanager
    def explaining(
        self, explain: Callable[[], Incident], grace: float = 0, evident: Callable[[], bool] = lambda: False
    ) -> Iterator[None]:
        """Start a wait. In the block, pauses and slow store calls warn once, and raise StartFailed at the limit.

        ``explain`` says what is being waited for. ``grace`` is added to the limit, and the warning comes early if the
        cause is ``evident``.
        """
        stall: Incident | None = None  # once it has been warned of
        for_node = for_job = False

        def check() -> None:
            nonlocal stall, for_node, for_job
            waited = self.waited
            if waited > self.limit + grace or now() > self.cutoff:
                raise StartFailed(after(explain(), waited))
            if not stall and (waited > self.warn_after or (waited > TIMING.evident and evident())):
                stall = after(explain(), waited)
                for_node = first_on_node(f"waiting {self._place.master}")
                # Where rank 0 cannot be heard, rank 1 speaks for the job.
                for_job = self._place.rank == 0 or (self._place.rank == 1 and 0 in stall.culprits)
                self._publisher.emit(events.of_stall(stall, self._render(stall)), for_node=for_node, for_job=for_job)

        self._start = now()
        with self._client.checking(check):
            yield
        if stall:
            cleared = events.of_cleared_stall(stall.culprits, self.waited)
            self._publisher.emit(cleared, for_node=for_node, for_job=for_job)

    def pause(self) -> None:
        """Poll fast at first, and never so fast that a large job swamps the store."""
        self._client.pause(min(0.002 + self.waited / 10, 0.1) + self._place.world_size / 20000)

    def close(self) -> None:
        release(f"waiting {self._place.master}")

    def _render(self, stall: Incident) -> str:
        body = render(stall).partition("\n")[2]
        ending = f"The limit is {format_duration(self.limit)}" if math.isfinite(self.limit) else "There is no limit"
        return f"ddp-guard: warning: {stall.summary}\n{body}\n  Still waiting. {ending}."


def after(incident: Incident, seconds: float) -> Incident:
    """The incident, with the length of the wait that led to it."""
    return dataclasses.replace(incident, where=f"stage startup, after {format_duration(seconds)}")
