"""DDP pairs the ranks' parameters and buffers by position. If the ranks registered them in different orders, it gives
one rank's ``mean`` the value of another's ``std``, and says nothing. So the ranks compare the names first.
"""

import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lightning_ddp_guard.compat.lightning.strategy import names_paired_by_ddp
from lightning_ddp_guard.records import Finding, name_ranks
from lightning_ddp_guard.syncing.exchange import exchange, is_distributed
from lightning_ddp_guard.syncing.reporter import emit_finding

if TYPE_CHECKING:
    import lightning.pytorch as pl

_NAME = "the order of the parameters and buffers"


def check_tensor_order(trainer: "pl.Trainer") -> None:
    """Warn on rank 0 if DDP is about to swap tensors. It is a collective, and changes nothing."""
    if not is_distributed(trainer):
        return
    mine = names_paired_by_ddp(trainer)
    digests = exchange(_NAME, (_digest(sorted(mine)), _digest(mine)))
    if ranks := reordered_ranks(digests):
        everyone = exchange(_NAME, mine if trainer.global_rank == ranks[0] else [])
        if trainer.is_global_zero:
            emit_finding(tensors_swapped(mine, everyone[ranks[0]], ranks), trainer)


def reordered_ranks(digests: Sequence[tuple[bytes, bytes]]) -> list[int]:
    """The ranks that have rank 0's names in another order. Other names may be the rank's own on purpose."""
    names, order = digests[0]
    return [rank for rank, theirs in enumerate(digests) if theirs[0] == names and theirs[1] != order]


def tensors_swapped(first: Sequence[str], other: Sequence[str], ranks: Sequence[int]) -> Finding:
    """``first`` is the order of rank 0, and ``other`` that of the first of ``ranks``."""
    ours, theirs = next(pair for pair in zip(first, other, strict=True) if pair[0] != pair[1])
    return Finding(
        "tensors-swapped",
        f"The model's parameters or buffers were registered in another order on {name_ranks(ranks)} than on rank 0. "
        f"DDP pairs them by position, so {theirs!r} on rank {ranks[0]} gets the value of {ours!r}.",
        "Register them in the same order on every rank. The order of a set of strings, and that of os.listdir(), can "
        "differ between processes: loop over sorted(...).",
        ranks=tuple(ranks),
    )


def _digest(names: Sequence[str]) -> bytes:
    return hashlib.blake2b(ascii(names).encode(), digest_size=8).digest()
