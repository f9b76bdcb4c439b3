"""When a message was written: what came before it, and whether the job went on afterwards.

A job that catches an error may print it just as a dying one does. What tells them apart is the progress that follows.
"""

import re
from collections.abc import Iterable

from msgspec import Struct

MOST_STEPS = 20  # progress is counted this far after each message, which spares the lines of a healthy stretch
_SKEW_S = 5  # between the clocks of two nodes
_PROGRESS = re.compile(
    r"\d(?:/[\d?]{1,12}|it) \[|(?:step|iter|iteration|epoch)\W{1,6}\d|loss\W{1,6}\d{1,9}\.\d\d", re.I
)
_BAR_TIMES = re.compile(r"\[\d{1,3}:\d\d[\d:]{0,4}[<,\]].*")
# torch's own stamp, `[E311 04:10:52` or `W0311 04:10:52`. Other stamps may be in another time zone.
_STAMP = re.compile(r"\b[EWIF](\d\d?)(\d\d) (\d\d):(\d\d):(\d\d)")


class Moment(Struct, frozen=True):
    """A place in the logs."""

    source: str
    line: int
    steps: int  # lines of progress that were counted before it in its file
    clock: int | None  # in seconds, for comparison only

    @property
    def place(self) -> str:
        return f"{self.source}:{self.line}"

    def before(self, other: "Moment") -> bool:
        """Whether the log shows that this came first. Across files, only the clocks can."""
        if self.clock is not None and other.clock is not None and abs(self.clock - other.clock) > _SKEW_S:
            return self.clock < other.clock
        return self.source == other.source and self.line < other.line


class Progress:
    """Counts the lines of one file that show a step being taken."""

    def __init__(self) -> None:
        self.steps = 0
        self._limit = MOST_STEPS
        self._last = ""

    def mark(self) -> int:
        """The count so far. The steps that follow are counted too."""
        self._limit = self.steps + MOST_STEPS
        return self.steps

    def read(self, lines: Iterable[str]) -> None:
        for line in lines:
            if self.steps >= self._limit:
                return
            # A bar that is drawn again with only a new time has not moved.
            if _PROGRESS.search(line) and (shown := _BAR_TIMES.sub("", line)) != self._last:
                self.steps += 1
                self._last = shown


def clock_of(text: str) -> int | None:
    """The time in torch's stamp, if the text has one."""
    if (stamp := _STAMP.search(text)) is None:
        return None
    month, day, hour, minute, second = map(int, stamp.groups())
    return (((month * 31 + day) * 24 + hour) * 60 + minute) * 60 + second
