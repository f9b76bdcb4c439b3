"""Ranks that are in the process group but never started the guard."""

from lightning_ddp_guard.records import Incident, Kind, Stage
from lightning_ddp_guard.records.wording import name_ranks


def never_met(ranks: list[int]) -> Incident:
    """The incident for them. ``ranks`` is empty on a rank that cannot tell which they are."""
    return Incident(
        kind=Kind.STARTUP,
        culprits=ranks,
        stage=Stage.STARTUP,
        summary=f"{name_ranks(ranks, if_none='some ranks')} never started the guard",
        advice="Every rank must make the same Trainer calls, or enter guard(), and DDP_GUARD_DISABLE must be set on "
        "all ranks or on none.",
    )
