"""Decide for each loader whether its padding stays, and withhold it where it does not.

Every rank decides from the same facts, so all decide alike. A rank's repeated sample is always its last index.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.data.loaders import LoaderSpec, batcher_of, index_sampler
from lightning_ddp_guard.data.requirements import Reason, Requirements
from lightning_ddp_guard.records import Name

Specs = Sequence[Sequence[LoaderSpec]]  # for each loader, the spec of each rank


class PaddingMode(Name):
    """The values of ``ValSyncCheck(padding=...)``."""

    AUTO = "auto"
    KEEP = "keep"
    DROP = "drop"


class PaddingPlan:
    """What becomes of the padding in one pass. ``kept`` says for each loader why it stays, or is None."""

    def __init__(self, loaders: Specs, kept: Sequence[Reason | None], script: Requirements, separate: bool) -> None:
        self.kept = kept
        self.first_shortened: dict[int, int] = {}  # by loader: the first batch that may change on this rank
        self._no_single, self._separate = bool(script.no_single), separate
        unpadded = [spec for n, specs in enumerate(loaders) for spec in specs if spec.reaches_padding and not kept[n]]
        self.withholds = bool(unpadded)  # on any rank
        self.loses_steps = any(may_lose_a_step(spec, self._no_single) for spec in unpadded)

    def install(self, patches: Patches, loaders: Sequence[Any], specs: Sequence[LoaderSpec]) -> None:
        """Withhold the padding of this rank's loaders."""
        withheld: dict[int, int] = {}  # a loader may be given twice
        for n, (loader, spec) in enumerate(zip(loaders, specs, strict=True)):
            if spec.reaches_padding and not self.kept[n]:
                if id(loader) not in withheld:
                    withheld[id(loader)] = withhold(patches, loader, spec, self._no_single)
                self.first_shortened[n] = withheld[id(loader)]

    def is_shortened(self, loader: int, batch: int) -> bool:
        """Whether this step's batch may differ from the one that Lightning alone would have given."""
        return any(batch >= first for n, first in self.first_shortened.items() if n == loader or not self._separate)


def reasons_to_keep(loaders: Specs, mode: str, script: Requirements) -> list[Reason | None]:
    """Why ``padding="auto"`` leaves each loader's padding, or None. ``mode`` is that of the ``CombinedLoader``."""
    reasons = [_reason_to_keep(specs, script) for specs in loaders]
    if len(loaders) < 2 or mode == "sequential":
        return reasons
    # Each step has a batch from every loader, so the padding stays in all or in none.
    for of_one_rank in zip(*loaders, strict=True):
        alike = len(set(of_one_rank)) == 1
        loses = any(spec.reaches_padding and may_lose_a_step(spec, bool(script.no_single)) for spec in of_one_rank)
        if not alike and (loses or mode != "max_size"):
            reasons[0] = Reason(f"CombinedLoader(mode={mode!r}) pairs the batches of loaders of different sizes")
    return [next(filter(None, reasons), None)] * len(loaders)


def _reason_to_keep(specs: Sequence[LoaderSpec], script: Requirements) -> Reason | None:
    if script.equal_batches:
        return script.equal_batches
    for spec in (spec for spec in specs if spec.reaches_padding):
        loses_a_step = may_lose_a_step(spec, bool(script.no_single))
        if spec.size == 1:
            return Reason("a rank would get no batch without it")
        if spec.drop_last:
            return Reason("drop_last asks for full batches")
        if spec.own_loop and loses_a_step:
            return Reason("the loader has an __iter__ of its own")
        if script.equal_steps and loses_a_step:
            return script.equal_steps
        if script.no_single and (spec.batch_size is None or (spec.size == 2 and spec.batch_size > 1)):
            return script.no_single
    return None


def _new_ending(samples: int, batch_size: int, no_single: bool) -> tuple[int, list[int]]:
    """For ``samples`` whose last is to go: how many batches stay as they are, and the sizes of those that follow.

    A batch of one breaks ``squeeze()``, so none is made where the batch before can lend a sample. If it cannot, and
    the script has shown ``no_single``, the two become one batch.
    """
    before, last = divmod(samples - 1, batch_size)
    if last == 1 and before and batch_size > 2:
        return before - 1, [batch_size - 1, 2]
    if last == 1 and before and no_single:
        return before - 1, [batch_size + 1]
    return before, [last] if last else []


def may_lose_a_step(spec: LoaderSpec, no_single: bool) -> bool:
    """Whether the rank could have one batch fewer without its padding."""
    if spec.batch_size is None or spec.size is None:
        return True
    unchanged, ending = _new_ending(spec.size, spec.batch_size, no_single)
    return unchanged + len(ending) != spec.length


def withhold(patches: Patches, loader: Any, spec: LoaderSpec, no_single: bool) -> int:
    """Leave out the loader's last index while the patches last, and return the first batch that may change.

    The loader and its samplers stay the user's own objects, with the same ``len``.
    """
    size = spec.size
    assert size is not None
    if spec.batch_size is None:
        patches.intercept(index_sampler(loader), "__iter__", lambda proceed: itertools.islice(proceed(), size - 1))
        return (spec.length or 1) - 1
    unchanged, ending = _new_ending(size, spec.batch_size, no_single)

    def batches(proceed: Proceed) -> Iterator[list[int]]:
        stock = proceed()
        yield from itertools.islice(stock, unchanged)
        rest = iter([index for batch in stock for index in batch])
        yield from (list(itertools.islice(rest, count)) for count in ending)

    patches.intercept(batcher_of(loader), "__iter__", batches)
    return unchanged
