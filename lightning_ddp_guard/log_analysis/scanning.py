"""Find the known messages in a stream of text, one block at a time.

The bodies of the lines are searched as one text, so that a message is found however it was wrapped.

A job that catches an error may print it just as a dying one does. What tells them apart is the progress that follows.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate

from msgspec import Struct

from lightning_ddp_guard.diagnosis.failures import FailureKind, Template
from lightning_ddp_guard.log_analysis.formats import FORMATS, Format, Message
from lightning_ddp_guard.log_analysis.lines import Labels, Line, labels_of, ranks_in, split

_CONTEXT = 24  # lines kept on both sides of a block's edge: more than any wrapped message takes
_QUOTED = 400  # characters kept on both sides of a message
_MARGIN = re.compile(r" \w+\.py:\d+$")  # the right-hand column of rich's log handler

WENT_ON = 2  # steps after a message that show the job to have survived it. One may be a bar that was closed.
MOST_STEPS = 20  # progress is counted this far after each message, which spares the lines of a healthy stretch
_SKEW_S = 5  # between the clocks of two nodes
_PROGRESS = re.compile(
    r"\d(?:/[\d?]{1,12}|it) \[|(?:step|iter|iteration|epoch)\W{1,6}\d|loss\W{1,6}\d{1,9}\.\d\d", re.I
)
# wandb sums up a run as it ends, and a traceback's source or a launcher's command may hold any words.
_NO_PROGRESS = re.compile(r'wandb: |File "|exits with return code')
_BAR_TIMES = re.compile(r"\[\d{1,3}:\d\d[\d:]{0,4}[<,\]].*")
# torch's own stamp, `[E311 04:10:52` or `W0311 04:10:52`. Other stamps may be in another time zone.
_TORCH_STAMP = re.compile(r"\b[EWIF](\d\d?)(\d\d) (\d\d):(\d\d):(\d\d)")


class LogPosition(Struct, frozen=True):
    """A place in the logs."""

    source: str
    line: int  # as grep counts
    row: int  # a carriage return starts one too
    steps: int  # lines of progress that were counted before it in its file
    clock: int | None = None  # in seconds, for comparison only

    @property
    def place(self) -> str:
        return f"{self.source}:{self.line}"

    def before(self, other: "LogPosition") -> bool:
        """Whether the log shows that this came first. Across files, only the clocks can."""
        if self.clock is not None and other.clock is not None and abs(self.clock - other.clock) > _SKEW_S:
            return self.clock < other.clock
        return self.source == other.source and self.row < other.row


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

    def read(self, lines: Iterable[Line]) -> None:
        for _, body in lines:
            if self.steps >= self._limit:
                return
            if not _PROGRESS.search(body) or _NO_PROGRESS.search(body):
                continue
            # A bar that is drawn again with only a new time has not moved.
            if (shown := _BAR_TIMES.sub("", body.strip())) != self._last:
                self.steps += 1
                self._last = shown


class Hit(Struct, frozen=True):
    """One known message, as it was found in a log."""

    kind: Message
    values: dict[str, str]
    at: LogPosition
    text: str  # as matched, on one line
    lead: str  # what precedes it on its line, after the prefixes
    trail: str  # and what follows it
    indent: int  # of its line, after the prefixes
    labels: Labels
    failure: FailureKind | None

    @property
    def place(self) -> str:
        return self.at.place

    @property
    def sentence(self) -> str:
        """The message with the rest of its line, but for a logger's heading."""
        return self.lead.rpartition("NCCL WARN ")[2].rpartition("] ")[2][-80:] + self.text + self.trail


class Scanner:
    """Finds the known messages in one file. ``ranks`` collects the labels of the lines that it has passed."""

    def __init__(self, source: str) -> None:
        self.ranks: set[int] = set()
        self._progress = Progress()
        self._source = source
        self._lines: list[Line] = []
        self._first = 0  # lines before this one were searched with the block before
        self._number = 0  # line feeds before the lines in hand
        self._row = 0  # and lines

    @property
    def end(self) -> LogPosition:
        """The last line that was read."""
        number = self._number + sum(prefix.startswith("\n") for prefix, _ in self._lines)
        return LogPosition(self._source, number, self._row + len(self._lines) - 1, self._progress.steps)

    def scan(self, blocks: Iterable[str]) -> Iterator[Hit]:
        """Yield the file's messages in order."""
        for lines in split(blocks):
            self._lines += lines
            # On the last lines a message may be cut short.
            last = max(self._first, len(self._lines) - _CONTEXT)
            yield from self._search(last)
            done = max(0, last - _CONTEXT)
            self._number += "".join([prefix for prefix, _ in self._lines[:done]]).count("\n")
            self._lines, self._first, self._row = self._lines[done:], last - done, self._row + done
        yield from self._search(len(self._lines))

    def _search(self, last: int) -> Iterator[Hit]:
        """The messages that start on the lines from ``_first`` up to ``last``, in order."""
        bodies = [body.strip() for _, body in self._lines]
        possible = _possible_formats("".join(bodies))
        if not possible:
            self._pass(self._first, last)
            return
        bodies = [_MARGIN.sub("", body).rstrip() if ".py:" in body else body for body in bodies]
        text = "\n".join(bodies)
        starts = list(accumulate((len(body) + 1 for body in bodies), initial=0))
        numbers = list(accumulate((prefix.startswith("\n") for prefix, _ in self._lines), initial=self._number))
        found = []
        for known in possible:
            matches = known.template.pattern.finditer(text, starts[self._first])
            found += [(match, known) for match in matches if match.start() < starts[last]]
        passed = self._first
        for match, known in sorted(found, key=lambda pair: pair[0].start()):
            index = bisect_right(starts, match.start()) - 1
            self._pass(passed, index)
            passed, body = index, self._lines[index][1]
            lead = text[max(starts[index], match.start() - _QUOTED) : match.start()]
            yield Hit(
                known.kind,
                known.template.values(match),
                LogPosition(self._source, numbers[index + 1], self._row + index, self._progress.mark(), _clock(lead)),
                " ".join(match[0].split()),
                lead,
                text[match.end() : match.end() + _QUOTED].partition("\n")[0],
                len(body) - len(body.lstrip()),
                labels_of(self._lines, index, lead, match[0]),
                known.failure,
            )
        self._pass(passed, last)

    def _pass(self, start: int, end: int) -> None:
        lines = self._lines[start:end]
        self._progress.read(lines)
        self.ranks |= ranks_in(lines)


def _clock(text: str) -> int | None:
    """The time in torch's stamp, if the text has one."""
    if (stamp := _TORCH_STAMP.search(text)) is None:
        return None
    month, day, hour, minute, second = map(int, stamp.groups())
    return (((month * 31 + day) * 24 + hour) * 60 + minute) * 60 + second


def _possible_formats(text: str) -> list[Format]:
    """The formats whose words are all in the text. They are looked for in its vocabulary, which is far shorter."""
    is_present = cache(b" ".join(_vocabulary(text)).__contains__)
    return [known for known in FORMATS if all(map(is_present, _words(known.clue)))]


def _vocabulary(text: str) -> set[bytes]:
    """The different words, without their digits: what is left of a log repeats itself."""
    return set(text.encode("ascii", "ignore").translate(None, b"0123456789").split())


@cache
def _words(template: Template) -> list[bytes]:
    return sorted(_vocabulary(" ".join(template.words)), key=len, reverse=True)
