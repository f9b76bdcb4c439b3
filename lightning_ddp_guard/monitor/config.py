"""What a guard is given: the user's settings, and where an incident goes."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

from msgspec import Struct, field

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.monitor.collectives.callsites import Callsites


class SupportsRescue(Protocol):
    passes_collectives: bool  # whether it can save from behind one that never ends

    def is_wanted(self) -> bool:
        """Whether there is training to lose. The watchdog asks."""

    def save(self, run: str, *, are_all_at_gates: bool) -> str:
        """Write a checkpoint into the folder of that run, and say in a sentence where it is.

        It raises an error that says why not. It runs on a thread of its own.
        """


@runtime_checkable
class SupportsJointRescue(SupportsRescue, Protocol):
    """For a sharded model: every rank calls ``save``, which makes collectives."""

    def last_checkpoint(self) -> str:
        """A sentence that names the checkpoint to fall back on."""


class Config(Struct, frozen=True):
    settings: Settings
    default_limit: float  # of the stages for which the user has set none
    report_dir: str
    rescue: SupportsRescue | None = None
    rescue_limit: float = TIMING.rescue
    callsites: Callsites = field(default_factory=Callsites)
    on_halt: Callable[[], None] | None = None  # runs on every rank that can, on a thread of its own
    device: str | None = None  # the type on which the job trains, which picks the main backend of a group with several
