"""Times the parts of a sample of this rank's steps. On CUDA it records events, and reads them two steps later."""

import collections
import functools
import time
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ddp_guard.compat.torch import ddp
from lightning_ddp_guard.compat.torch.execution import in_backward
from lightning_ddp_guard.compat.torch.waits import around_waits
from lightning_ddp_guard.loop import Scope


class Moment:
    """The places in a step, in their order. It is no enum, since a step looks up each of them."""

    FETCH, FETCHED, FORWARD, FORWARD_END, BACKWARD, BACKWARD_END, REDUCED, END = range(8)


class Timings(NamedTuple):
    """One step on one rank, in seconds. All are zero for a step that was not timed."""

    # These leave out the waits for other ranks, as far as they are seen.
    before: float = 0.0  # from the last step's all_reduce to this forward: the optimizer, hooks, logging and `data`
    data: float = 0.0
    forward: float = 0.0  # under manual optimization, all of `training_step`
    backward: float = 0.0
    step: float = 0.0  # the whole, waits included


UNTIMED = Timings()
_NEEDED = frozenset((Moment.FORWARD, Moment.FORWARD_END, Moment.END))


class _Lap:
    """The readings of one step: times, or CUDA events."""

    def __init__(self) -> None:
        self.marks: dict[int, Any] = {}  # by moment
        self.waits: list[tuple[int, Any, Any]] = []  # the moment before each, its start and its end


class Stopwatch:
    """Notes the moments of steps while ``is_on``. The main thread uses it, and autograd's while that one waits."""

    def __init__(self, device: torch.device) -> None:
        self.is_on = True
        self.pause = 0  # steps until it is on again, which its owner counts down
        self._device = device if device.type == "cuda" else None
        self._laps = collections.deque((_Lap() for _ in range(4)), maxlen=4)
        self._moment, self._thread = Moment.END, get_ident()
        self._stream: Any = None  # on which the step runs
        self._waiting_since: Any = None
        self._sees_waits = False

    def see_waits(self, scope: Scope) -> None:
        """For a job whose ranks wait for each other inside the step, where the slow one would look like the rest."""
        if not self._sees_waits:
            self._sees_waits = True
            around_waits(scope.patches, self._device is not None, self._start_wait, self._end_wait)

    def start_step(self) -> None:
        self._laps.append(_Lap())
        self._waiting_since = None
        if self._device is not None:
            self._stream = torch.cuda.current_stream(self._device)

    def rest(self, steps: int) -> None:
        if steps > 0:
            self.is_on, self.pause = False, steps
            self._laps.extend(_Lap() for _ in range(4))

    def forget_step(self) -> None:
        """One with no backward would make the other ranks look slow."""
        self._laps[-1].marks.clear()

    def mark(self, moment: int) -> None:
        self._moment, self._laps[-1].marks[moment] = moment, self._read()

    def time_backward(self, _: Tensor) -> None:
        """A hook for the loss."""
        self.mark(Moment.BACKWARD)
        ddp.after_own_backward(lambda: self.mark(Moment.BACKWARD_END))
        ddp.after_reduction(lambda: self.mark(Moment.REDUCED))

    def time_manual_backward(self, _: Tensor) -> None:
        """The same for one that is part of the step. DDP waits for the other ranks at its end, in C++."""
        ddp.after_own_backward(functools.partial(self._start_wait, None))
        ddp.after_reduction(self._end_wait)

    def timings(self) -> Timings:
        """Of the step before the last."""
        earlier, lap = self._laps[0], self._laps[1]
        if not (earlier.marks.keys() >= _NEEDED and lap.marks.keys() >= _NEEDED):
            return UNTIMED
        if self._device is not None and not lap.marks[Moment.END].query():
            return UNTIMED
        met = Moment.REDUCED if Moment.REDUCED in earlier.marks else Moment.FORWARD_END
        before = self._between(earlier.marks[met], lap.marks[Moment.FORWARD])
        return Timings(
            before - self._waited(earlier, met, Moment.END) - self._waited(lap, Moment.FETCH, Moment.FORWARD),
            self._worked(lap, Moment.FETCH, Moment.FETCHED),
            self._worked(lap, Moment.FORWARD, Moment.FORWARD_END),
            self._worked(lap, Moment.BACKWARD, Moment.BACKWARD_END),
            self._between(lap.marks.get(Moment.FETCH, lap.marks[Moment.FORWARD]), lap.marks[Moment.END]),
        )

    def _start_wait(self, stream: Any) -> bool:
        """Whether it counts: it is the step's own, and not part of another."""
        if not self.is_on or self._moment == Moment.END or self._waiting_since is not None:
            return False
        if get_ident() != self._thread and not in_backward():
            return False
        if self._device is not None and (stream or torch.cuda.current_stream(self._device)) != self._stream:
            return False
        self._waiting_since = self._read()
        return True

    def _end_wait(self) -> None:
        start, self._waiting_since = self._waiting_since, None
        if start is not None:
            self._laps[-1].waits.append((self._moment, start, self._read()))

    def _read(self) -> Any:
        if self._device is None:
            return time.perf_counter()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def _worked(self, lap: _Lap, first: int, last: int) -> float:
        if first not in lap.marks or last not in lap.marks:
            return 0.0
        return self._between(lap.marks[first], lap.marks[last]) - self._waited(lap, first, last)

    def _waited(self, lap: _Lap, first: int, last: int) -> float:
        return sum(self._between(start, end) for moment, start, end in lap.waits if first <= moment < last)

    def _between(self, start: Any, end: Any) -> float:
        return float(end - start if self._device is None else start.elapsed_time(end) / 1000)
