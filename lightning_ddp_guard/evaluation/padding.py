"""Withhold the samples that a ``DistributedSampler`` repeats to give every rank equally many."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.interception import intercept
from lightning_ddp_guard.evaluation.loaders import Promise, index_sampler
from lightning_ddp_guard.evaluation.needs import Need, Needs

MODES = ("auto", "keep", "drop")


def new_ending(samples: int, batch_size: int, no_single: bool = False) -> tuple[int, list[int]]:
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


def reason_to_keep(promises: Sequence[Promise], needs: Needs) -> Need | None:
    """Why ``padding="auto"`` leaves the padding of one loader, given as each rank has it; or None."""
    if needs.equal_batches:
        return needs.equal_batches
    for promise in (promise for promise in promises if promise.reaches_padding):
        if promise.size == 1:
            return Need("a rank would get no batch without it")
        if promise.drop_last:
            return Need("drop_last asks for full batches")
        if promise.own_loop and may_lose_a_step(promise, needs):
            return Need("the loader has an __iter__ of its own")
        if needs.equal_steps and may_lose_a_step(promise, needs):
            return needs.equal_steps
        if needs.no_single and (promise.batch_size is None or (promise.size == 2 and promise.batch_size > 1)):
            return needs.no_single
    return None


def reason_to_keep_together(loaders: Sequence[Sequence[Promise]], mode: str, needs: Needs) -> Need | None:
    """The same for a ``CombinedLoader`` that gives each step a batch from every loader."""
    for mine in zip(*loaders, strict=True):
        alike = len({replace(promise, deal=promise.deal and replace(promise.deal, seed=None)) for promise in mine}) == 1
        steps_stay = not any(promise.reaches_padding and may_lose_a_step(promise, needs) for promise in mine)
        if not alike and not (mode == "max_size" and steps_stay):
            return Need(f"CombinedLoader(mode={mode!r}) pairs the batches of loaders of different sizes")
    return next(filter(None, (reason_to_keep(promises, needs) for promises in loaders)), None)


def may_lose_a_step(promise: Promise, needs: Needs) -> bool:
    if promise.batch_size is None or promise.size is None:
        return True
    unchanged, ending = new_ending(promise.size, promise.batch_size, bool(needs.no_single))
    return unchanged + len(ending) != promise.length


def withhold(patches: Patches, loader: Any, promise: Promise, no_single: bool) -> int:
    """Leave out the loader's last index while the patches last, and return the first batch that may change.

    The loader and its samplers stay the user's own objects, with the same ``len``.
    """
    size = promise.size
    assert size is not None
    if promise.batch_size is None:
        intercept(patches, index_sampler(loader), "__iter__", lambda proceed: itertools.islice(proceed(), size - 1))
        return (promise.length or 1) - 1
    unchanged, ending = new_ending(size, promise.batch_size, no_single)

    def batches(proceed: Callable[[], Iterator[list[int]]]) -> Iterator[list[int]]:
        stock = proceed()
        yield from itertools.islice(stock, unchanged)
        rest = iter([index for batch in stock for index in batch])
        yield from (list(itertools.islice(rest, count)) for count in ending)

    intercept(patches, loader.batch_sampler, "__iter__", batches)
    return unchanged
