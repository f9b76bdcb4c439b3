"""How much a rank's batch weighs in the joined batch of all ranks.

DDP gives every rank's gradient the same weight, and so does the check, but for the short batch that ends a stream. One
process would weigh that by its samples. Where batches vary in size by design, their first dimension need not count
samples, and all weigh the same.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_ddp_guard.data.loaders import LoaderSpec

FULL = 1 << 40  # weights are whole numbers, so that equal ones scale a loss by exactly 1


class FirstBatch(NamedTuple):
    """A rank's first of an epoch."""

    spec: LoaderSpec
    size: int | None  # None: there is none, or its size cannot be told
    is_last: bool


class BatchWeights:
    """Weighs one rank's batches through an epoch, given every rank's first."""

    def __init__(self, firsts: Sequence[FirstBatch]) -> None:
        self.full_size: int | None = None  # the size of a full batch; None where all weigh the same
        self._any_may_be_short = False  # as each worker's last batch is
        specs, sizes = [first.spec for first in firsts], [first.size for first in firsts if first.size]
        are_even = not any(spec.stream for spec in specs) and len({spec.size for spec in specs}) == 1
        if are_even or not sizes:
            return
        if all(spec.stream and spec.batch_size == max(sizes) for spec in specs):
            self.full_size, self._any_may_be_short = max(sizes), True
        elif all(first.is_last or first.size == max(sizes) for first in firsts):
            self.full_size = max(sizes)

    def weigh(self, size: int | None, is_last: bool) -> int:
        if self.full_size is None or not size or size == self.full_size:
            return FULL
        if size < self.full_size and (is_last or self._any_may_be_short):
            return FULL * size // self.full_size
        self.full_size = None
        return FULL
