"""Uneven evaluation of a sharded model: a rank that has run out of batches serves its shards to the others.

The ranks meet before each batch and say which loader it is from. Those in the earliest loader go on, and the rest are
*idle*. While any rank is idle, the others announce each gather, and the idle ones replay it. So no rank ever runs a
step on stand-in data, and while all have batches nothing is announced.
"""

import sys
from collections.abc import Sequence
from typing import Any

from lightning_ddp_guard.compat.torch.sharding import Blocks, Event
from lightning_ddp_guard.loop import Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.syncing.exchange import exchange

_NAME = "the next batch or block"  # an idle rank cannot know which
_ENDED = sys.maxsize  # in place of a loader


class ShardServer:
    """One pass's. ``common`` says for each loader how many batches every rank is sure to have."""

    def __init__(self, blocks: Blocks, common: Sequence[int] = ()) -> None:
        self._blocks, self._common = blocks, dict(enumerate(common))
        self._is_announcing = self._has_served = False

    def follow(self, scope: Scope) -> None:
        self._blocks.watch(scope.patches, self._announce)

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


class PredictionServer(Subscriber):
    """Serves the shards through ``predict``, whose data Lightning does not pad, so that it is uneven as a rule.

    With no ``blocks``, as under ZeRO 1 and 2, a rank without batches has nothing to serve, and only runs the hooks.
    """

    order = Order.EVALUATION

    def __init__(self, blocks: Blocks | None) -> None:
        self._server = None if blocks is None else ShardServer(blocks)

    def follow(self, scope: Scope) -> None:
        scope.subscribe(self)
        if self._server:
            self._server.follow(scope)

    def check_prediction_length(self, proceed: Proceed, loader: Any, strategy: Any, may_be_empty: bool) -> Any:
        return proceed(loader, strategy, True)

    def skips_prediction(self, proceed: Proceed) -> bool:
        return all(exchange("the start of predict", bool(proceed())))

    def prediction_batch(self, batch: Any, index: int, loader: int) -> Span:
        if self._server:
            self._server.before_batch(loader, index)
        yield None

    def ending_prediction(self) -> Span:
        if self._server:
            self._server.after_batches()
        yield None
