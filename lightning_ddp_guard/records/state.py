"""What is known of one rank at one moment. These records are also the ``ranks`` of ``incident.json``."""

from dataclasses import dataclass

from lightning_ddp_guard.records.names import Stage, Status


@dataclass(frozen=True)
class Frame:
    """One line of a stack. ``user`` is false for Python, torch, Lightning and other installed packages."""

    file: str
    line: int
    function: str = ""
    code: str = ""
    user: bool = False


@dataclass(frozen=True)
class Call:
    """One collective. An empty or None field is unknown, and pairs with anything."""

    seq: int | None  # its place among the world group's collectives; None for subgroups, send and recv
    op: str
    dtype: str = ""
    count: int | None = None  # the number of elements on which the ranks must agree, by this operation's rule
    root: int | None = None
    reduction: str = ""
    name: str = ""  # a logged key, a metric's attribute, or the name of one of the guard's exchanges
    shape: tuple[int, ...] | None = None
    via: str = ""  # a Caller: the library code that made the call
    site: Frame | None = None  # the innermost frame of the user's code
    stage: str = ""
    hook: str = ""
    epoch: int | None = None
    batch: int | None = None
    group: str = ""  # for a collective with no `seq`: its subgroup, or the world group's second backend
    number: int | None = None  # its place among the collectives that Python code has made there
    device: str = ""  # the type of its tensors' device
    has_backend: bool | None = None  # whether the world group takes tensors of that type


@dataclass(frozen=True)
class Pace:
    """A rank's mean training step over the last second or more, in seconds."""

    step: float  # the whole, with its waits for the other ranks
    data: float
    compute: float  # forward and backward


@dataclass(frozen=True)
class Facts:
    """What a rank has noted of its Trainer call. None is a fault by itself, but each can explain one.

    A field that is empty or None is unknown, or does not apply.
    """

    val_check: str = ""  # a Checking
    checkpoint: str | None = None  # the path that `fit` resumed from; empty if it was given none
    start: tuple[int, int] | None = None  # the epoch and global step at which `fit` began
    last_fault: tuple[str, str] | None = None  # the run that this one resumes, and the kind and place of its fault
    should_stop: bool | None = None  # the Trainer's, when training ended
    plain_backward: Frame | None = None  # a backward() that bypassed manual_backward, and so DDP
    no_gradient: tuple[str, ...] = ()  # the first few parameters that DDP still awaited after a backward
    no_gradient_at: tuple[int, int] | None = None  # the rank's `backwards` and `reached` at that moment
    train_check: bool = False  # whether a TrainSyncCheck is at work
    pace: Pace | None = None  # as that check has measured it
    timeouts: tuple[float, float] | None = None  # the longest that the script has set: on the world group, and any
    unasked: bool = False  # `ddp-guard run` has started this guard, in a script that need not know of it
    backward_error: str = ""  # what cut short the latest backward, if DDP was to average its gradients


@dataclass(frozen=True)
class RankState:
    """A rank's position, its recent collectives (oldest first) and its stack (outermost frame first)."""

    rank: int
    host: str = ""
    pid: int = 0
    status: Status = Status.RUNNING
    stage: str = Stage.OTHER
    section: str = ""  # the name given to stage(), or "idle"
    hook: str = ""
    epoch: int | None = None
    batch: int | None = None  # the index of the batch in hand or being fetched
    batches: int = 0  # finished in this pass or training epoch
    train_passes: int = 0  # training epochs whose data has run out
    train_batches: int = 0  # in the last of them
    eval_passes: int = 0  # finished passes of sanity, validation, test or predict
    eval_batches: int = 0  # in the last of them
    reached: int = 0  # world collectives entered so far: the ranks with the fewest are the awaited ones
    at_gate: bool = False
    stalled_for: float = 0.0  # seconds without progress
    arrived_ago: float = 0.0  # seconds since `reached` changed
    limit: float | None = None  # None: no limit
    limit_set: bool = False  # by the user, so that it applies even when nobody waits
    exited: bool = False  # the process is gone, or on its way out
    can_rescue: bool = False
    error: str = ""
    link_error: bool = False  # `error` is the backend's report of a lost peer: a symptom, not a cause
    stack: tuple[Frame, ...] = ()
    collectives: tuple[Call, ...] = ()
    groups: tuple[tuple[str, int], ...] = ()  # of a rank that stands still: its subgroups, and its calls in each
    in_flight: int | None = None  # collectives enqueued on its device and not completed; None on gloo
    backwards: int = 0  # that it has started: under a Trainer, only DDP's
    failure: str = ""  # the name of the kind of failure that `error` is, if the table has it
    exit_status: int | None = None  # of a dead rank; minus the number of a signal
    facts: Facts = Facts()
    unreached: int = 0  # of the collectives in flight: the latest, to which its device has not come yet

    @property
    def site(self) -> Frame | None:
        """The innermost frame in the user's code."""
        return next((frame for frame in reversed(self.stack) if frame.user), None)

    @property
    def last_call(self) -> Call | None:
        """The newest call in the journal: for a rank that waits, the one in which it waits."""
        return self.collectives[-1] if self.collectives else None

    def call_at(self, seq: int) -> Call | None:
        """The world group's call with that number, if the journal has it."""
        return next((call for call in self.collectives if call.seq == seq), None)
