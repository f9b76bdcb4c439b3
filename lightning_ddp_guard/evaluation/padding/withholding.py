"""Take the repeated sample out of one rank's loader. It is always the rank's last index."""

import itertools
from collections.abc import Iterator
from typing import Any

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.interception import Proceed, intercept
from lightning_ddp_guard.evaluation.loaders import LoaderSpec, index_sampler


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
        intercept(patches, index_sampler(loader), "__iter__", lambda proceed: itertools.islice(proceed(), size - 1))
        return (spec.length or 1) - 1
    unchanged, ending = _new_ending(size, spec.batch_size, no_single)

    def batches(proceed: Proceed) -> Iterator[list[int]]:
        stock = proceed()
        yield from itertools.islice(stock, unchanged)
        rest = iter([index for batch in stock for index in batch])
        yield from (list(itertools.islice(rest, count)) for count in ending)

    intercept(patches, loader.batch_sampler, "__iter__", batches)
    return unchanged
