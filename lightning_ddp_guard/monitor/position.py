"""Where this rank is: its stage and hook, their limit, and whether collectives are gated there."""

import time
from typing import NamedTuple

from lightning_ddp_guard.monitor.limits import Limit, Limits
from lightning_ddp_guard.monitor.node import Place, SharedMemory
from lightning_ddp_guard.monitor.node.memory import seal
from lightning_ddp_guard.records import Stage


class Section(NamedTuple):
    """A stretch of the user's code, from ``stage()``. It hides Lightning's stage for as long as it lasts."""

    name: str
    limit: Limit | None  # None: the limit of the built-in stage of that name, or of "other"
    gated: bool | None  # None: as outside


class Position:
    """The stage and hook that this rank is in, which it publishes in shared memory with their time limit.

    Only the main thread moves it. A thread that makes a collective may read ``place`` and ``gated``.
    """

    def __init__(self, memory: SharedMemory, limits: Limits) -> None:
        self.place: tuple[str, str] = (Stage.OTHER, "")  # the stage and hook that others see
        self.gated = True
        self._limits, self._main, self._shared_place = limits, memory.main, memory.sealed_place
        self._outside_sections: tuple[str, str] = self.place
        self._in_hot_loop = False
        self._sections: list[Section] = []
        self._sealed: dict[tuple[str, str], bytes] = {}
        self._since = time.monotonic()

    def move(self, stage: str, hook: str = "") -> None:
        """Note progress. It runs two dozen times a training step, so the usual case is a look-up and two stores."""
        if self._limits.learning:
            self._learn()
        self.place = self._outside_sections = place = (stage, hook)
        if self._sections or self._limits.learning:
            sealed = self._seal(stage, hook)
        else:
            sealed = self._sealed.get(place) or self._sealed.setdefault(place, self._seal(stage, hook))
        self._shared_place[:] = sealed
        self._main.progress += 1

    def set_hot(self, hot: bool) -> None:
        """In a hot loop collectives are journalled but not gated."""
        self._in_hot_loop = hot
        self.gated = not hot
        for section in self._sections:
            if section.gated is not None:
                self.gated = section.gated

    @property
    def sections(self) -> tuple[Section, ...]:
        """Those that are open, outermost first."""
        return tuple(self._sections)

    def enter(self, section: Section) -> None:
        self._sections.append(section)
        self._refresh()

    def leave(self) -> None:
        self._sections.pop()
        self._refresh()

    def _refresh(self) -> None:
        self._since = time.monotonic()  # a section has its own limit, and teaches nothing about the stage
        self.set_hot(self._in_hot_loop)
        self.move(*self._outside_sections)

    def _learn(self) -> None:
        """This is no deadline, and takes the system's time: the peers would count a GIL that is held here."""
        now = time.monotonic()
        if not self._sections:
            self._limits.learn(*self._outside_sections, now - self._since)
        self._since = now

    def _seal(self, stage: str, hook: str) -> bytes:
        limit = None
        if self._sections:
            stage, limit, _ = self._sections[-1]
            self.place = (stage, hook)
        seconds, is_set = limit or self._limits.at(stage, hook)
        return seal(Place(seconds, is_set, bool(self._sections), stage, hook).pack())
