"""The waits of a start-up: each is explained at ``warn_after`` and ended at the limit."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

from lightning_ddp_guard._deadlines import TIMING, now
from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.preflight.publisher import first_on_node, release
from lightning_ddp_guard.preflight.records import Placement
from lightning_ddp_guard.records import Incident
from lightning_ddp_guard.reporting.message import render
from lightning_ddp_guard.reporting.terminal import say
from lightning_ddp_guard.store.client import StoreClient


class StartFailed(Exception):
    """Ends a wait with the incident that the job is to be stopped with."""

    def __init__(self, incident: Incident) -> None:
        self.incident = incident


class Waits:
    """Times one wait after another. It belongs to the thread that uses ``client``."""

    def __init__(self, place: Placement, client: StoreClient, warn_after: float, limit: float) -> None:
        self.warn_after, self.limit = warn_after, limit
        self.cutoff = math.inf  # the time at which any wait ends, however new it is
        self._place, self._client = place, client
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
        warned = False

        def check() -> None:
            nonlocal warned
            waited = self.waited
            if waited > self.limit + grace or now() > self.cutoff:
                raise StartFailed(after(explain(), waited))
            if not warned and (waited > self.warn_after or (waited > TIMING.evident and evident())):
                warned = True
                self._warn(after(explain(), waited))

        self._start = now()
        with self._client.checking(check):
            yield

    def pause(self) -> None:
        """Poll fast at first, and never so fast that a large job swamps the store."""
        self._client.pause(min(0.002 + self.waited / 10, 0.1) + self._place.world_size / 20000)

    def close(self) -> None:
        release(f"waiting {self._place.master}")

    def _warn(self, incident: Incident) -> None:
        if first_on_node(f"waiting {self._place.master}"):
            body = render(incident).partition("\n")[2]
            ending = "There is no limit"
            if math.isfinite(self.limit):
                ending = f"The limit is {format_duration(self.limit)}"
            say(f"\nddp-guard: warning: {incident.summary}\n{body}\n  Still waiting. {ending}.")


def after(incident: Incident, seconds: float) -> Incident:
    """The incident, with the length of the wait that led to it."""
    return dataclasses.replace(incident, where=f"stage startup, after {format_duration(seconds)}")
