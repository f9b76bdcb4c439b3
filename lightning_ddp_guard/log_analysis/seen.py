"""A failure as a log shows it, and the few that are kept of each process."""

import re
from enum import IntEnum, auto

from msgspec import Struct, field, structs

from lightning_ddp_guard.diagnosis.failures import Blame, FailureKind
from lightning_ddp_guard.log_analysis.scanning import WENT_ON, LogPosition
from lightning_ddp_guard.log_analysis.writers import MOST_WRITERS, Writer

_MOST_KEPT = 12  # of one writer: the first half, and the latest
_VALUES = re.compile(r"0x\w+|[^A-Za-z:]")


class Proof(IntEnum):
    """How the log shows a failure. The higher, the surer it is that a process ended with it."""

    MENTIONED = auto()  # in a line of its own, or in a traceback that a library printed and passed over
    LOGGED = auto()  # as an exception, which the script may have caught
    OUTERMOST = auto()  # its traceback starts at the top of the script, so at most the script's top level caught it
    UNCAUGHT = auto()
    EXITED = auto()  # a launcher gives the status


class SeenFailure(Struct, frozen=True):
    """One error, mention of an error, or exit that a log shows."""

    kind: FailureKind | None
    writer: Writer
    proof: Proof
    at: LogPosition
    text: str
    site: str = ""  # the innermost line of the user's code
    op: str = ""  # the function of torch.distributed that was called
    then: str = ""  # the last exception of the chain that it began
    follows: bool = False  # it only reflects what happened to another process
    is_report: bool = False  # a launcher's, that a process failed
    garbled: bool = False  # several processes printed it at once
    copies: int = 1  # processes that have no label are one writer
    repeated_at: LogPosition | None = None  # the last of those copies

    @property
    def raised(self) -> bool:
        return Proof.LOGGED <= self.proof <= Proof.UNCAUGHT

    @property
    def is_stop(self) -> bool:
        """Whether it tells that the job was ended from outside."""
        return self.kind is not None and self.kind.blame == Blame.OUTSIDE

    @property
    def gist(self) -> str:
        """What is the same wherever this failure occurs: its kind, or else its first words without their numbers."""
        return self.kind.name if self.kind else self.words

    @property
    def words(self) -> str:
        return _VALUES.sub("", self.text)[:60]


class Failures(Struct):
    """The different failures of each writer, without those that the job is seen to have survived."""

    _kept: dict[Writer, list[SeenFailure]] = field(default_factory=dict)

    @property
    def all(self) -> list[SeenFailure]:
        return sorted((failure for kept in self._kept.values() for failure in kept), key=lambda each: each.at.row)

    def add(self, new: SeenFailure, instead_of: SeenFailure | None = None) -> None:
        if new.writer not in self._kept and len(self._kept) > MOST_WRITERS:
            self._kept.popitem()
        kept = [old for old in self._kept.get(new.writer, ()) if not _is_superseded(old, new)]
        if instead_of:
            kept = [old for old in kept if _sort(old) != _sort(instead_of)]
        sorts = list(map(_sort, kept))
        if _sort(new) in sorts:
            old = kept[index := sorts.index(_sort(new))]
            kept[index] = structs.replace(old, copies=old.copies + new.copies, repeated_at=new.repeated_at or new.at)
        else:
            kept.append(new)
        if len(kept) > _MOST_KEPT:
            del kept[_MOST_KEPT // 2]
        self._kept[new.writer] = kept


def _sort(failure: SeenFailure) -> tuple[str, str, Proof, bool]:
    return failure.gist, _VALUES.sub("", failure.then), failure.proof, failure.follows


def _is_superseded(old: SeenFailure, new: SeenFailure) -> bool:
    """Whether the job survived the old error, and the new one is as telling."""
    survived = old.proof < Proof.UNCAUGHT and new.at.steps - old.at.steps >= WENT_ON
    return survived and new.proof >= old.proof and not new.follows and (old.raised or not old.is_stop)
