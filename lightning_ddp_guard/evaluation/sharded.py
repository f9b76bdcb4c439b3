"""Uneven evaluation of a sharded model: a rank that has run out of batches serves its shards to the others.

The ranks meet before each batch and say which loader it is from. Those in the earliest loader go on, and the rest are
*idle*. While any rank is idle, the others announce each gather, and the idle ones replay it. So no rank ever runs a
step on stand-in data, and while all have batches nothing is announced.
"""

import sys
from collections.abc import Sequence
from typing import Any

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.lightning import prediction
from lightning_ddp_guard.compat.torch.sharding import Blocks, Event
from lightning_ddp_guard.syncing.exchange import exchange

_NAME = "the next batch or block"  # an idle rank cannot know which
_ENDED = sys.maxsize  # in place of a loader


class ShardServer:
    """One pass's. ``common`` says for each loader how many batches every rank is sure to have."""

    def __init__(self, blocks: Blocks, common: Sequence[int] = ()) -> None:
        self._blocks, self._common = blocks, dict(enumerate(common))
        self._is_announcing = self._has_served = False

    def install(self, patches: Patches) -> None:
        self._blocks.watch(patches, self._announce)

    def before_batch(self, loader: int, index: int) -> None:
        """Returns once it is this batch's turn."""
        if not 0 < index < self._common.get(loader, 0):
            self._meet(loader)

    def after_batches(self) -> None:
        """Returns once every rank's batches have ended, with the model in the same state on all."""
        self._meet(_ENDED)

    def _announce(self, event: Event) -> None:
        if self._is_announcing:
            exchange(_NAME, event)

    def _meet(self, loader: int) -> None:
        self._blocks.end_batch(self._announce)
        self._is_announcing = False
        while True:
            messages: list[int | Event] = exchange(_NAME, loader)
            if events := [message for message in messages if isinstance(message, tuple)]:
                self._blocks.replay(events[0])
                continue
            loaders = {message for message in messages if isinstance(message, int)}
            self._has_served |= len(loaders) > 1
            if self._has_served:  # a block that stays gathered after a forward must do so on all ranks, or on none
                self._blocks.reset()
            if loader == min(loaders):
                self._is_announcing = len(loaders) > 1
                return


def serve_predictions(patches: Patches, trainer: Any, blocks: Blocks | None) -> None:
    """Lightning does not pad the data of ``predict``, so its shards are uneven as a rule.

    With no ``blocks``, as under ZeRO 1 and 2, a rank without batches has nothing to serve, and only runs the hooks.
    """
    prediction.allow_empty_shards(patches, trainer, lambda skip: all(exchange("the start of predict", bool(skip()))))
    if blocks is None:
        return
    server = ShardServer(blocks)

    def step(proceed: Proceed, batch: Any, index: int, loader: int, *args: Any, **kwargs: Any) -> None:
        server.before_batch(loader, index)
        proceed(batch, index, loader, *args, **kwargs)

    def end(proceed: Proceed) -> Any:
        server.after_batches()
        return proceed()

    server.install(patches)
    prediction.intercept(patches, trainer, step=step, end=end)
