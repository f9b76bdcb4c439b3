"""How long a rank may go without progress."""

import math
from typing import NamedTuple

from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.records import STAGES, Stage

FOREVER_S = 365 * 86400.0

# "auto": a place's limit is this many times the longest wait seen there, once it has been passed often enough.
_MARGIN = 20
_FLOOR_S = 120.0
_PASSES = 3
_NEVER_LEARNT = (Stage.STARTUP, Stage.TEARDOWN, Stage.OTHER)


class Limit(NamedTuple):
    seconds: float  # inf: no limit
    is_set: bool  # a limit that is not set applies only while another rank is kept waiting


def backstop(settings: Settings, default: float, *stages: Stage) -> float:
    """The backend's own timeout: after every limit, so that the guard speaks first, and not long after.

    A stage with no limit does not count, unless it is one of ``stages``.
    """
    if any(settings.limit(stage) == math.inf for stage in stages):
        return FOREVER_S
    return min(1.1 * max([default, *filter(math.isfinite, settings.limits())]) + 60, FOREVER_S)


class Limits:
    """The limit of each place in the run: the user's, a learnt one, or the default. Only the main thread uses it."""

    def __init__(self, settings: Settings, default: float) -> None:
        self.learning = settings.stage_timeouts == "auto"
        self.backstop = backstop(settings, default, Stage.DATA, Stage.TRAIN)  # for those, ranks wait in the backend
        self._settings = settings
        self._default = default
        self._passes: dict[tuple[str, str], int] = {}
        self._longest: dict[str, float] = {}

    def at(self, stage: str, hook: str) -> Limit:
        chosen = self._settings.limit(stage if stage in STAGES else Stage.OTHER)
        if chosen is not None:
            return Limit(chosen, True)
        # Passes count per hook, so that a first epoch end or first step is never held to the pace of the batches.
        # The time is the longest of the whole stage, so that a compiling first step leaves room for a recompilation.
        if self._passes.get((stage, hook), 0) >= _PASSES and stage not in _NEVER_LEARNT:
            learnt = max(_FLOOR_S, _MARGIN * self._longest[stage])
            if learnt < self._default:
                return Limit(learnt, True)
        return Limit(self._default, False)

    def learn(self, stage: str, hook: str, seconds: float) -> None:
        """Note that passing this place took ``seconds``."""
        self._passes[stage, hook] = self._passes.get((stage, hook), 0) + 1
        self._longest[stage] = max(seconds, self._longest.get(stage, 0.0))
