"""``gather_all``: a gather that does not need the ranks to hold equally much."""

from typing import Any

from lightning_ddp_guard.evaluation.exchange import exchange, world_size
from lightning_ddp_guard.evaluation.joining import join


def gather_all(data: Any, interleave: bool = False) -> Any:
    """Join what each rank holds, and return the whole on every rank. Every rank must call it.

    Tensors and arrays are joined along dim 0 and lists end to end, whatever their lengths. Dicts, tuples and
    dataclasses are joined field by field. Any other value gives a list with one item per rank. A rank that has nothing
    passes ``None`` or something empty. No gradient flows through the result. On one process it joins that one share.

    Args:
        data: This rank's share.
        interleave: Take one sample from each rank in turn, which restores the dataset's order for data that an
            unshuffled ``DistributedSampler`` dealt. The default is rank 0's samples, then rank 1's, and so on.

    Raises:
        ValueError: On every rank, if the shares differ in more than their length.

    """
    return join(exchange("gather_all", data) if world_size() > 1 else [data], interleave)
