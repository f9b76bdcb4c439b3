"""Find the known messages in a stream of text, one block at a time, and tell which rank wrote each.

Colour codes are removed, and each line is split into its prefixes (timestamps, launchers' labels) and its body. The
bodies are searched as one text, so that a message is found however it was wrapped. The prefixes say who wrote it.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from msgspec import Struct

from lightning_ddp_guard.log_analysis.formats import FORMATS, Message

_CONTEXT = 24  # lines kept on both sides of a block's edge: more than any wrapped message takes
_NARROWEST = 40  # no terminal wraps a shorter line
_LONGEST = 4000  # a longer line is read as if wrapped here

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
    r"\(\w+ pid=[^)\n]{1,60}\)|\[pod/[^]\n]{1,200}\]|[\w.-]{1,63} +\|(?= )",  # Ray, kubectl, Compose
)
_LINE = re.compile(rf"([\r\n]?(?:[ \t]{{0,8}}(?:{'|'.join(_PREFIXES)})){{0,6}})([^\r\n]{{0,{_LONGEST}}})", re.M)
_MARGIN = re.compile(r" \w+\.py:\d+$")  # the right-hand column of rich's log handler
_RANK = re.compile(r"\[rank:? ?(\d{1,6})\]")
_TASK = re.compile(r"(?:^|\s)(\d{1,6}):(?=\s|$)|\[default(\d{1,6})\]|\[\d+,(\d{1,6})\]<")
_MESSAGE_START = re.compile(r"\[[EWIF][\d ]|what\(\):|^[\w.]*(?:Error|Exception):")


class Hit(Struct, frozen=True):
    """One known message."""

    kind: Message
    values: dict[str, str]
    source: str
    line: int
    text: str  # as matched, on one line
    lead: str  # what precedes it on its line, after the prefixes
    rank: int | None  # from a `[rank3]` label
    task: int | None  # from a launcher's label, which may count nodes or local ranks instead

    @property
    def place(self) -> str:
        return f"{self.source}:{self.line}"


class Scanner:
    """Reads one file. ``ranks`` are those whose label it has seen so far."""

    def __init__(self, source: str) -> None:
        self.ranks: set[int] = set()
        self._source = source
        self._lines: list[tuple[str, str]] = []  # the line break and prefixes, and the text after them
        self._first = 0  # lines before this one were searched with the block before
        self._number = 0  # line feeds before the lines in hand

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
        joined = "".join(bodies)
        present = {anchor for anchor in {known.anchor for known in FORMATS} if anchor in joined}
        if not present:
            return
        bodies = [_MARGIN.sub("", body).rstrip() if ".py:" in body else body for body in bodies]
        text = "\n".join(bodies)
        starts = list(accumulate((len(body) + 1 for body in bodies), initial=0))
        numbers = list(accumulate(prefix.startswith("\n") for prefix, _ in self._lines))
        found = []
        for known in FORMATS:
            if known.anchor in present:
                matches = known.pattern.finditer(text, starts[self._first])
                found += [(match, known) for match in matches if match.start() < starts[last]]
        for match, known in sorted(found, key=lambda pair: pair[0].start()):
            index = bisect_right(starts, match.start()) - 1
            lead = text[starts[index] : match.start()]
            rank, task = _writer(self._lines, index, lead, match[0])
            quoted = " ".join(match[0].split())
            number = self._number + numbers[index]
            yield Hit(known.kind, known.values(match), self._source, number, quoted, lead, rank, task)


def _writer(lines: Sequence[tuple[str, str]], index: int, lead: str, matched: str) -> tuple[int | None, int | None]:
    """The labels on a message's line or, if that continues a wrapped one, on the line where it began."""
    rank = task = None
    for back in range(min(index + 1, 6)):
        prefix, body = lines[index - back]
        before, start = lead, lead + matched[:12]
        if back:
            before = start = body.strip()
        if task is None and (label := _TASK.search(prefix)):
            task = int(label[label.lastindex or 0])
        if labels := _RANK.findall(prefix + before):
            rank = int(labels[-1])
        # A line is wrapped only where the next word would not have fitted.
        width = len("".join(lines[index - back - 1])) + len(body.strip().partition(" ")[0])
        if rank is not None or _MESSAGE_START.search(start) or width < _NARROWEST:
            break
    return rank, task
