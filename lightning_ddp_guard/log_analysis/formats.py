"""The messages of PyTorch, gloo, NCCL, Lightning and their launchers that the reader knows.

A template is the message's own text, with ``{name:kind}`` for a value and ``…`` for a stretch to skip. It matches
wherever a terminal or a log handler has wrapped the line, also in the middle of a word or a number.
"""

import re
from enum import Enum
from functools import cached_property

from msgspec import Struct

# What each kind of value may look like. Every repeat has a bound, so that no log can make a search slow.
_KINDS = {
    "number": r"-?\s*\d(?:\n*\d){0,17}",
    # The last thing in a message: digits on the next line are part of it only if they stand alone there.
    "last": r"-?\d{1,18}(?:\n\d{1,6}$)?",
    "word": r"[\w.](?:\n*[\w.]){0,80}",
    "address": r"[\w.:%-](?:\n*[\w.:%-]){0,255}",
    "work": r"(?:[\w=,\[\]\s]|\(\s*m\s*s\s*\)){1,250}",
    "label": r"[^()]{0,100}",
    "ranks": r"\d[\d,\s]{0,2000}",
    "reason": r"[A-Z][a-z\s]{3,50}",
    "path": r'[^"]{1,500}',
    "function": r"[\w<>]{1,100}(?:\n[\w<>]{1,60}$)?",
    "rest": r"[^\n]{0,300}",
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


class Message(Enum):
    """A kind of message. Its value holds a template for each way in which some release words it."""

    # ProcessGroupNCCL. Old releases print no SeqNum or sizes, and `member` is the rank within the group.
    NCCL_TIMEOUT = (
        "Rank {member:number}] Watchdog caught collective operation timeout: WorkNCCL({work:work}",
        "Rank {member:number}] Caught collective operation timeout: WorkNCCL({work:work}",
        "Rank {member:number}] Work WorkNCCL({work:work}) timed out in blocking wait",
    )
    NCCL_TIMEOUT_BARE = ("Watchdog caught collective operation timeout",)
    NCCL_PROGRESS = (
        "[PG {group:number} Rank {member:number}] Timeout at NCCL work: {seq:number},",
        "[PG {group:number} Rank {member:number}] Exception (either an error or timeout) detected",
        "[PG ID {group:number} PG GUID {guid:word}({name:label}) Rank {member:number}] failure detected by watchdog",
        "[PG ID {group:number} PG GUID {guid:word}({name:label}) Rank {member:number}] Exception (either an error",
    )
    NCCL_DUMP = (
        "Rank {member:number}] Received a … Last enqueued NCCL work: {entered:number},"
        " last completed NCCL work: {finished:number}.",
    )
    NCCL_FIRST_CALL = (
        "[{member:number}] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d",
    )
    GLOO_TIMEOUT = ("Timed out waiting {ms:number}ms for {way:word} operation to complete",)
    GLOO_CLOSED = (
        "Connection closed by peer [{address:address}]",
        "Read error [{address:address}]:{port:number}: Connection reset by peer",
        "Application timeout caused pair closure",
    )
    GLOO_SIZES = ("op.preamble.length <= op.nbytes. {sent:number} vs {expected:last}",)
    BARRIER = (
        "Rank {late:ranks} failed to pass monitoredBarrier in {ms:number} ms",
        "Ranks {late:ranks} failed to pass monitoredBarrier in {ms:number} ms",
    )
    NCCL_CONNECT = (
        "Connect to {address:address}<{port:number}> returned {code:number}({reason:reason})",
        "Connect to {address:address}<{port:number}> failed : {reason:reason}",
        "connect to {address:address}<{port:number}> returned {reason:reason}, exceeded error retry count",
        "connect to {address:address}<{port:number}> failed : {reason:reason}",
        "connect returned {reason:reason}, exceeded error retry count",
        "socketStartConnect: exceeded",
        "socketPollConnect: exceeded",
    )
    GLOO_CONNECT = (
        "timed out connecting: {call:word}: {reason:reason}, remote=[{address:address}]:{port:last}",
        "] connect [{address:address}]:{port:number}: {reason:reason}",
        "Connect timeout [{address:address}]:{port:last}",
        "Gloo connectFullMesh failed with",
    )
    STORE_CONNECT = (
        "The client socket has timed out after {after:word} while trying to connect to"
        " ({address:address}, {port:number})",
        "The client socket has failed to connect to any network address of ({address:address}, {port:number})",
    )
    STORE_SHORT = ("waiting for clients. {joined:number}/{size:number} clients joined",)
    NO_GPU = (
        "only supported with GPUs, no GPUs found",
        "No supported gpu backend found",
        "CUDAAccelerator` can not run on your system",
        "But your machine only has: []",
        "No CUDA GPUs are available",
        "no CUDA-capable device is detected",
        "Found no NVIDIA driver on your system",
        "The NVIDIA driver on your system is too old",
        "Torch not compiled with CUDA enabled",
        "Error 802: system not yet initialized",
    )
    MEMBER = ("MEMBER: {number:number}/{size:last}",)
    SIZE = (
        "processes registered. Starting with {size:number} processes",
        "nranks {size:number} cudaDev",
        "nRanks {size:number} nNodes",
    )
    PEERS = ("Expected number of connected peer ranks is : {peers:last}", "connected peers is: {peers:last}")
    SENTRY = (
        "Retrying (Retry(total= … /api/{project:number}/envelope/",
        "Retrying (Retry(total= … /api/{project:number}/store/",
        "Max retries exceeded with url: /api/{project:number}/envelope/",
    )
    # torchrun's summary, and Lightning's launcher.
    EXIT = (
        "rank : {who:number} (local_rank: {local:number}) exitcode : {code:number} (pid",
        "Child process with PID {pid:number} terminated with code {code:number}.",
    )
    TRACEBACK = ("Traceback (most recent call last)",)
    FRAME = ('File "{file:path}", line {line:number}, in {function:function}',)
    ERROR = ("Error: {text:rest}", "Exception: {text:rest}")
    MERGED = ("[repeated {times:number}x across cluster]",)
    GUARDED = ("Full report: ddp-guard explain {folder:rest}",)


class Format(Struct, frozen=True, dict=True):
    """One template, as a pattern."""

    kind: Message
    template: str

    @cached_property
    def anchor(self) -> str:
        """The longest word: a block of text without it needs no closer look."""
        return max(re.sub(r"\{.*?\}|…", " ", self.template).split(), key=len)

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        """White space may come between any two characters, since a line may be wrapped anywhere."""
        pieces = []
        for name, kind, character in re.findall(r"\{(\w+):(\w+)\}|(\S)", self.template):
            if name:
                pieces.append(f"(?P<{name}>{_KINDS[kind]})")
            else:
                pieces.append(r"(?s:.{0,600}?)" if character == "…" else re.escape(character))
        return re.compile(r"\s{0,200}".join(pieces), re.M)

    def values(self, match: re.Match[str]) -> dict[str, str]:
        """The values in ``match``, without what wrapping put into them."""
        kinds = dict(re.findall(r"\{(\w+):(\w+)\}", self.template))
        return {name: _unwrap(text, kinds[name]) for name, text in match.groupdict().items()}


def _unwrap(text: str, kind: str) -> str:
    squeezed = "".join(text.split())
    if kind == "reason":
        return next((known for known in _REASONS if squeezed.startswith(known.replace(" ", ""))), text.split("\n")[0])
    if kind in ("rest", "path"):  # their spaces are their own
        return text.replace("\n", "").strip()
    return squeezed


FORMATS = tuple(Format(kind, template) for kind in Message for template in kind.value)
