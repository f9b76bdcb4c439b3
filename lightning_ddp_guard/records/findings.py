"""Findings: what deserves a warning while the job goes on."""

from dataclasses import dataclass

from lightning_ddp_guard.records.incident import Location
from lightning_ddp_guard.records.wording import if_known, name_site, printable

CODES = (
    "uneven-batches",
    "keys-differ",
    "unsynced-value",
    "partial-value",
    "unreduced-state",
    "not-gathered",
    "gathered-twice",
    "lost-gradients",
    "duplicate-samples",
    "dropped-samples",
    "datasets-differ",
    "order-repeats",
    "pass-changed",
    "validation-skipped",
    "replicas-differ",
    "tensors-swapped",
    "batch-skipped",
    "non-finite-loss",
    "slow-rank",
    "launcher-ignored",
    "gpu-unused",
)
RETIRED_CODES = ("assumed-weights", "sample-order")  # never given, but `ignore` may still name them
VERDICTS = REPAIRED, NOT_CERTAIN, NOT_REPAIRED = "Repaired", "Not certain", "Not repaired"  # from mild to grave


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
    certain: bool = True  # false if the script may well be right, so that `strict` must not stop it

    @property
    def verdict(self) -> str:
        """One of ``VERDICTS``."""
        if self.repaired:
            return REPAIRED
        return NOT_REPAIRED if self.certain else NOT_CERTAIN

    def __str__(self) -> str:
        place = if_known(" ({})", name_site(self.location))
        ending = f"{self.verdict}. {self.fix}"
        lines = [f"[ddp-guard:{self.code}] {self.summary}{place}", *self.detail.splitlines(), ending]
        return printable("\n  ".join(lines))
