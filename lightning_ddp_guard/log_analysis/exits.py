"""How processes ended, as their launchers report it.

Once one process has failed, a launcher stops the rest with SIGTERM and then SIGKILL. Those endings are left out.
"""

import itertools
from collections.abc import Iterator

from msgspec import Struct, field, structs

from lightning_ddp_guard.diagnosis.failures import NAMED, Blame, recognise_exit, signal_of
from lightning_ddp_guard.log_analysis.errors import Failure, Proof
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.scanning import Hit
from lightning_ddp_guard.log_analysis.writers import Writer, subject_of
from lightning_ddp_guard.records.incident import MOST_RANKS

_MOST_TASKS = 1024  # of one line of srun's
# Linux's numbers, since a log may be read on another system.
_SIGNALS = {"SIGHUP": 1, "SIGINT": 2, "SIGILL": 4, "SIGABRT": 6, "SIGBUS": 7, "SIGFPE": 8, "SIGKILL": 9, "SIGSEGV": 11}
_NAMES = {number: name for name, number in _SIGNALS.items()}
_SIGTERM = 15
_ENDINGS = {"Aborted": -6, "Bus error": -7, "Killed": -9, "Out Of Memory": -9, "Segmentation fault": -11}


class Exit(Struct, frozen=True):
    """One process that failed."""

    failure: Failure
    status: int
    first: bool  # its launcher names it as the first, so the launcher did not stop it


class Exits(Struct):
    """The first report on each process."""

    _kept: dict[Writer, Exit] = field(default_factory=dict)
    _stopping: set[str] = field(default_factory=set)  # logs whose launcher has begun to stop processes

    @property
    def all(self) -> list[Exit]:
        return list(self._kept.values())

    @property
    def any(self) -> bool:
        return bool(self._kept)

    def is_first(self, failure: Failure) -> bool:
        return self._kept[failure.writer].first

    def note(self, hit: Hit) -> None:
        if hit.kind in (Message.FIRST_EXIT, Message.EXIT, Message.SRUN_EXIT):
            self._exit(hit)
        if hit.kind in (Message.FIRST_EXIT, Message.STOPPING) or (hit.failure and hit.failure.blame == Blame.OUTSIDE):
            self._stopping.add(hit.at.source)

    def _exit(self, hit: Hit) -> None:
        status, first = _status(hit.values), hit.kind == Message.FIRST_EXIT
        signal, kind = signal_of(status), recognise_exit(status)
        text = f"ended by {_NAMES.get(signal, f'signal {signal}')}" if signal else f"exited with status {status}"
        for_memory = hit.values.get("ending") == "Out Of Memory"
        if kind is NAMED["killed"] and hit.at.source in self._stopping and not (first or for_memory):
            return
        if status == 0 or signal in (_SIGTERM, _SIGNALS["SIGINT"], _SIGNALS["SIGHUP"]):
            return
        for writer in itertools.islice(_subjects(hit), _MOST_TASKS):
            if len(self._kept) < MOST_RANKS:
                self._kept.setdefault(writer, Exit(Failure(kind, writer, Proof.EXITED, hit.at, text), status, first))


def _subjects(hit: Hit) -> Iterator[Writer]:
    if hit.kind == Message.SRUN_EXIT:
        for tasks in filter(None, hit.values["tasks"].split(",")):
            ends = [int(end[:9]) for end in tasks.split("-") if end] or [0]
            yield from (Writer(srun_task=task) for task in range(ends[0], ends[-1] + 1))
    elif hit.text.startswith("Child"):  # Lightning puts the child's rank where the writer's would stand
        yield structs.replace(subject_of(hit), rank=hit.labels.rank)
    else:
        yield subject_of(hit)


def _status(values: dict[str, str]) -> int:
    """A status as Python gives it, from any launcher's words."""
    if "signal" in values:
        return -_SIGNALS.get(values["signal"], _SIGTERM)
    if "sig" in values:
        return -int(values["sig"])
    if "code" in values:
        return int(values["code"])
    return _ENDINGS.get(values["ending"]) or int(values["ending"].split()[-1])
