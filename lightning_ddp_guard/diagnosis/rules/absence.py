"""Ranks that are in the process group but never started the guard."""

from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.records.wording import name_ranks


def never_met(ranks: list[int]) -> Incident:
    """``ranks`` is empty on a rank that cannot tell which they are."""
    return Incident(
        kind="startup",
        culprits=ranks,
        stage="startup",
        summary=f"{name_ranks(ranks) if ranks else 'some ranks'} never started the guard",
        advice="Every rank must make the same Trainer calls, or enter guard(), and DDP_GUARD_DISABLE must be set on "
        "all ranks or on none.",
    )
