"""What other layers may ask of the guard that runs on this thread. Each does nothing where none runs."""

import contextlib
from collections.abc import Callable

from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Call, Incident


def named(name: str) -> contextlib.AbstractContextManager[None]:
    """Give the collectives in the block a name that the gate compares."""
    guard = Guard.current()
    return guard.named(name) if guard else contextlib.nullcontext()


def observe(observer: Callable[[Call], None] | None) -> None:
    """Tell ``observer`` of each collective made from Python outside ``named``, until the Trainer call ends."""
    if guard := Guard.current():
        guard.observe(observer)


def halt(incident: Incident) -> None:
    """Stop the job and raise GuardError. Every rank calls this with the same incident."""
    if guard := Guard.current():
        guard.stop(incident)
