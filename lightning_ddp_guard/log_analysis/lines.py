"""Take off what terminals, launchers and platforms put around a job's own lines.

JSON lines are unpacked and colour codes removed. Each line is then split into its prefixes (timestamps, launchers'
labels) and its body. The prefixes say who wrote it.
"""

import json
import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

Line = tuple[str, str]  # the line break and prefixes, and the text after them

_NARROWEST = 40  # no terminal wraps a shorter line
_LONGEST = 4000  # a longer line is read as if wrapped here
_LONGEST_RECORD = 2**17  # of a JSON line. Docker cuts lines at 16 kB, and escapes may make that six times as long.

# Where Docker, fluentd, journald, Google Cloud, CloudWatch and JSON formatters keep a line's text.
_TEXT_FIELDS = ("log", "message", "msg", "MESSAGE", "textPayload", "exc_info")
_HAS_RECORDS = re.compile(rf'"(?:{"|".join(_TEXT_FIELDS)})" ?:')
_RECORD = re.compile(r'(?<![^\r\n])([^\r\n{]{0,300})(\{ ?"[^\r\n]*\})[, \t]{0,9}(?![^\r\n])')
# Colour codes: as they are, as `cat -v`, syslog and JSON spell them, and with the escape lost in a paste.
_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\)|\x1b\(B")
_SPELT_COLOURS = re.compile(r"(?:\^\[|#033|\\u001b|\\x1b|\\033|\ufffd)?\[\d[\d;]{0,20}m")
_HAS_SPELT_COLOURS = re.compile(r"\[\d[\d;]{0,20}m")
_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_STAMP = rf"(?:(?:\d{{2,4}}[-/]\d\d[-/]\d{{2,4}}|[A-Z][a-z][a-z] +\d\d?)[T _])?{_CLOCK}(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_PREFIXES = (
    rf"{_STAMP}(?: std(?:out|err) [FP]| [\w.-]{{1,63}} [\w.-]{{1,63}}\[\d+\]:)?|\[{_STAMP}\]",  # also CRI, syslog
    r"\[(?:rank|default)\d+\]:|\[rank: \d+\]|\[\d+,\d+\]<std\w+>:",  # torch, torchrun --tee, Lightning, mpirun
    r"[\w.-]{0,63}\d:(?= |$)",  # srun --label, pdsh
    r"[a-z][a-z-]{0,62}:(?= \[rank\d+\]:)",  # pdsh, for a host with no number: only torch's label tells it from a word
    r"\([\w=, ]{0,80}pid=[^)\n]{1,60}\)|\[pod/[^]\n]{1,200}\]|[\w.-]{1,63} +\|(?= )",  # Ray, kubectl, Compose
)
_PREFIX = re.compile(rf"(?:[ \t]{{0,8}}(?:{'|'.join(_PREFIXES)})){{0,6}}", re.M)
_LINE = re.compile(rf"([\r\n]?{_PREFIX.pattern})([^\r\n]{{0,{_LONGEST}}})", re.M)
_RANK = re.compile(r"\[rank:? ?(\d{1,6})\]")
_TASK = re.compile(r"(?:^|\s)(\d{1,6}):(?=\s|$)|\[default(\d{1,6})\]|\[\d+,(\d{1,6})\]<")
_PID = re.compile(r"pid=(\d{1,9})")
_HOST = re.compile(r"\[pod/[^]]+\]|(?<!\S)[a-z][\w.-]*\d(?::(?!\S)| +\|)")
_MESSAGE_START = re.compile(
    r"\[[EWIF][\d ]|what\(\):|^[\w.]*(?:Error|Exception):|^[EWI]\d{4} |Traceback|WARN|INFO|ERROR|NVRM|slurmstepd|srun:"
    r"|Exception raised from|\*\*\* |MPI_ABORT|Warning: "
)


class Labels(Struct, frozen=True):
    """What a line's prefixes say of its writer."""

    rank: int | None = None  # from torch's `[rank3]`
    task: int | None = None  # from a launcher's label, which may count nodes or local ranks instead
    pid: int | None = None  # from Ray's
    host: str = ""  # from kubectl's, Compose's or pdsh's
    inherited: bool = False  # they stand on an earlier line, which this one seems to continue


def split(blocks: Iterable[str]) -> Iterator[list[Line]]:
    """The lines of a text, a block's worth at a time. A block may end anywhere."""
    unfinished = "\n"
    for block in blocks:
        text = unfinished + block
        end = max(text.rfind("\n"), text.rfind("\r"))
        if end < 0 or len(text) - end > _LONGEST_RECORD:
            end = len(text)
        unfinished = text[end:]
        yield _whole_lines(text[:end])
    yield _whole_lines(unfinished)


def starts_message(text: str) -> bool:
    """Whether a line is a message of its own, and not the rest of an earlier one."""
    return bool(_MESSAGE_START.search(text))


def ranks_in(lines: Iterable[Line]) -> set[int]:
    """The ranks whose label is anywhere in these lines."""
    return set(map(int, set(_RANK.findall("".join(map("".join, lines))))))


def labels_of(lines: Sequence[Line], index: int, lead: str, matched: str) -> Labels:
    """The labels on a message's line or, if that continues a wrapped one, on the line where it began."""
    task = None
    pid = int(label[1]) if (label := _PID.search(lines[index][0])) else None
    host = label[0] if (label := _HOST.search(lines[index][0])) else ""
    for back in range(min(index + 1, 6)):
        prefix, body = lines[index - back]
        before, start = lead, lead + matched[:12]
        if back:
            before = start = body.strip()
        if task is None and (label := _TASK.search(prefix)):
            task = int(label[label.lastindex or 0])
        if ranks := _RANK.findall(prefix + before):
            return Labels(int(ranks[-1]), task, pid, host, inherited=back > 0)
        # A line is wrapped only where the next word would not have fitted.
        width = len("".join(lines[index - back - 1])) + len(body.strip().partition(" ")[0])
        if starts_message(start) or width < _NARROWEST:
            break
    return Labels(None, task, pid, host)


def _whole_lines(text: str) -> list[Line]:
    text = text.replace("\0", "").replace("\r\n", "\n").removesuffix("\r")
    if _HAS_RECORDS.search(text):
        text = _RECORD.sub(_unpacked, text)
    text = _ESCAPES.sub("", text)
    if _HAS_SPELT_COLOURS.search(text):
        text = _SPELT_COLOURS.sub("", text)
    return _LINE.findall(text)[:-1]  # the last match is the empty one at the end


def _unpacked(line: re.Match[str]) -> str:
    """The text of a JSON line. Its own line breaks become carriage returns, which line numbers do not count."""
    prefix = line[1].rstrip()
    try:
        record = json.loads(line[2]) if _PREFIX.fullmatch(prefix) else {}
    except (ValueError, RecursionError):
        return line[0]
    texts = [record[name] for name in _TEXT_FIELDS if isinstance(record.get(name), str)]
    if not texts:
        return line[0]
    return "\r".join(line[1] + part for text in texts for part in text.rstrip("\r\n").split("\n"))
