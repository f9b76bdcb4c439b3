"""The ranks' reports that a collective did not end."""

import re

from msgspec import Struct, structs

from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.scanning import Hit, LogPosition
from lightning_ddp_guard.log_analysis.tracebacks import Traceback
from lightning_ddp_guard.records.incident import MOST_RANKS

SET_UP = "a first collective"  # in which NCCL waits for the first rank of the group to set it up
_PEER_GONE = re.compile(r"Connection (reset|was likely closed)|Broken pipe|ailed to recv")


class Wait(Struct, frozen=True):
    """One rank's report."""

    backend: str
    at: LogPosition
    op: str = ""
    seq: int | None = None
    numel_in: int | None = None
    numel_out: int | None = None
    seconds: float | None = None
    member: int | None = None  # its rank within the group
    timed_out: bool = True  # else its peer hung up
    site: str = ""
    stage: str = ""

    @property
    def plain_op(self) -> str:
        """``allgather`` for NCCL's ``ALLGATHER`` and Python's ``all_gather`` alike."""
        return self.op.lower().replace("_", "")

    @property
    def group_size(self) -> int | None:
        """The number of ranks, if the sizes show it: a gather returns one share per rank, and a scatter takes one."""
        share, whole = sorted((self.numel_in or 0, self.numel_out or 0))
        if not self.plain_op.startswith(("allgather", "reducescatter")) or not share or whole % share:
            return None
        return whole // share if 1 < whole // share <= MOST_RANKS else None

    def says_more_than(self, earlier: "Wait | None") -> bool:
        """A rank's first report counts, but a timeout over a lost connection."""
        return earlier is None or (self.timed_out and not earlier.timed_out)


def wait_of(hit: Hit, trace: Traceback) -> Wait | None:
    """The report in a message, if it is one. ``trace`` is the traceback that ends in it."""
    if hit.kind == Message.NCCL_TIMEOUT:
        return _of_watchdog(hit)
    if hit.kind == Message.NCCL_FIRST_CALL:
        wait = Wait(
            "NCCL", hit.at, SET_UP, member=int(hit.values["member"]), timed_out=not _PEER_GONE.search(hit.trail)
        )
    elif hit.kind in (Message.GLOO_TIMEOUT, Message.BARRIER):
        op = "monitored_barrier" if hit.kind == Message.BARRIER else ""
        wait = Wait("gloo", hit.at, op, seconds=int(hit.values["ms"]) / 1000)
    elif hit.kind in (Message.GLOO_CLOSED, Message.PEER_LOST):
        wait = Wait("gloo" if hit.kind == Message.GLOO_CLOSED else "NCCL", hit.at, timed_out=False)
    else:
        return None
    return structs.replace(wait, op=wait.op or trace.op, site=trace.site, stage=trace.stage)


def _of_watchdog(hit: Hit) -> Wait:
    work = hit.values["work"]
    numbers = {name: int(value) for name, value in re.findall(r"(\w+)=(\d{1,18}),", work)}
    seq, numel_in, numel_out = map(numbers.get, ("SeqNum", "NumelIn", "NumelOut"))
    op_type, ms = re.search(r"OpType=(\w+)", work), re.search(r"\(ms\)=(\d{1,18})", work)
    op = op_type[1] if op_type else ""
    seconds = int(ms[1]) / 1000 if ms else None
    return Wait("NCCL", hit.at, op, seq, numel_in, numel_out, seconds, int(hit.values["member"]))
