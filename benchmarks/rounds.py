"""How the benchmarks compare: arms take turns in one launch, and a figure is the median of the rounds' ratios."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

STOCK, AGAIN, GUARDED = range(3)  # the usual arms. Stock against itself shows the noise


def take_turns(time_arm: Callable[[int], ArrayLike], rounds: int, arms: int = 3) -> NDArray[np.float64]:
    """The seconds, by round and then by arm. The order rotates, so that no arm has the better place."""
    times = []
    for number in range(rounds):
        taken = {arm: time_arm(arm) for arm in np.roll(range(arms), number).tolist()}
        times.append([taken[arm] for arm in range(arms)])
    return np.array(times)


def ratios(times: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each arm's, to stock."""
    return np.median(times / times[:, [STOCK]], 0)
