"""Times the parts of a sample of this rank's steps. On CUDA it records events, and reads them two steps later."""

import collections
import time
from typing import Any, NamedTuple

import torch


class Moment:
    """The places in a step, in their order. It is no enum, since a step looks up each of them."""

    FETCH, FETCHED, FORWARD, FORWARD_END, BACKWARD, BACKWARD_END, REDUCED, END = range(8)


class Timings(NamedTuple):
    """One step on one rank, in seconds. All are zero for a step that was not timed."""

    before: float = 0.0  # from the last step's all_reduce to this forward: the optimizer, hooks, logging and `data`
    data: float = 0.0
    forward: float = 0.0
    backward: float = 0.0  # without the wait for the other ranks' gradients
    step: float = 0.0  # the whole, waits included


UNTIMED = Timings()
_NEEDED = frozenset((Moment.FORWARD, Moment.FORWARD_END, Moment.END))


class Stopwatch:
    """Notes the moments of steps while ``is_on``. The main thread uses it, and autograd's while that one waits."""

    def __init__(self, device: torch.device) -> None:
        self.is_on = True
        self.pause = 0  # steps until it is on again, which its owner counts down
        self._device = device if device.type == "cuda" else None
        self._laps: collections.deque[dict[int, Any]] = collections.deque([{}, {}, {}, {}], maxlen=4)

    def start_step(self) -> None:
        self._laps.append({})

    def rest(self, steps: int) -> None:
        if steps > 0:
            self.is_on, self.pause = False, steps
            self._laps.extend([{}, {}, {}, {}])

    def forget_step(self) -> None:
        """One with no backward would make the other ranks look slow."""
        self._laps[-1].clear()

    def mark(self, moment: int) -> None:
        if self._device is None:
            self._laps[-1][moment] = time.perf_counter()
        else:
            event = torch.cuda.Event(enable_timing=True)
            self._laps[-1][moment] = torch.cuda.current_stream(self._device).record_event(event)

    def timings(self) -> Timings:
        """Of the step before the last."""
        earlier, lap = self._laps[0], self._laps[1]
        if not (earlier.keys() >= _NEEDED and lap.keys() >= _NEEDED):
            return UNTIMED
        if self._device is not None and not lap[Moment.END].query():
            return UNTIMED
        between, get = self._between, lap.get
        return Timings(
            between(earlier.get(Moment.REDUCED, earlier[Moment.FORWARD_END]), lap[Moment.FORWARD]),
            between(get(Moment.FETCH), get(Moment.FETCHED)),
            between(lap[Moment.FORWARD], lap[Moment.FORWARD_END]),
            between(get(Moment.BACKWARD), get(Moment.BACKWARD_END)),
            between(get(Moment.FETCH, lap[Moment.FORWARD]), lap[Moment.END]),
        )

    def _between(self, start: Any, end: Any) -> float:
        if start is None or end is None:
            return 0.0
        return float(end - start if self._device is None else start.elapsed_time(end) / 1000)
