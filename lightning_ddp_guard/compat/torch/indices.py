"""The indices of the batch that a DataLoader has just given. It hands them to its dataset and keeps none."""

import collections
import pkgutil
import weakref
from typing import Any

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.features import Feature, names_in

_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_INDICES = Feature("the samples behind a non-finite loss are not named", names_in(_ITERATOR, "_next_index"))
_MOST_AHEAD = 512  # batches that the workers of one loader may have been asked for


class RecentIndices:
    """Remembers the latest indices of every DataLoader iterator."""

    def __init__(self) -> None:
        self._recent: weakref.WeakKeyDictionary[Any, collections.deque[Any]] = weakref.WeakKeyDictionary()

    def install(self, patches: Patches, *, warn: bool) -> None:
        def next_index(wrapped: Proceed, iterator: Any, args: Any, kwargs: Any) -> Any:
            indices = wrapped(*args, **kwargs)
            if (recent := self._recent.get(iterator)) is None:
                recent = self._recent[iterator] = collections.deque(maxlen=_MOST_AHEAD)
            recent.append(indices)
            return indices

        if _INDICES.is_available(warn=warn):
            patches.wrap(pkgutil.resolve_name(_ITERATOR), "_next_index", next_index)

    def of_last_batch(self, iterator: Any) -> list[Any]:
        """Empty where they are unknown, as for a stream."""
        recent = next((each for known, each in self._recent.items() if known is iterator), ())
        ahead = getattr(iterator, "_send_idx", 0) - getattr(iterator, "_rcvd_idx", 0)
        if ahead >= len(recent) or not getattr(iterator, "_in_order", True):
            return []
        indices = recent[-1 - ahead]
        if hasattr(indices, "tolist"):
            indices = indices.tolist()
        return [index for index in (indices if isinstance(indices, list | range) else [indices]) if index is not None]
