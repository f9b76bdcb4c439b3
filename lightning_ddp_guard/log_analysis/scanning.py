"""Find the known messages in a stream of text, one block at a time, and tell which rank wrote each.

Colour codes are removed, and each line is split into its prefixes (timestamps, launchers' labels) and its body. The
bodies are searched as one text, so that a message is found however it was wrapped. The prefixes say who wrote it.

A job that catches an error may print it just as a dying one does. What tells them apart is the progress that follows.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate

from msgspec import Struct

from lightning_ddp_guard.diagnosis.failures import FailureKind, Template
from lightning_ddp_guard.log_analysis.formats import FORMATS, Format, Message

_CONTEXT = 24  # lines kept on both sides of a block's edge: more than any wrapped message takes
_NARROWEST = 40  # no terminal wraps a shorter line
_LONGEST = 4000  # a longer line is read as if wrapped here
_QUOTED = 400  # characters kept on both sides of a message

# Colour codes: as they are, as `cat -v`, syslog and JSON spell them, and with the escape lost in a paste.
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\x1b\(B")
_SPELT_COLOURS = re.compile(r"(?:\^\[|#033|\\u001b|\\x1b|\\033|\ufffd)?\[\d[\d;]{0,20}m")
_HAS_SPELT_COLOURS = re.compile(r"\[\d[\d;]{0,20}m")
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_STAMP = rf"(?:(?:\d{{2,4}}[-/]\d\d[-/]\d{{2,4}}|[A-Z][a-z][a-z] +\d\d?)[T _])?{_CLOCK}(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_PREFIXES = (
    rf"{_STAMP}(?: std(?:out|err) [FP])?|\[{_STAMP}\]",
    r"\[(?:rank|default)\d+\]:|\[rank: \d+\]|\[\d+,\d+\]<std\w+>:",  # torch, torchrun --tee, Lightning, mpirun
    r"[\w.-]{0,63}\d:(?= |$)",  # srun --label, pdsh
    r"\([\w=, ]{0,80}pid=[^)\n]{1,60}\)|\[pod/[^]\n]{1,200}\]|[\w.-]{1,63} +\|(?= )",  # Ray, kubectl, Compose
)
_LINE = re.compile(rf"([\r\n]?(?:[ \t]{{0,8}}(?:{'|'.join(_PREFIXES)})){{0,6}})([^\r\n]{{0,{_LONGEST}}})", re.M)
_MARGIN = re.compile(r" \w+\.py:\d+$")  # the right-hand column of rich's log handler
_RANK = re.compile(r"\[rank:? ?(\d{1,6})\]")
_TASK = re.compile(r"(?:^|\s)(\d{1,6}):(?=\s|$)|\[default(\d{1,6})\]|\[\d+,(\d{1,6})\]<")
_PID = re.compile(r"pid=(\d{1,9})")
_MESSAGE_START = re.compile(
    r"\[[EWIF][\d ]|what\(\):|^[\w.]*(?:Error|Exception):|^[EWI]\d{4} |Traceback|WARN|INFO|ERROR|NVRM|slurmstepd|srun:"
    r"|Exception raised from"
)

MOST_STEPS = 20  # progress is counted this far after each message, which spares the lines of a healthy stretch
_SKEW_S = 5  # between the clocks of two nodes
_PROGRESS = re.compile(
    r"\d(?:/[\d?]{1,12}|it) \[|(?:step|iter|iteration|epoch)\W{1,6}\d|loss\W{1,6}\d{1,9}\.\d\d", re.I
)
_BAR_TIMES = re.compile(r"\[\d{1,3}:\d\d[\d:]{0,4}[<,\]].*")
# torch's own stamp, `[E311 04:10:52` or `W0311 04:10:52`. Other stamps may be in another time zone.
_TORCH_STAMP = re.compile(r"\b[EWIF](\d\d?)(\d\d) (\d\d):(\d\d):(\d\d)")


class LogPosition(Struct, frozen=True):
    """A place in the logs."""

    source: str
    line: int
    steps: int  # lines of progress that were counted before it in its file
    clock: int | None  # in seconds, for comparison only

    @property
    def place(self) -> str:
        return f"{self.source}:{self.line}"

    def before(self, other: "LogPosition") -> bool:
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
    if (stamp := _TORCH_STAMP.search(text)) is None:
        return None
    month, day, hour, minute, second = map(int, stamp.groups())
    return (((month * 31 + day) * 24 + hour) * 60 + minute) * 60 + second


class Labels(Struct, frozen=True):
    """What a line's prefixes say of its writer."""

    rank: int | None = None  # from torch's `[rank3]`
    task: int | None = None  # from a launcher's label, which may count nodes or local ranks instead
    pid: int | None = None  # from Ray's
    inherited: bool = False  # they stand on an earlier line, which this one seems to continue


class Hit(Struct, frozen=True):
    """One known message, as it was found in a log."""

    kind: Message
    values: dict[str, str]
    at: LogPosition
    text: str  # as matched, on one line
    lead: str  # what precedes it on its line, after the prefixes
    trail: str  # and what follows it
    labels: Labels
    failure: FailureKind | None

    @property
    def place(self) -> str:
        return self.at.place


class Scanner:
    """Finds the known messages in one file. ``ranks`` are those whose label it has seen so far."""

    def __init__(self, source: str) -> None:
        self.ranks: set[int] = set()
        self.progress = Progress()
        self._source = source
        self._lines: list[tuple[str, str]] = []  # the line break and prefixes, and the text after them
        self._first = 0  # lines before this one were searched with the block before
        self._number = 0  # line feeds before the lines in hand

    @property
    def lines(self) -> int:
        """The number of the last line that was read."""
        return self._number + sum(prefix.startswith("\n") for prefix, _ in self._lines)

    def scan(self, blocks: Iterable[str]) -> Iterator[Hit]:
        """Yield the file's messages in order. A block may end anywhere."""
        unfinished = "\n"
        for block in blocks:
            text = unfinished + block
            end = max(text.rfind("\n"), text.rfind("\r"))
            if end < 0 or len(text) - end > _LONGEST:
                end = len(text)
            unfinished = text[end:]
            yield from self._take(text[:end], keep=_CONTEXT)
        yield from self._take(unfinished, keep=0)

    def _take(self, text: str, keep: int) -> Iterator[Hit]:
        """Add whole lines, and search all but the last ``keep``, on which a message may be cut short."""
        text = _ESCAPES.sub("", text.replace("\0", "").replace("\r\n", "\n").removesuffix("\r"))
        if _HAS_SPELT_COLOURS.search(text):
            text = _SPELT_COLOURS.sub("", text)
        self.ranks.update(map(int, set(_RANK.findall(text))))
        self._lines += _LINE.findall(text)[:-1]  # the last match is the empty one at the end
        last = max(self._first, len(self._lines) - keep)
        yield from self._search(last)
        done = max(0, last - _CONTEXT)
        self._number += "".join([prefix for prefix, _ in self._lines[:done]]).count("\n")
        self._lines, self._first = self._lines[done:], last - done

    def _search(self, last: int) -> Iterator[Hit]:
        """The messages that start on the lines from ``_first`` up to ``last``, in order."""
        bodies = [body.strip() for _, body in self._lines]
        possible = _possible_formats("".join(bodies))
        if not possible:
            self.progress.read(bodies[self._first : last])
            return
        bodies = [_MARGIN.sub("", body).rstrip() if ".py:" in body else body for body in bodies]
        text = "\n".join(bodies)
        starts = list(accumulate((len(body) + 1 for body in bodies), initial=0))
        numbers = list(accumulate(prefix.startswith("\n") for prefix, _ in self._lines))
        found = []
        for known in possible:
            matches = known.template.pattern.finditer(text, starts[self._first])
            found += [(match, known) for match in matches if match.start() < starts[last]]
        read = self._first
        for match, known in sorted(found, key=lambda pair: pair[0].start()):
            index = bisect_right(starts, match.start()) - 1
            self.progress.read(bodies[read:index])
            read = index
            lead = text[max(starts[index], match.start() - _QUOTED) : match.start()]
            trail = text[match.end() : match.end() + _QUOTED].partition("\n")[0]
            at = LogPosition(self._source, self._number + numbers[index], self.progress.mark(), clock_of(lead))
            labels, quoted = _labels(self._lines, index, lead, match[0]), " ".join(match[0].split())
            yield Hit(known.kind, known.template.values(match), at, quoted, lead, trail, labels, known.failure)
        self.progress.read(bodies[read:last])


def starts_message(text: str) -> bool:
    """Whether a line is a message of its own, and not the rest of an earlier one."""
    return bool(_MESSAGE_START.search(text))


def _possible_formats(text: str) -> list[Format]:
    """The formats whose words are all in the text. They are looked for in its vocabulary, which is far shorter."""
    is_present = cache(b" ".join(_vocabulary(text)).__contains__)
    return [known for known in FORMATS if all(map(is_present, _words(known.template)))]


def _vocabulary(text: str) -> set[bytes]:
    """The different words, without their digits: what is left of a log repeats itself."""
    return set(text.encode("ascii", "ignore").translate(None, b"0123456789").split())


@cache
def _words(template: Template) -> list[bytes]:
    return sorted(_vocabulary(" ".join(template.words)), key=len, reverse=True)


def _labels(lines: Sequence[tuple[str, str]], index: int, lead: str, matched: str) -> Labels:
    """The labels on a message's line or, if that continues a wrapped one, on the line where it began."""
    task = None
    pid = int(label[1]) if (label := _PID.search(lines[index][0])) else None
    for back in range(min(index + 1, 6)):
        prefix, body = lines[index - back]
        before, start = lead, lead + matched[:12]
        if back:
            before = start = body.strip()
        if task is None and (label := _TASK.search(prefix)):
            task = int(label[label.lastindex or 0])
        if ranks := _RANK.findall(prefix + before):
            return Labels(int(ranks[-1]), task, pid, inherited=back > 0)
        # A line is wrapped only where the next word would not have fitted.
        width = len("".join(lines[index - back - 1])) + len(body.strip().partition(" ")[0])
        if starts_message(start) or width < _NARROWEST:
            break
    return Labels(None, task, pid)
