"""Ranks that are in the process group but never started the guard."""

from lightning_ddp_guard.records import Incident, Kind, Stage, wording


def never_met(ranks: list[int]) -> Incident:
    """The incident for them. ``ranks`` is empty on a rank that cannot tell which they are."""
    summary = f"{wording.name_ranks(ranks, if_none='some ranks')} never started the guard"
    advice = (
        "Every rank must make the same Trainer calls, or enter guard(), and DDP_GUARD_DISABLE must be set on all ranks "
        "or on none."
    )
    return Incident(Kind.STARTUP, ranks, Stage.STARTUP, summary, advice)
