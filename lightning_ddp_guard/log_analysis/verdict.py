"""What is concluded from a log. ``reporting`` turns it into text or a page."""

from msgspec import Struct


class Verdict(Struct, frozen=True):
    """One fault in a log. The fields are those of ``explain --json``."""

    kind: str
    summary: str
    meaning: list[str]
    advice: list[str]
    cannot_tell: list[str]
    seen_at: str  # "train.log:118"
    rows: tuple[tuple[str, ...], ...] = ()
    waiting: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()
    world_size: int | None = None
    cause: str | None = None  # a name from the table of failure kinds
