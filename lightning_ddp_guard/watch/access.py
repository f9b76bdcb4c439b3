"""What the rest of the package may ask of the guard that is running in this process."""

import contextlib
from collections.abc import Callable, Iterator

from lightning_ddp_guard.diagnosis.incident import Incident
from lightning_ddp_guard.diagnosis.state import Call


@contextlib.contextmanager
def named(name: str) -> Iterator[None]:
    """Give the collectives in the block a name that the gate compares. It does nothing where no guard runs."""
    yield


def observe(observer: Callable[[Call], None] | None) -> None:
    """Tell ``observer`` of each collective made from Python outside ``named``, until the Trainer call ends."""


def halt(incident: Incident) -> None:
    """Stop the job and raise GuardError. Every rank calls this with the same incident. Returns if no guard runs."""
