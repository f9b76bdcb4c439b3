"""Findings: what deserves a warning while the job goes on."""

from dataclasses import dataclass

from lightning_ddp_guard._errors import warn_user
from lightning_ddp_guard.records.incident import Location
from lightning_ddp_guard.records.wording import if_known, name_site, printable

CODES = (
    "uneven-batches",
    "keys-differ",
    "unsynced-value",
    "duplicate-samples",
    "dropped-samples",
    "datasets-differ",
    "pass-changed",
    "validation-skipped",
    "replicas-differ",
    "launcher-ignored",
    "gpu-unused",
)


@dataclass(frozen=True)
class Finding:
    """Something that may make a number wrong. ``code`` is one of ``CODES``, by which users can ignore it."""

    code: str
    summary: str  # one line, with the numbers
    fix: str
    detail: str = ""  # further lines, such as a small table
    repaired: bool = False
    location: Location | None = None
    ranks: tuple[int, ...] = ()  # the ranks concerned, where only some are

    def __str__(self) -> str:
        place = if_known(" ({})", name_site(self.location))
        ending = f"{'Repaired' if self.repaired else 'Not repaired'}. {self.fix}"
        lines = [f"[ddp-guard:{self.code}] {self.summary}{place}", *self.detail.splitlines(), ending]
        return printable("\n  ".join(lines))

    def warn(self) -> None:
        """Give the finding. The caller sees to it that this happens once per run, on rank 0."""
        warn_user(str(self))
