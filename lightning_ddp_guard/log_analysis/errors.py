"""Put together the errors that processes printed and how they ended, from the messages that the scanner found.

An error starts with the last line of a traceback, or with the C++ runtime's last words. The lines that follow may say
what kind it is, or show that it only follows from a peer's failure. A message of the table that belongs to no error is
kept as a mention.
"""

import itertools
import os
import re
import textwrap
from collections.abc import Iterator
from enum import IntEnum, auto

from msgspec import Struct, field, structs

from lightning_ddp_guard.diagnosis.failures import KINDS, NAMED, Blame, FailureKind, Strength, recognise_exit, signal_of
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.scanning import Hit, LogPosition, starts_message
from lightning_ddp_guard.log_analysis.writers import Writer, subject_of, subjects_of, writer_of
from lightning_ddp_guard.records.incident import MOST_RANKS

WENT_ON = 2  # steps after a message that show the job to have survived it. One may be a bar that was closed.
_MESSAGE_LINES = 12  # the most that one error's text takes
_HEADING_LINES = 3  # from what announces a traceback to its start
_QUOTED = 160
_LIBRARY = re.compile(r"(site|dist)-packages|[/\\]lib[/\\]python\d|^<|[/\\]bin[/\\]\w+$")
_LOOPS = {"evaluation_loop.py": "evaluation", "prediction_loop.py": "prediction", "model_checkpoint.py": "checkpoint"}
_NAME = re.compile(r"[\w.]*")
_NAME_AFTER_PREFIX = re.compile(r"(?:^|[:\]|] ?)([\w.]{0,200})$")
# Errors that a process gets because of another one, and those in which a parent only wraps its child's.
_SYMPTOM = re.compile(
    r"gloo|nccl|Dist\w*Error|Rendezvous\w*Error|monitoredBarrier|Socket Timeout|inconsistent 0 params"
    r"|RuntimeError: (\[(?!enforce)|$|Connection re|Broken pipe)"
    r"|SignalException|SIGTERMException|signal: Terminated|GuardError"
    r"|ChildFailed|Process(Exited|Raised)Exception|CalledProcessError: Command '\[.{0,200}python"
    r"|Ray(Actor|Task)Error|ActorDiedError|TrainingFailedError|WorkerGroupError",
    re.IGNORECASE,
)
_SLURM = re.compile(r"slurmstepd|srun:")
_WRAPPER = re.compile(r"Caught \w+ in (DataLoader worker|pin memory|replica)")
# What an exchange of Python objects raises when it has received another collective's bytes.
_GARBAGE = re.compile(r"UnpicklingError|EOFError|size calculation overflowed|negative dimension|allocate \d{4,}\S* GiB")

_MOST_TASKS = 1024  # of one line of srun's
# Linux's numbers, since a log may be read on another system.
_SIGNALS = {"SIGHUP": 1, "SIGINT": 2, "SIGILL": 4, "SIGABRT": 6, "SIGBUS": 7, "SIGFPE": 8, "SIGKILL": 9, "SIGSEGV": 11}
_NAMES = {number: name for name, number in _SIGNALS.items()}
_SIGTERM = 15
_ENDINGS = {"Aborted": -6, "Bus error": -7, "Killed": -9, "Out Of Memory": -9, "Segmentation fault": -11}


class Proof(IntEnum):
    """How the log shows a failure. The higher, the surer it is that a process ended with it."""

    MENTIONED = auto()  # in a line of its own, which may be a warning
    LOGGED = auto()  # as an exception, which may have been caught
    UNCAUGHT = auto()
    EXITED = auto()  # a launcher gives the status


class Traceback(Struct, frozen=True):
    """What a traceback has shown so far."""

    site: str = ""  # the innermost line of the user's code
    op: str = ""  # the function of torch.distributed that was called
    stage: str = ""
    open: bool = False  # its exception is still to come
    uncaught: bool = False
    harmless: bool = False  # the process goes on after it
    owners: tuple[Writer, ...] = ()  # whose it is, if a parent printed it


class SeenFailure(Struct, frozen=True):
    """One error, mention of an error, or exit that a log shows."""

    kind: FailureKind | None
    writer: Writer
    proof: Proof
    at: LogPosition
    text: str
    site: str = ""
    op: str = ""
    also: tuple[Writer, ...] = ()  # others for which a parent gives the same error
    then: str = ""  # the last unknown exception of the chain that it began
    follows: bool = False  # it only reflects what happened to another process

    @property
    def raised(self) -> bool:
        return self.proof in (Proof.LOGGED, Proof.UNCAUGHT)

    @property
    def is_stop(self) -> bool:
        """Whether it tells that the job was ended from outside."""
        return self.kind is not None and self.kind.blame == Blame.OUTSIDE


class Errors(Struct):
    """The errors of all processes. Of each kind, a process's first is kept, unless the job survived it."""

    _kept: dict[tuple[str, Writer], list[SeenFailure]] = field(default_factory=dict)
    _traces: dict[Writer, Traceback] = field(default_factory=dict)
    _unfinished: dict[Writer, SeenFailure] = field(default_factory=dict)  # more of their text may follow
    _last: Writer = Writer()  # of the latest error
    _announced: Hit | None = None  # the last message that says something of the next traceback

    @property
    def failures(self) -> list[SeenFailure]:
        return [failure for kept in self._kept.values() for failure in kept]

    def trace_of(self, hit: Hit) -> Traceback:
        return self._traces.get(writer_of(hit), Traceback())

    def note(self, hit: Hit) -> None:
        if max(len(self._traces), len(self._unfinished)) > MOST_RANKS:
            self.end_file()
        if hit.kind in (Message.RELAYED, Message.HARMLESS, Message.EXIT):
            self._announce(hit)
        elif hit.kind == Message.TRACEBACK:
            self._start_trace(hit)
        elif hit.kind == Message.FRAME:
            self._traces[writer_of(hit)] = _with_frame(self.trace_of(hit), hit.values)
        elif hit.kind == Message.ERROR:
            self._exception(hit)
        elif hit.kind == Message.ABORT:
            self._abort(hit)
        elif hit.kind == Message.NCCL_REASON:
            self._quote_reason(hit)
        elif hit.failure:
            self._name(hit, hit.failure)

    def explain(self, hit: Hit, fully: bool = False) -> bool:
        """Mark the error to which this message belongs as a consequence. False if it belongs to none.

        Unless the message explains it ``fully``, as a timeout does, a later line may still give the error a kind.
        """
        if (writer := self._continued(hit)) is None:
            return False
        self._unfinished[writer] = structs.replace(self._unfinished[writer], follows=True)
        if fully:
            self._finish(writer)
        return True

    def end_file(self) -> None:
        for writer in list(self._unfinished):
            self._finish(writer)
        self._traces.clear()
        self._announced = None

    def _announce(self, hit: Hit) -> None:
        self._announced = hit
        if hit.kind == Message.RELAYED:  # Ray leaves out the traceback's first line
            self._start_trace(hit)

    def _start_trace(self, hit: Hit) -> None:
        writer, heading = writer_of(hit), self._announced
        self._finish(writer)
        if hit.lead.endswith("Original ") and self.trace_of(hit).open:
            return
        trace = Traceback(open=True, uncaught=hit.labels.rank is not None)  # torch labels what reaches its excepthook
        if heading and hit.at.line - heading.at.line <= _HEADING_LINES:
            # torchrun's summary quotes the error of a script that has @record.
            if heading.kind == Message.RELAYED or (heading.kind == Message.EXIT and "traceback" in hit.lead):
                trace = Traceback(open=True, uncaught=True, owners=subjects_of(heading))
            elif heading.kind == Message.HARMLESS:
                trace = Traceback(open=True, harmless=True)
        self._traces[writer] = trace

    def _exception(self, hit: Hit) -> None:
        writer, trace = writer_of(hit), self.trace_of(hit)
        name = _NAME_AFTER_PREFIX.search(hit.lead)
        if name is None or _WRAPPER.search(hit.text):
            return
        if not trace.open:
            if not _NAME.fullmatch(hit.lead) or self._continued(hit) is not None:
                return
            trace = Traceback()
        self._traces[writer] = structs.replace(trace, open=False)
        proof = Proof.UNCAUGHT if trace.uncaught else Proof.LOGGED
        if trace.harmless:
            proof = Proof.MENTIONED
        text = name[1] + hit.text
        kind = NAMED["mispaired-collectives"] if "_object" in trace.op and _GARBAGE.search(text) else None
        owner, *others = trace.owners or (writer,)
        self._start(writer, SeenFailure(kind, owner, proof, hit.at, text, trace.site, trace.op, also=tuple(others)))

    def _abort(self, hit: Hit) -> None:
        writer, text = writer_of(hit), hit.values["text"]
        if hit.text.startswith("what") and "Rank " in text:  # the watchdog's own words follow on the same line
            return
        follows = "CUDA error" not in text  # unless the table knows it
        self._start(writer, SeenFailure(None, writer, Proof.UNCAUGHT, hit.at, text, follows=follows))

    def _quote_reason(self, hit: Hit) -> None:
        """NCCL's own reason says more than the first line of its error. Where it has none, other output follows."""
        writer, reason = self._continued(hit), hit.values["text"]
        if writer is not None and reason and not starts_message(reason):
            self._unfinished[writer] = structs.replace(self._unfinished[writer], text=f"NCCL: {reason}")

    def _name(self, hit: Hit, kind: FailureKind) -> None:
        """Give an error its kind, or start a mention."""
        words = hit.lead.rpartition("NCCL WARN ")[2].rpartition("] ")[2][-80:] + hit.text + hit.trail
        if (writer := self._continued(hit)) is not None:
            error = self._unfinished[writer]
            if error.at.line == hit.at.line:
                self._unfinished[writer] = _named(error, kind, error.text)
                return
            if kind.blame != Blame.OUTSIDE and (error.proof > Proof.MENTIONED or error.kind is None):
                self._unfinished[writer] = _named(error, kind, words)
                return
        if kind.survivable and self.trace_of(hit).open:  # a line of source that names the error
            return
        writer = writer_of(hit)
        if hit.labels.inherited or _SLURM.search(hit.lead) or kind.blame == Blame.OUTSIDE or "pid" in hit.values:
            writer = subject_of(hit)  # it speaks of another process, or of none
        self._start(writer, SeenFailure(kind, writer, Proof.MENTIONED, hit.at, words))

    def _continued(self, hit: Hit) -> Writer | None:
        """The writer whose unfinished error this message is part of. The later lines of a C++ error have no label."""
        writer, last = writer_of(hit), self._unfinished.get(self._last)
        if last and last.at.line == hit.at.line and last.at.steps == hit.at.steps:
            return self._last
        if hit.labels.rank is None and self._last.rank is not None and not self.trace_of(hit).open:
            writer = self._last
        error = self._unfinished.get(writer)
        start = hit.lead + hit.text if hit.failure else hit.lead
        if error is None or starts_message(start) or hit.at.steps > error.at.steps:
            return None
        return writer if hit.at.line - error.at.line <= _MESSAGE_LINES else None

    def _start(self, writer: Writer, error: SeenFailure) -> None:
        self._finish(writer)
        self._unfinished[writer], self._last = error, writer

    def _finish(self, writer: Writer) -> None:
        if (error := self._unfinished.pop(writer, None)) is None:
            return
        if error.kind is None:
            error = structs.replace(error, follows=error.follows or bool(_SYMPTOM.search(error.text)))
        elif error.kind.strength != Strength.VAGUE:
            error = structs.replace(error, follows=False)
        text = textwrap.shorten(error.text, _QUOTED, placeholder=" ...")
        for owner in (error.writer, *error.also):
            self._keep(structs.replace(error, writer=owner, text=text, also=()))

    def _keep(self, error: SeenFailure) -> None:
        key = (error.at.source, error.writer)
        if key not in self._kept and len(self._kept) > 2 * MOST_RANKS:
            return
        kept = {_sort(old): old for old in self._kept.get(key, ()) if not _is_superseded(old, error)}
        if (old := kept.get(_sort(error))) is None:
            kept[_sort(error)] = error
        elif old.kind is None and old.proof == Proof.UNCAUGHT and old.text != error.text:
            kept[_sort(error)] = structs.replace(old, then=error.text)
        self._kept[key] = list(kept.values())


def _sort(error: SeenFailure) -> tuple[FailureKind | None, Proof, bool]:
    return error.kind, error.proof, error.follows


def _is_superseded(old: SeenFailure, new: SeenFailure) -> bool:
    """Whether the job survived the old error, and the new one is as telling."""
    survived = old.proof < Proof.UNCAUGHT and new.at.steps - old.at.steps >= WENT_ON
    return survived and new.proof >= old.proof and not new.follows and not old.is_stop


def _named(error: SeenFailure, kind: FailureKind, text: str) -> SeenFailure:
    """Of two kinds in one error, the table's first wins."""
    if error.kind and KINDS.index(error.kind) <= KINDS.index(kind):
        return error
    return structs.replace(error, kind=kind, text=text)


def _with_frame(trace: Traceback, frame: dict[str, str]) -> Traceback:
    file, function = frame["file"], frame["function"]
    name = os.path.basename(file.replace("\\", "/"))
    if name == "distributed_c10d.py":
        trace = structs.replace(trace, op=trace.op or function)
    elif function in ("backward", "_engine_run_backward"):
        trace = structs.replace(trace, op="backward")
    elif not _LIBRARY.search(file):
        trace = structs.replace(trace, site=f"{name}:{frame['line']}", op="")
    return structs.replace(trace, open=True, stage=_LOOPS.get(name, trace.stage))


class Exit(Struct, frozen=True):
    """One process that failed."""

    failure: SeenFailure
    status: int
    first: bool  # its launcher names it as the first, so the launcher did not stop it


class Exits(Struct):
    """How processes ended, by their launchers' first report on each.

    Once one process has failed, a launcher stops the rest with SIGTERM and then SIGKILL. Those endings are left out.
    """

    _kept: dict[Writer, Exit] = field(default_factory=dict)
    _stopping: set[str] = field(default_factory=set)  # logs whose launcher has begun to stop processes

    @property
    def all(self) -> list[Exit]:
        return list(self._kept.values())

    @property
    def any(self) -> bool:
        return bool(self._kept)

    def is_first(self, failure: SeenFailure) -> bool:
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
                failure = SeenFailure(kind, writer, Proof.EXITED, hit.at, text)
                self._kept.setdefault(writer, Exit(failure, status, first))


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
