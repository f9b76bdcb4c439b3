"""The stacks that only a halted node can give. They are added to a verdict before it is printed and written."""

import dataclasses

from lightning_ddp_guard._deadlines import TIMING, polling
from lightning_ddp_guard.diagnosis.rules.evidence import locate, rows_of
from lightning_ddp_guard.monitor.collectives.callsites import Callsites
from lightning_ddp_guard.monitor.node import Node
from lightning_ddp_guard.monitor.node.dumps import read_dump, request_dump
from lightning_ddp_guard.monitor.node.notices import current_stack
from lightning_ddp_guard.records import Frame, Incident, Status
from lightning_ddp_guard.reporting.publishing import with_source


def with_silent_stacks(incident: Incident, node: Node, callsites: Callsites) -> Incident:
    """A culprit that cannot run Python still answers a signal. It is halted, so waking it can do no harm."""
    wanted = {state.rank for state in incident.ranks if state.status == Status.SILENT} & set(incident.culprits)
    silent = [rank for rank in node.ranks if rank.rank in wanted]
    for rank in silent:
        request_dump(rank)
    dumps: dict[int, list[tuple[str, int, str]]] = {}
    changed_at = 0.0
    for waited in polling(TIMING.stacks):
        before, dumps = dumps, {rank.rank: read_dump(rank.memory)[1] for rank in silent}
        if dumps != before:  # a dump is written line by line, and has no mark at its end
            changed_at = waited
        if not silent or (all(dumps.values()) and waited - changed_at > TIMING.tick):
            break
    stacks = {rank: callsites.frames(places) for rank, places in dumps.items() if places}
    if not stacks:
        return incident
    incident = _with_stacks(incident, stacks)
    culprits = [state for state in incident.ranks if state.rank in incident.culprits]
    rows = rows_of(culprits) + tuple(row for row in incident.rows if row.ranks[0] not in incident.culprits)
    return dataclasses.replace(incident, rows=rows, location=locate(*(state.site for state in culprits)))


def with_late_stacks(incident: Incident, node: Node) -> Incident:
    """A verdict can come before the waiting ranks have published their stacks. Halted, they do so at once."""
    wanted = {state.rank for state in incident.ranks if state.status == Status.WAITING and not state.stack}
    late = [rank for rank in node.ranks if rank.rank in wanted]
    for _ in polling(TIMING.stacks):
        stacks = {rank.rank: stack for rank in late if (stack := current_stack(rank.memory).frames)}
        if len(stacks) == len(late):
            break
    return _with_stacks(incident, stacks) if stacks else incident


def _with_stacks(incident: Incident, stacks: dict[int, tuple[Frame, ...]]) -> Incident:
    ranks = tuple(dataclasses.replace(state, stack=stacks.get(state.rank, state.stack)) for state in incident.ranks)
    return with_source(dataclasses.replace(incident, ranks=ranks))
