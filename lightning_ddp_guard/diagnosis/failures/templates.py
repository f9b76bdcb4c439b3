"""The notation in which the messages of other programs are written down.

A template is the message's own text, with ``{name:kind}`` for a value and ``…`` for a stretch to skip. It matches
wherever a terminal or a log handler has wrapped the line, also in the middle of a word or a number.
"""

import re
from dataclasses import dataclass
from functools import cached_property

# What each kind of value may look like. Every repeat has a bound, so that no text can make a search slow.
_VALUES = {
    "number": r"-?\s{0,200}\d(?:\n{0,3}\d){0,17}",
    "positive": r"[1-9](?:\n{0,3}\d){0,17}",
    # The last thing in a message: digits on the next line are part of it only if they stand alone there.
    "last": r"-?\d{1,18}(?:\n\d{1,6}$)?",
    "word": r"[\w.](?:\n{0,3}[\w.]){0,80}",
    "address": r"[\w.:%-](?:\n{0,3}[\w.:%-]){0,255}",
    "host": r"[\w.-](?:\n{0,3}[\w.-]){0,255}",
    "work": r"(?:[\w=,\[\]\s]|\(\s{0,9}m\s{0,9}s\s{0,9}\)){1,250}",
    "label": r"[^()]{0,100}",
    "ranks": r"\d[\d,\s]{0,2000}",
    "ranges": r"\d[\d,-]{0,2000}",
    "reason": r"[A-Z][a-z\s]{3,50}",
    "path": r'[^"]{1,500}',
    "function": r"[\w<>]{1,100}(?:\n[\w<>]{1,60}$)?",
    "stack": r"(?:#\d{1,3} \S{1,100} from [^\n]{1,500}\n{0,3}){1,20}",
    "rest": r"[^\n]{0,300}",
    "start": r"^(?=\S)",
    "end": r"$",
    "name": r"(?:\([^()]{0,100}\))?",
    "script": r"\S{1,300}\.py",
    "exception": r"^[A-Za-z_][\w.<>]{0,200}(?=: |:?$)",
    "launcher": r"(?:python[\d.]{0,5}|torchrun|deepspeed|accelerate|mpirun|srun)",
    "signal": r"SIG[A-Z]{2,6}",
    "ending": r"(?:Exited with exit code \d{1,3}|Out Of Memory|Killed|Aborted|Segmentation fault|Bus error|Terminated"
    r"|Hangup|Illegal instruction|Floating point exception)",
    # The driver's Xid numbers that stand for a fault of the GPU's memory, links or firmware, and not of a program.
    "hardware_xid": r"(?:48|64|74|79|94|95|119|120|140)",
}
# The system's words for a failed connection, by which a wrapped one is put together again.
_REASONS = (
    "No route to host",
    "Connection refused",
    "Connection timed out",
    "Network is unreachable",
    "Software caused connection abort",
    "Connection reset by peer",
    "Permission denied",
)


@dataclass(frozen=True)
class Template:
    """One wording of a message."""

    text: str

    def may_be_in(self, text: str) -> bool:
        """A quick test that spares most texts the pattern, and most patterns their compilation."""
        return all(word in text for word in self.words)

    @cached_property
    def words(self) -> list[str]:
        """The template's own words, the longest first."""
        return sorted(re.sub(r"\{.*?\}|…", " ", self.text).split(), key=len, reverse=True)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """White space may come between any two characters, since a line may be wrapped anywhere."""
        pieces = []
        for name, kind, character in re.findall(r"\{(\w+):(\w+)\}|(\S)", self.text):
            if name:
                pieces.append(f"(?P<{name}>{_VALUES[kind]})")
            elif character == "…":
                pieces.append(r"(?s:\S.{0,600}?)??(?<!\s)")  # from word to word, so that spaces match in one way only
            else:
                pieces.append(re.escape(character))
        return re.compile(r"\s{0,200}".join(pieces), re.M)

    def values(self, match: re.Match[str]) -> dict[str, str]:
        """The values in ``match``, without what wrapping put into them."""
        return {name: _unwrap(text, self._kinds[name]) for name, text in match.groupdict().items()}

    @cached_property
    def _kinds(self) -> dict[str, str]:
        return dict(re.findall(r"\{(\w+):(\w+)\}", self.text))


def _unwrap(text: str, kind: str) -> str:
    squeezed = "".join(text.split())
    if kind == "reason":
        return next((known for known in _REASONS if squeezed.startswith(known.replace(" ", ""))), text.split("\n")[0])
    if kind in ("rest", "path", "ending"):  # their spaces are their own
        return text.replace("\n", "").strip()
    return squeezed
