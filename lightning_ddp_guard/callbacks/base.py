"""What the two callbacks share: their options, their way into the loops, and being a Callback of either tree."""

from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._errors import not_one_of
from lightning_ddp_guard._settings import disabled, parse_switch
from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.lightning.trees import in_each_tree
from lightning_ddp_guard.loop import Order, Scope, Span, Subscriber, points_of
from lightning_ddp_guard.records.findings import CODES, RETIRED_CODES
from lightning_ddp_guard.reporting import events
from lightning_ddp_guard.syncing.reporter import Reporter

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch import Callback as _Base
else:

    class _Base:
        """Python lets a class gain bases only if it has one besides ``object``: see ``_derive_from``."""


class Check(_Base):
    """The base of both callbacks. It holds only options and a report, so it can be pickled at any moment.

    Lightning has no hook that is sure to run after an error, so a check's subscriptions end with the loops.
    """

    report: dict[str, Any]

    def __init__(self, strict: bool, ignore: Sequence[str] | str) -> None:
        super().__init__()
        if ignore and isinstance(ignore, str):
            ignore = ignore.split(",")
        self._strict = parse_switch(strict, "strict")
        codes = [code for code in ignore or () if code not in RETIRED_CODES]
        self._ignore = frozenset(choose("finding code", code, CODES) for code in codes)
        self._scope: Scope | None = None  # from `setup` until the loops start
        self._warned_of_missing = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_scope": None}

    def on_exception(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", exception: BaseException) -> None:
        self._close_scope()
        events.flush(TIMING.tidy)  # Lightning calls no `teardown` after an error

    def teardown(self, trainer: "pl.Trainer", pl_module: "pl.LightningModule", stage: str) -> None:
        self._close_scope()
        events.flush(TIMING.tidy)  # with no guard nobody else would, and a spawned rank runs no exit handlers

    def _await_loops(self, trainer: "pl.Trainer", start: Callable[[Scope], None]) -> Scope:
        """Call ``start`` as the loops of this Trainer call begin. Returns the scope, which ends with them."""
        self._scope = scope = Scope(trainer)
        scope.subscribe(_AroundLoops(self, scope, start))
        return scope

    def _close_scope(self) -> None:
        scope, self._scope = self._scope, None
        if scope is not None:
            scope.close()

    def _is_in_charge(self, trainer: "pl.Trainer", kind: type) -> bool:
        """Of several callbacks of one kind, the first does the work."""
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        first = next((callback for callback in callbacks if isinstance(callback, kind)), self)
        return first is self and not disabled()

    def _has(self, trainer: "pl.Trainer", feature: Feature) -> bool:
        """Whether the installed libraries allow the feature. Rank 0 is told once if they do not."""
        available = feature.is_available(trainer, warn=trainer.is_global_zero and not self._warned_of_missing)
        self._warned_of_missing |= not available
        return available

    def _reporter(self, trainer: "pl.Trainer") -> Reporter:
        return Reporter(trainer, self._ignore, self._strict, self)


def choose(what: str, given: object, valid: Collection[str]) -> str:
    """``given`` as one of ``valid``, or a ValueError that lists them."""
    choice = str(given).strip().lower()
    if choice not in valid:
        raise ValueError(not_one_of(what, given, valid))
    return choice


class _AroundLoops(Subscriber):
    """Takes the scope over from the callback as the loops start, so that a hook may call the Trainer again."""

    order = Order.EVALUATION

    def __init__(self, callback: Check, scope: Scope, start: Callable[[Scope], None]) -> None:
        self._callback, self._scope, self._start = callback, scope, start

    def running_loops(self) -> Span:
        if self._callback._scope is not self._scope:
            yield None
            return
        self._callback._scope = None
        with self._scope:
            self._start(self._scope)
            yield None


AROUND_LOOPS = points_of(_AroundLoops)


def _derive_from(module: ModuleType) -> None:
    Check.__bases__ += (module.Callback,)


# Callback holds only empty hooks, so one class can be a Callback of whichever trees the program imports.
in_each_tree("callbacks.callback", _derive_from)
