"""Which ranks hold the others back? Judged from every rank's timings, in blocks of sampled steps. All of it is pure.

Every rank's whole step takes as long as the slowest's, so only its *own* time counts: loading data, computing, and its
hooks, other than rank 0's, where it logs and saves. A rank is slow if it lags in nearly every recent block, which a
burst of noise does not. A straggler that moves at random would do so sooner or later, so the rank must also have had
most of the lags that any rank has had over a longer time.
"""

import collections
import math
import random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_ddp_guard.records import Pace

# A block has at least both. With fewer steps, being late in just one more of them than the others would be a lag.
_BLOCK_STEPS, _BLOCK_SECONDS = 6, 0.1
_PERIOD_SECONDS = 1.0  # from one block to the next, where steps are short enough to leave some untimed
WARM_UP_STEPS = 3  # from the end of a pause to the first timing
_BLOCKS, _LAGGING_BLOCKS = 10, 9
_LAGS_REMEMBERED, _SHARE_OF_LAGS = 100, 0.75  # of the blocks in which some rank lagged
_LAG = 0.2  # of the time that a step would take without it
_LEAST_LAG_SECONDS = 0.005  # of a step: a busy host's scheduler, or a line that rank 0 prints, may take less

Seconds = NDArray[np.float64]


class Part:
    """The rows of a block's arrays."""

    DATA, COMPUTE, HOOKS = range(3)


class Block(NamedTuple):
    """Sums over some steps. The arrays have a row for each ``Part``, and a column for each rank."""

    steps: int
    seconds: float
    own: Seconds
    lags: Seconds  # beyond the usual rank's

    @property
    def lagging(self) -> NDArray[np.bool_]:
        lag: Seconds = self.lags.sum(0)
        return (lag > _LAG * (self.seconds - lag)) & (lag > _LEAST_LAG_SECONDS * self.steps)

    def pace_of(self, rank: int) -> Pace:
        data, compute, _ = self.own[:, rank]
        return Pace(*(round(float(each / self.steps), 6) for each in (self.seconds, data, compute)))


def block_of(steps: int, sums: Seconds) -> Block:
    """``sums`` has a row for each rank, and the columns of ``Timings``."""
    before, data, forward, backward, step = sums.T
    # A forward may have waited unseen, as in DDP's broadcast, for the rank that came to it last.
    own_forward = np.maximum(forward - (before.max() - before), 0)
    compute_lag = own_forward - _usual(forward) + backward - _usual(backward)
    # A hook may have waited likewise, so it lags only by as much as the rank came later to the forward.
    hooks, data_lag = before - data, np.maximum(data - _usual(data), 0)
    hooks_lag = np.minimum(hooks - _usual(hooks), before - _usual(before))
    hooks_lag[0] = 0
    lags = np.maximum([data_lag, compute_lag, hooks_lag], 0)
    return Block(steps, float(step.max()), np.array([data, forward + backward, hooks]), lags)


def _usual(seconds: Seconds) -> float:
    """The lower median, so that of two ranks it is the faster's."""
    return float(np.sort(seconds)[(len(seconds) - 1) // 2])


class SlowRankDetector:
    """Sums the ranks' timings in blocks, and says which ranks lag. Every rank feeds its own with the same timings."""

    def __init__(self) -> None:
        self.blocks: collections.deque[Block] = collections.deque(maxlen=_BLOCKS)
        self._lagged: collections.deque[NDArray[np.bool_]] = collections.deque(maxlen=_LAGS_REMEMBERED)
        self._steps, self._random = 0, random.Random(0)
        self._sums: Seconds = np.zeros(())

    def add(self, timings: Seconds) -> bool:
        """One step's, with a row for each rank. Returns whether it has completed a block."""
        if not timings[:, -1].all():
            return False
        self._steps += 1
        self._sums = self._sums + timings
        if self._steps < _BLOCK_STEPS or self._sums[0, -1] < _BLOCK_SECONDS:
            return False
        self.blocks.append(block_of(self._steps, self._sums))
        if (lagging := self.blocks[-1].lagging).any():
            self._lagged.append(lagging)
        self._steps, self._sums = 0, np.zeros(())
        return True

    def steps_to_next_block(self) -> int:
        """How many need no timing, after a block. Every rank gets the same number."""
        last = self.blocks[-1]
        steps = math.ceil(_PERIOD_SECONDS * last.steps / last.seconds) - last.steps
        if steps <= 0:
            return 0
        jitter = self._random.randrange(min(steps, _BLOCK_STEPS))  # so as not to follow a rhythm
        return max(steps - WARM_UP_STEPS, 1) + jitter

    def slow_ranks(self) -> list[int]:
        if len(self.blocks) < _BLOCKS or not self._lagged:
            return []
        lags_now = np.sum([each.lagging for each in self.blocks], 0) >= _LAGGING_BLOCKS
        ranks: list[int] = np.flatnonzero(lags_now & (np.mean(self._lagged, 0) >= _SHARE_OF_LAGS)).tolist()
        return ranks

    def total(self) -> Block:
        """The recent blocks as one."""
        return Block._make(sum(column) for column in zip(*self.blocks, strict=True))
