"""What the two callbacks share: their options, their way into the loops, and being a Callback of either tree."""

from collections.abc import Collection, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._errors import not_one_of
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard._settings import disabled, parse_switch
from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.lightning.trees import in_each_tree
from lightning_ddp_guard.records import CODES
from lightning_ddp_guard.reporting import events
from lightning_ddp_guard.syncing.reporter import Reporter

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Base
else:

    class _Base:
        """Python lets a class gain bases only if it has one besides ``object``: see ``_derive_from``."""


class Check(_Base):
    """It holds only its options and its report, so it can be pickled or copied at any moment.

    Lightning has no hook that is sure to run after an error, so a check does its patching around the loops.
    """

    report: dict[str, Any]

    def __init__(self, strict: bool, ignore: Sequence[str] | str) -> None:
        super().__init__()
        if ignore and isinstance(ignore, str):
            ignore = ignore.split(",")
        self._strict = parse_switch(strict, "strict")
        self._ignore = frozenset(choose("finding code", code, CODES) for code in ignore or ())
        self._entry = Patches()  # the way into the loops: it lasts from `setup` until they start
        self._warned_of_missing = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_entry": Patches()}

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        _undo_entries(trainer)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _undo_entries(trainer)
        events.flush(TIMING.tidy)  # with no guard nobody else would, and a spawned rank runs no exit handlers

    def _is_in_charge(self, trainer: Any, kind: type) -> bool:
        """Of several callbacks of one kind, the first does the work."""
        first = next((callback for callback in trainer.callbacks if isinstance(callback, kind)), self)
        return first is self and not disabled()

    def _has(self, trainer: Any, feature: Feature) -> bool:
        """Whether the installed libraries allow the feature. Rank 0 is told once if they do not."""
        available = feature.is_available(trainer, warn=trainer.is_global_zero and not self._warned_of_missing)
        self._warned_of_missing |= not available
        return available

    def _reporter(self, trainer: Any) -> Reporter:
        return Reporter(trainer, self._ignore, self._strict, self)


def choose(what: str, given: object, valid: Collection[str]) -> str:
    """``given`` as one of ``valid``, or a ValueError that lists them."""
    choice = str(given).strip().lower()
    if choice not in valid:
        raise ValueError(not_one_of(what, given, valid))
    return choice


def _undo_entries(trainer: Any) -> None:
    """Last first, since each check's way in lies over that of the check before it."""
    for callback in reversed(trainer.callbacks):
        if isinstance(callback, Check):
            callback._entry.undo()


def _derive_from(module: ModuleType) -> None:
    Check.__bases__ += (module.Callback,)


# Callback holds only empty hooks, so one class can be a Callback of whichever trees the program imports.
in_each_tree("callbacks.callback", _derive_from)
