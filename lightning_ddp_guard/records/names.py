"""The names that modules agree on. Each is also a string, and is stored, compared and printed as one."""

from enum import Enum
from typing import Any


class Name(str, Enum):
    """``enum.StrEnum``, which Python 3.10 lacks."""

    __str__ = str.__str__
    __repr__ = str.__repr__


class StoredName(Name):
    """A name in a stored format. A later release may add values, and its files must still open in this one."""

    @classmethod
    def _missing_(cls, value: object) -> Any:
        if not isinstance(value, str):
            return None
        unknown = str.__new__(cls, value)
        unknown._name_ = unknown._value_ = value
        return unknown


class EventKind(Name):
    """The field ``event`` in ``events.jsonl``."""

    FINDING = "finding"
    STALL = "stall"
    STALL_CLEARED = "stall-cleared"
    INCIDENT = "incident"
    RESUMED = "resumed"
    PREEMPTED = "preempted"


class Kind(StoredName):
    """What sort of fault an incident is."""

    MISMATCH = "mismatch"
    STALL = "stall"
    RANK_FAILED = "rank_failed"
    RANK_LOST = "rank_lost"
    FINDING = "finding"
    STARTUP = "startup"


class Status(StoredName):
    """What a rank is doing, as others see it."""

    RUNNING = "running"
    WAITING = "waiting"  # at a gate, or blocked in a call of torch.distributed
    SILENT = "silent"  # no heartbeat: frozen, holding the GIL, or cut off
    FAILED = "failed"  # it raised
    INTERRUPTED = "interrupted"  # by Ctrl-C, SIGTERM or a requeue
    LEFT = "left"  # its Trainer call or guard() block returned
    DEAD = "dead"
    ABSENT = "absent"  # never seen


class Stage(Name):
    """The built-in stages. A field that holds a stage is a ``str``, since ``stage()`` lets users name their own."""

    STARTUP = "startup"
    DATA = "data"
    TRAIN = "train"
    SANITY = "sanity"
    VALIDATION = "validation"
    TEST = "test"
    PREDICT = "predict"
    CHECKPOINT = "checkpoint"
    TEARDOWN = "teardown"
    OTHER = "other"
    IDLE = "idle"  # under idle()


SECOND_BACKEND = "world on "  # with a type of device, the `Call.group` of the world group's other backend
STAGES = tuple(stage for stage in Stage if stage is not Stage.IDLE)  # those that `stage_timeouts` can name


class Caller(Name):
    """The library code through which a collective was made: ``Call.via``. Each value is as a message shows it."""

    DIRECT = ""  # the user called torch.distributed
    LOG = "self.log"
    COMPUTE = "compute()"
    SYNC_ON_STEP = "dist_sync_on_step"
    MODULE_ALL_GATHER = "self.all_gather"
    STRATEGY_ALL_GATHER = "strategy.all_gather"
    STRATEGY_BARRIER = "strategy.barrier"
    STRATEGY_BROADCAST = "strategy.broadcast"
    STRATEGY_REDUCE = "strategy.reduce"
    SAVE_CHECKPOINT = "save_checkpoint"
    LOG_DIR = "trainer.log_dir"
    MODEL_CHECKPOINT = "ModelCheckpoint"
    EARLY_STOPPING = "EarlyStopping"
    NEXT_BATCH = "the next training batch"
    BACKWARD = "backward"
    DDP = "DDP"
    SYNC_BATCH_NORM = "SyncBatchNorm"
    SHARDED_BLOCK = "sharded block"  # FSDP or ZeRO-3 gathers its weights, or reduces its gradients
    FULL_WEIGHTS = "full weights"  # DTensor.full_tensor(), a full state dict, or the like
    ZERO_OPTIMIZER = "ZeroRedundancyOptimizer"
    GATHER_ALL = "gather_all()"
    GUARD = "ddp-guard"  # an exchange of its own, which the user's code did not ask for
    LIGHTNING = "Lightning"  # any other part of it, with no line of the user's on the stack


class PlainStep(Name):
    """The ``hook`` of a rank that is in a training step which no Trainer runs."""

    FORWARD = "DDP's forward"  # from its start until backward or the next batch
    BACKWARD = "backward()"


class Checking(Name):
    """What ValSyncCheck does in a Trainer call: ``Facts.val_check``."""

    ABSENT = "absent"
    AUDITS = "audits"
    REPAIRS = "repairs"


STRATEGY_CALLERS = tuple(caller for caller in Caller if caller.startswith("strategy."))
