"""Put together the errors that processes printed, from the messages that the scanner found.

Each writer's traceback is read by its structure: a heading, indented frames, and then the exception, which is the first
line that is not indented. The first frame tells whether anything caught it. The lines after the exception may say what
kind it is, show that it only follows from a peer's failure, or chain it to the next traceback.

The C++ runtime's last words are an error too. A message of the table that belongs to no error is kept as a mention.
"""

import os
import re
from collections import Counter

from msgspec import Struct, field, structs

from lightning_ddp_guard.diagnosis.failures import KINDS, NAMED, Blame, FailureKind, Strength
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.lines import Labels, starts_message
from lightning_ddp_guard.log_analysis.scanning import WENT_ON, Hit
from lightning_ddp_guard.log_analysis.seen import Failures, Proof, SeenFailure
from lightning_ddp_guard.log_analysis.writers import MOST_WRITERS, Writer, as_rank, subject_of, subjects_of, writer_of
from lightning_ddp_guard.records.redaction import redact

_MESSAGE_ROWS = 12  # the most that one error's text takes
_HEADING_ROWS = 3  # from what announces a traceback to its start
_GAP_ROWS = 60  # after so long a pause, a traceback with no rank on it is taken to have been cut off
_QUOTED = 160
_MOST_LINKS = 8
_LIBRARY = re.compile(r"(site|dist)-packages|[/\\]lib(64)?[/\\]python\d|^<|[/\\]bin[/\\]\w+$")
_RECORDED_FRAME = re.compile(r" from (\S{1,500}\.py):(\d{1,9})")
_QUERY = re.compile(r"_?(get|is)_")  # functions of torch.distributed that wait for no peer
_LOOPS = {"evaluation_loop.py": "evaluation", "prediction_loop.py": "prediction", "model_checkpoint.py": "checkpoint"}
# A syntax error's frame has no function, and multiprocessing prints the error of a process that may not matter.
_OUTERMOST = {
    "": Proof.OUTERMOST,
    "<module>": Proof.OUTERMOST,
    "_run_module_as_main": Proof.OUTERMOST,
    "_wrap": Proof.OUTERMOST,  # around a rank that torch.multiprocessing starts
    "_bootstrap": Proof.LOGGED,
}
_NAME_AFTER_PREFIX = re.compile(r"(?:^|[:\]|^~)] ?)([\w.]{0,200})$")
_CPP_SCOPE = re.compile(r"\w+::\w+\(")  # as in a C++ stack's `c10::Error::Error(`
# A class by Python's conventions, or one of the few that are older than those.
_CLASS = re.compile(r"(?:^|\.)_?[A-Z]\w*[a-z]\w*$|\.(?:\w*error|timeout)$")
# The usual names, and what other output that gets between the frames looks like: a title, a figure, a warning.
_NO_OTHER_NAME = re.compile(r"[\w.]*(?:Error|Exception):|\w+:(?: \d|$)|\w*Warning")
# Processes that print at once leave their names doubled, and their next lines in each other's text.
_DOUBLED = re.compile(r"^([\w.]{4,}?)\1+(?=:)(?:: ?)+(?:(.+?)\2+$)?")
_RUN_ON = re.compile(r' ?(?:Traceback \(most|File "|={20}).*')
# Errors in which a parent only reports its child's end.
_REPORT = re.compile(
    r"[\w.]*(?:ChildFailedError|SignalException|Process(?:Exited|Raised)Exception|GuardError|SIGTERMException"
    r"|RayTaskError|TrainingFailedError|WorkerGroupError|Exception: (?:-- Process|process \d)"
    r"|CalledProcessError: Command '.{0,200}(?:python|torchrun|deepspeed|accelerate|srun|mpirun))"
    r"|RuntimeError: The actor with name"
)
# Errors that a process gets because of another one: those of the store, the backends and the workers that it waits for.
_SYMPTOM = re.compile(
    r"^[\w.]*(?:Dist[A-Z]\w*Error|Rendezvous\w*Error|RayActorError|Actor(?:Died|Unavailable)Error)|^torch\.distributed\.elastic|^NCCL:"
    r"|^RuntimeError:(?:$| (?:\[(?!enforce)|NCCL [cEe]|Gloo |Connection re|Broken pipe|Socket Timeout))"
    r"|monitoredBarrier|inconsistent 0 params|signal: Terminated"
    r"|object has no attribute 'is_failed'"  # torchrun's own, once another node has closed the rendezvous
)
_BACKEND = re.compile(r"^\[(?!enforce)|NCCL|gloo|Connection|Socket|Broken pipe")  # in the C++ runtime's words
_LABEL = re.compile(r"\[rank\d+\]: $")
_SLURM = re.compile(r"slurmstepd|srun:")
_WRAPPER = re.compile(r"Caught \w+ in (DataLoader worker|pin memory|replica)")
# What an exchange of Python objects raises when it has received another collective's bytes.
_GARBAGE = re.compile(r"UnpicklingError|EOFError|size calculation overflowed|negative dimension|allocate \d{4,}\S* GiB")


class Traceback(Struct):
    """What a writer's current traceback has shown so far."""

    row: int = 0  # of its latest line
    open: int = 0  # exceptions that are still to come: several, if processes with no label print at once
    mixed: bool = False  # it has been so, and any frame may be the first of one of them
    headed: bool = False  # frames with no heading may be a stack that a warning printed
    proof: Proof | None = None
    indent: int | None = None  # of its frames
    site: str = ""
    op: str = ""
    stage: str = ""
    owners: tuple[Writer, ...] = ()  # whose it is, if a parent printed it

    def add_frame(self, hit: Hit) -> None:
        file, function = hit.values["file"], hit.values.get("function", "")
        name = os.path.basename(file.replace("\\", "/"))
        if self.proof is None:  # a traceback starts where its exception was caught
            self.proof = _OUTERMOST.get(function, Proof.MENTIONED if _LIBRARY.search(file) else Proof.LOGGED)
            if function == "<module>" and "-packages" in file:  # a library's import, and seldom the top of the script
                self.proof = Proof.LOGGED
        elif self.mixed:
            self.proof = max(self.proof, _OUTERMOST.get(function, self.proof))
        if name == "distributed_c10d.py":
            self.op = self.op or ("" if _QUERY.match(function) else function)
        elif function in ("backward", "_engine_run_backward"):
            self.op = "backward"
        elif not _LIBRARY.search(file):
            self.site, self.op = f"{name}:{hit.values['line']}", ""
        self.row, self.open, self.indent = hit.at.row, self.open or 1, hit.indent
        self.stage = _LOOPS.get(name, self.stage)


class Chain(Struct):
    """Exceptions of which each was raised while the one before was handled. They are one failure."""

    failure: SeenFailure
    links: Counter[str]  # how often each has come, by its first words
    expected: int = 0  # tracebacks that were announced as its next

    def takes(self, error: SeenFailure) -> bool:
        goes_on = error.at.steps - self.failure.at.steps < WENT_ON and not error.is_report
        return goes_on and (self.expected > 0 or error.words in self.links)

    def add(self, error: SeenFailure) -> None:
        """Processes with no label print the same chain through each other, so a link may come again."""
        chain, is_new = self.failure, error.words not in self.links
        if error.words != next(iter(self.links)):
            self.expected = max(0, self.expected - error.copies)
        # The same words from further out are the same process, which raised its error again.
        is_copy = error.proof == chain.proof or (len(self.links) > 1 and error.proof < chain.proof)
        if len(self.links) < _MOST_LINKS and (is_new or is_copy):
            self.links[error.words] += error.copies
        if is_new and error.kind and (chain.kind is None or error.kind.strength < chain.kind.strength):
            chain = structs.replace(error, at=chain.at, site=error.site or chain.site)
        elif is_new and not (error.follows or chain.kind):
            chain = structs.replace(chain, then=error.text)
        proof = max(chain.proof, error.proof)  # the last link shows who caught it
        self.failure = structs.replace(
            chain, site=chain.site or error.site, proof=proof, copies=max(self.links.values()), repeated_at=error.at
        )


class Printer(Struct):
    """Where one writer stands in its output."""

    trace: Traceback = field(default_factory=Traceback)
    error: SeenFailure | None = None  # more of its text may follow
    owners: tuple[Writer, ...] = ()  # of that error
    chain: Chain | None = None  # of the error before it


class Errors(Struct):
    """Reads the errors of all processes in one file."""

    failures: Failures = field(default_factory=Failures)
    _printers: dict[Writer, Printer] = field(default_factory=dict)
    _last: Writer = Writer()  # of the latest error
    _heading: Hit | None = None  # the last message that says something of the next traceback
    _members: dict[int, Labels] = field(default_factory=dict)  # by the number that a watchdog has in its group

    def trace_of(self, hit: Hit) -> Traceback:
        printer = self._printer(hit)
        if hit.labels.rank is None and hit.at.row - printer.trace.row > _GAP_ROWS:
            printer.trace = Traceback(hit.at.row)
        return printer.trace

    def note(self, hit: Hit) -> None:
        if hit.kind in (Message.RELAYED, Message.HARMLESS, Message.FATAL, Message.EXIT):
            self._heading = hit
        if hit.kind in (Message.TRACEBACK, Message.RELAYED):  # Ray leaves out the traceback's first line
            self._start_trace(hit)
        elif hit.kind == Message.FRAME:
            self.trace_of(hit).add_frame(hit)
        elif hit.kind == Message.ERROR:
            self._usual_exception(hit)
        elif hit.kind == Message.NAME:
            self._other_exception(hit)
        elif hit.kind == Message.CHAINED:
            self._chain(self._printer(hit))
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
        if (printer := self._continued(hit)) is None or printer.error is None:
            return False
        printer.error = structs.replace(printer.error, follows=True)
        if fully:
            self._finish(printer)
        return True

    def close(self) -> None:
        for printer in self._printers.values():
            self._finish(printer)
        self._printers.clear()

    def _printer(self, hit: Hit) -> Printer:
        if len(self._printers) > MOST_WRITERS:
            self.close()
        return self._printers.setdefault(writer_of(hit), Printer())

    def _start_trace(self, hit: Hit) -> None:
        printer, old, heading = self._printer(hit), self.trace_of(hit), self._heading
        if hit.kind == Message.TRACEBACK or (printer.error and printer.error.at.row < hit.at.row):
            self._finish(printer)
        if hit.lead.endswith("Original ") and old.open:
            return
        trace = Traceback(hit.at.row, open=1, headed=True)
        if heading and hit.at.row - heading.at.row <= _HEADING_ROWS:
            # torchrun's summary quotes the error of a script that has @record.
            if heading.kind == Message.RELAYED or (heading.kind == Message.EXIT and "traceback" in hit.lead):
                trace.proof, trace.owners = Proof.UNCAUGHT, subjects_of(heading)
            elif heading.kind != Message.EXIT and writer_of(heading) == writer_of(hit):
                trace.proof = Proof.MENTIONED if heading.kind == Message.HARMLESS else Proof.OUTERMOST
        if trace.proof is None and hit.labels.rank is not None and _is_from_excepthook(hit):
            trace.proof = Proof.UNCAUGHT
        elif trace.proof is None and old.open and old.headed and hit.labels.rank is None:
            trace = structs.replace(old, row=hit.at.row, open=old.open + 1, mixed=True)
        elif printer.chain and printer.chain.expected and old.owners:
            trace.proof, trace.owners = old.proof, old.owners
        printer.trace = trace

    def _usual_exception(self, hit: Hit) -> None:
        """One whose name ends in Error or Exception. That shows after any prefix, and with no traceback too."""
        if (name := _NAME_AFTER_PREFIX.search(hit.lead)) is None or _CPP_SCOPE.match(hit.text):
            return
        printer = self._printer(hit)
        if printer.error and printer.error.at.row == hit.at.row and printer.error.text == f"{name[1]}Error":
            # The line broke after the name, which was read as an exception with no text.
            printer.error = structs.replace(printer.error, text=f"{printer.error.text}: {hit.values['text']}")
            return
        if not self.trace_of(hit).open:
            is_figure = hit.values["text"][:1].isdigit()  # as in `MeanAbsoluteError: 0.31`
            if name[1] != hit.lead or not name[1] or is_figure or self._continued(hit):
                return
            printer.trace = Traceback(hit.at.row)
        self._exception(hit, name[1] + hit.text)

    def _other_exception(self, hit: Hit) -> None:
        """One with any name, which only its place below the frames shows."""
        trace, text = self.trace_of(hit), hit.text + hit.trail
        if not trace.open or trace.indent is None or _NO_OTHER_NAME.match(text):
            return
        in_place = trace.headed and hit.indent < trace.indent and hit.at.row - trace.row <= _MESSAGE_ROWS
        if hit.text.endswith("Error") or (in_place and _CLASS.search(hit.text)):
            self._exception(hit, text)

    def _exception(self, hit: Hit, text: str) -> None:
        trace = self.trace_of(hit)
        if _WRAPPER.search(text):
            return
        clean = _RUN_ON.sub("", _DOUBLED.sub(r"\1: \2", text))
        copies = max(1, min(trace.open, text.count(clean.partition(":")[0])))
        trace.open, trace.row = max(0, trace.open - copies), hit.at.row
        kind = NAMED["mispaired-collectives"] if "_object" in trace.op and _GARBAGE.search(text) else None
        proof = trace.proof or Proof.LOGGED
        error = SeenFailure(kind, writer_of(hit), proof, hit.at, clean, trace.site, trace.op)
        error = structs.replace(error, copies=copies, garbled=clean != text, is_report=bool(_REPORT.match(text)))
        self._start(hit, error, trace.owners)

    def _chain(self, printer: Printer) -> None:
        self._finish(printer)
        if printer.chain:
            printer.chain.expected += 1

    def _abort(self, hit: Hit) -> None:
        text = hit.values["text"]
        if hit.text.startswith("what") and "Rank " in text:  # the watchdog's own words follow on the same line
            return
        if (member := as_rank(hit.values.get("member"))) is not None:
            if hit.labels.rank is not None:
                self._members[member] = hit.labels
            # The C++ runtime repeats the error without torch's label.
            hit = structs.replace(hit, labels=self._members.get(member, hit.labels))
        follows = bool(_BACKEND.search(text)) and "CUDA error" not in text  # unless the table knows it
        proof = Proof.LOGGED if "work" in hit.values else Proof.UNCAUGHT  # the watchdog may let the process live
        self._start(hit, SeenFailure(None, writer_of(hit), proof, hit.at, text, follows=follows))

    def _quote_reason(self, hit: Hit) -> None:
        """NCCL's own reason says more than the first line of its error. Where it has none, other output follows."""
        printer, reason = self._continued(hit), hit.values["text"]
        if printer and printer.error and reason and not starts_message(reason):
            printer.error = structs.replace(printer.error, text=f"NCCL: {reason}")

    def _name(self, hit: Hit, kind: FailureKind) -> None:
        """Give an error its kind, or start a mention."""
        if (printer := self._continued(hit)) and (error := printer.error):
            same_line = error.at.row == hit.at.row
            if same_line or (kind.blame != Blame.OUTSIDE and (error.proof > Proof.MENTIONED or error.kind is None)):
                # Of two kinds in one error, the table's first wins.
                if error.kind is None or KINDS.index(kind) < KINDS.index(error.kind):
                    text = error.text if same_line else hit.sentence
                    # A library that passes over a lack of memory or space may leave the job hanging.
                    proof = (
                        max(error.proof, Proof.LOGGED)
                        if same_line and kind.survivable and not error.kind
                        else error.proof
                    )
                    printer.error = structs.replace(error, kind=kind, text=text, proof=proof)
                return
        if kind.survivable and self.trace_of(hit).open:  # a line of source that names the error
            return
        writer = writer_of(hit)
        if (
            hit.labels.inherited
            or _SLURM.search(hit.lead)
            or kind.blame == Blame.OUTSIDE
            or hit.values.keys() & {"pid", "who"}
        ):
            writer = subject_of(hit)  # it speaks of another process, or of none
        self._start(hit, SeenFailure(kind, writer, Proof.MENTIONED, hit.at, hit.sentence))

    def _continued(self, hit: Hit) -> Printer | None:
        """The writer of the unfinished error that this message is part of. A C++ error's later lines have no label."""
        printer, last = self._printer(hit), self._printers.get(self._last)
        if last and last.error and last.error.at.row == hit.at.row:
            return last
        if last and hit.labels.rank is None and self._last.rank is not None and not printer.trace.open:
            printer = last
        error, start = printer.error, hit.lead + hit.text if hit.failure else hit.lead
        if error is None or starts_message(start) or hit.at.steps > error.at.steps:
            return None
        return printer if hit.at.row - error.at.row <= _MESSAGE_ROWS else None

    def _start(self, hit: Hit, error: SeenFailure, owners: tuple[Writer, ...] = ()) -> None:
        printer = self._printer(hit)
        self._finish(printer)
        printer.error, printer.owners, self._last = error, owners, writer_of(hit)

    def _finish(self, printer: Printer) -> None:
        if (error := printer.error) is None:
            return
        follows = error.follows or error.is_report
        if error.kind is None:
            is_orphan = not error.site and "pickle data was truncated" in error.text  # its parent died as it started
            follows = follows or is_orphan or bool(_SYMPTOM.search(error.text))
        elif error.kind.strength != Strength.VAGUE:
            follows = False
        error = structs.replace(error, follows=follows, text=_shortened(error.text))
        chain, printer.error, before = printer.chain, None, None
        if chain and chain.takes(error) and (chain.expected or not printer.owners):  # else it is of another child
            before = chain.failure
            chain.add(error)
        else:
            chain = printer.chain = Chain(error, Counter({error.words: error.copies}))
        for owner in printer.owners or (error.writer,):
            self.failures.add(structs.replace(chain.failure, writer=owner), instead_of=before)


def site_of_stack(hit: Hit) -> str:
    """The innermost line of the user's code in the flight recorder's stack, which lists that end first."""
    for file, line in _RECORDED_FRAME.findall(hit.text):
        if not _LIBRARY.search(file) and "/torch/distributed/" not in file:
            return f"{os.path.basename(file)}:{line}"
    return ""


def _shortened(text: str) -> str:
    """Cut in the middle of a word if need be, since a long path may be all that the error says."""
    text = " ".join(text.split())
    return text if len(text) <= _QUOTED else f"{redact(text)[:_QUOTED]} ..."


def _is_from_excepthook(hit: Hit) -> bool:
    """torch's excepthook puts its label and a space before a traceback. A launcher or a logger does not."""
    return bool(_LABEL.search(hit.lead) if hit.lead else hit.indent)
