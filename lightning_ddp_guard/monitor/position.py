"""Where this rank is: its stage and hook, their limit, and whether collectives are gated there."""

import time
from typing import NamedTuple

from lightning_ddp_guard.monitor.journal import PLACE, PROGRESS, Journal
from lightning_ddp_guard.monitor.limits import Limit, Limits


class Section(NamedTuple):
    """A stretch of the user's code, from ``stage()``. It hides Lightning's stage for as long as it lasts."""

    name: str
    limit: Limit | None  # None: the limit of the built-in stage of that name, or of "other"
    gated: bool | None  # None: as outside


class Position:
    def __init__(self, journal: Journal, limits: Limits) -> None:
        self.limits = limits
        self.place = ("other", "")  # the stage and hook that others see
        self.gated = True
        self._journal, self._words = journal, journal.words
        self._stage, self.hook, self._in_hot_loop = "other", "", False
        self._sections: list[Section] = []
        self._packed: dict[tuple[str, str], bytes] = {}
        self._since = time.monotonic()

    def move(self, stage: str, hook: str = "") -> None:
        """Note progress. This runs a dozen times in a training step."""
        limits = self.limits
        if limits.learning:
            self._learn()
        self._stage, self.hook = stage, hook
        if self._sections or limits.learning:
            packed = self._pack()
        else:
            self.place = place = (stage, hook)
            packed = self._packed.get(place) or self._packed.setdefault(place, self._pack())
        self._journal.write_place(packed)
        self._words[PROGRESS] += 1

    def set_hot(self, hot: bool) -> None:
        """In a hot loop collectives are journalled but not gated."""
        self._in_hot_loop = hot
        self.gated = not hot
        for section in self._sections:
            self.gated = self.gated if section.gated is None else section.gated

    def enter(self, section: Section) -> None:
        self._sections.append(section)
        self._refresh()

    def leave(self) -> None:
        self._sections.pop()
        self._refresh()

    def _refresh(self) -> None:
        self._since = time.monotonic()  # a section has its own limit, and teaches nothing about the stage
        self.set_hot(self._in_hot_loop)
        self.move(self._stage, self.hook)

    def _learn(self) -> None:
        now = time.monotonic()
        if not self._sections:
            self.limits.learn(self._stage, self.hook, now - self._since)
        self._since = now

    def _pack(self) -> bytes:
        section = self._sections[-1] if self._sections else None
        stage = section.name if section else self._stage
        limit = (section and section.limit) or self.limits.at(stage, self.hook)
        self.place = (stage, self.hook)
        return PLACE.pack(limit.seconds, limit.is_set, section is not None, stage.encode(), self.hook.encode())
