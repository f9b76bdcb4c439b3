"""How processes ended, by their launchers' reports."""

import itertools
import re
from collections.abc import Iterator

from msgspec import Struct, field, structs

from lightning_ddp_guard.diagnosis.failures import NAMED, Blame, recognise_exit, signal_of
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.scanning import Hit
from lightning_ddp_guard.log_analysis.seen import Proof, SeenFailure
from lightning_ddp_guard.log_analysis.writers import Writer, subject_of, writer_of
from lightning_ddp_guard.records.incident import MOST_RANKS

_MOST_TASKS = 1024  # of one line of srun's
# Linux's numbers, since a log may be read on another system, with Python's and the shell's words for them.
_SIGNALS = {
    1: ("SIGHUP", "Hangup"),
    2: ("SIGINT", "Interrupt"),
    4: ("SIGILL", "Illegal instruction"),
    6: ("SIGABRT", "Aborted"),
    7: ("SIGBUS", "Bus error"),
    8: ("SIGFPE", "Floating point exception"),
    9: ("SIGKILL", "Killed", "Out Of Memory"),
    11: ("SIGSEGV", "Segmentation fault"),
    15: ("SIGTERM", "Terminated"),
}
_JOB = re.compile(r"^$|python|torchrun|deepspeed|accelerate|[sm]\w*run|\.sh")  # a script stops its helpers itself
_STOPS = {1: NAMED["hang-up"], 2: NAMED["interrupted"], 15: NAMED["cancelled"]}


def is_final(hit: Hit) -> bool:
    """Whether this is a launcher's first report of a failure, or a shell's word on how a command ended.

    So is the abort of rank 0 by its watchdog, since that is the rank that prints the progress, and the error with which
    torchrun ends once it has passed a signal on to its ranks.
    """
    if hit.failure and hit.failure.blame == Blame.OUTSIDE:
        return "SignalException" in hit.lead
    if hit.kind == Message.ABORT:
        return "terminated" in hit.text and writer_of(hit).rank == 0
    return hit.kind == Message.FIRST_EXIT or (hit.kind == Message.EXIT and "who" not in hit.values)


class Exit(Struct, frozen=True):
    """One process that failed."""

    failure: SeenFailure
    status: int
    first: bool  # its launcher names it as the first, so the launcher did not stop it
    host: str  # from the label on the launcher's line, if it has one


class Exits(Struct):
    """The first report on each process in one file.

    Once one process has failed, a launcher stops the rest with SIGTERM and then SIGKILL. Those endings are left out.
    A signal that ended the first process came from outside.
    """

    kept: dict[Writer, Exit] = field(default_factory=dict)
    ranks: set[int] = field(default_factory=set)  # those that the reports name for certain
    stop: SeenFailure | None = None
    stopping: bool = False  # the launcher or the scheduler has begun to stop processes

    def note(self, hit: Hit) -> None:
        if hit.kind in (Message.FIRST_EXIT, Message.EXIT, Message.SRUN_EXIT):
            self._exit(hit)
        if hit.kind in (Message.FIRST_EXIT, Message.STOPPING) or (hit.failure and hit.failure.blame == Blame.OUTSIDE):
            self.stopping = True

    def _exit(self, hit: Hit) -> None:
        status, first = _status(hit), hit.kind == Message.FIRST_EXIT
        signal, kind = signal_of(status), recognise_exit(status)
        text = f"ended by {_SIGNALS.get(signal, [f'signal {signal}'])[0]}" if signal else f"exited with status {status}"
        if signal in (9, *_STOPS) and "line" in hit.values and not _JOB.search(hit.trail):
            return
        if signal in _STOPS:
            if not (self.kept or self.stop or self.stopping):
                writer = next(_subjects(hit)) if first else Writer()
                self.stop = SeenFailure(_STOPS[signal], writer, Proof.EXITED, hit.at, f"a process {text}")
            return
        for_memory = hit.values.get("ending") == "Out Of Memory"
        if status == 0 or (kind is NAMED["killed"] and self.stopping and not (first or for_memory)):
            return
        for writer in itertools.islice(_subjects(hit), _MOST_TASKS):
            if len(self.kept) < MOST_RANKS:
                failure = SeenFailure(kind, writer, Proof.EXITED, hit.at, text)
                self.kept.setdefault(writer, Exit(failure, status, first, hit.labels.host.rstrip(": |")))
            if writer.rank is not None and hit.kind == Message.EXIT:
                self.ranks.add(writer.rank)


def _subjects(hit: Hit) -> Iterator[Writer]:
    if hit.kind == Message.SRUN_EXIT:
        for tasks in filter(None, hit.values["tasks"].split(",")):
            ends = [int(end[:9]) for end in tasks.split("-") if end] or [0]
            yield from (Writer(srun_task=task) for task in range(ends[0], ends[-1] + 1))
    elif hit.text.startswith("Child"):  # Lightning puts the child's rank where the writer's would stand
        yield structs.replace(subject_of(hit), rank=hit.labels.rank)
    else:
        yield subject_of(hit)


def _status(hit: Hit) -> int:
    """A status as Python gives it, from any launcher's words."""
    if "sig" in hit.values:
        return -int(hit.values["sig"])
    if "code" in hit.values:
        return int(hit.values["code"])
    words = hit.values.get("signal") or hit.values.get("ending") or hit.text
    if words[-1].isdigit():
        return int(words.split()[-1])
    return -next((number for number, names in _SIGNALS.items() if words.startswith(names)), 15)
