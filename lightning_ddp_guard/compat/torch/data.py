"""What loaders, samplers and streams know of themselves but do not publish."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.data._utils import fetch

from lightning_ddp_guard._patching import Patches


def _is_lightnings_wrapper(cls: type) -> bool:
    return cls.__name__ == "DistributedSamplerWrapper" and cls.__module__.startswith(
        ("lightning.", "pytorch_lightning.")
    )


def deals_like_torch(sampler: DistributedSampler[Any]) -> bool:
    """Whether rank r gets positions r, r + n, ... of a list whose end is padded."""
    author = next(cls for cls in type(sampler).__mro__ if "__iter__" in vars(cls))
    return author is DistributedSampler or _is_lightnings_wrapper(author)


def wrapped_sampler(sampler: DistributedSampler[Any]) -> object:
    """The user's own sampler, where Lightning has put a distributed one around it."""
    return getattr(sampler.dataset, "_sampler", None) if _is_lightnings_wrapper(type(sampler)) else None


def size_before_dropping(dataset: object) -> int | None:
    """The whole size of a litdata stream that drops samples to make the ranks even. Its ``len`` is one rank's."""
    ours = any(cls.__module__.startswith("litdata.") for cls in type(dataset).__mro__)
    regions = getattr(dataset, "region_of_interest", None) if ours and getattr(dataset, "drop_last", False) else None
    return sum(end - start for start, end in regions) if regions else None


def workers_inside(loader: object) -> int:
    """The workers of the DataLoader that a webdataset ``WebLoader`` wraps, unless it rearranges the batches."""
    stages = getattr(loader, "__dict__", {}).get("pipeline")
    alone = isinstance(stages, list) and len(stages) == 1 and isinstance(stages[0], DataLoader)
    return stages[0].num_workers if stages and alone else 0


def count_stream_items(patches: Patches, dataset: object) -> Callable[[], int | None]:
    """Count what a DataLoader takes from ``dataset`` in this process, the batch that it drops included."""
    counts: list[Iterator[int]] = []

    def counting(original: Callable[..., None]) -> Callable[..., None]:
        def init(fetcher: Any, *args: Any, **kwargs: Any) -> None:
            original(fetcher, *args, **kwargs)
            if fetcher.dataset is dataset and not counts and hasattr(fetcher, "dataset_iter"):
                counts.append(itertools.count())
                fetcher.dataset_iter = (item for item, _ in zip(fetcher.dataset_iter, counts[0], strict=False))

        return init

    if hasattr(fetch, "_IterableDatasetFetcher"):
        patches.replace(fetch._IterableDatasetFetcher, "__init__", counting)
    return lambda: next(counts[0]) if counts else None
