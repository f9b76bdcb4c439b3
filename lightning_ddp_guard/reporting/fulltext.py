"""An incident in full, as text: the job's own message, then the ranks, their collectives and their stacks."""

import textwrap
from collections.abc import Iterator, Sequence

from lightning_ddp_guard.records import Call, Frame, Incident, if_known, join_known, name_site, tables
from lightning_ddp_guard.reporting import grouping, message, overview, status

_MOST_GROUPS = 4


def render(incident: Incident, everything: bool = False) -> str:
    """With ``everything``, no rank, group or frame is left out."""
    most = len(incident.ranks) if everything else _MOST_GROUPS
    place = if_known("  Source line: {0.file}:{0.line}", incident.location)
    blocks = [join_known(message.render(incident), place, message.render_ending(incident, None), between="\n")]
    sections = {
        "Ranks": status.rank_table(overview.of_incident(incident).ranks, incident.culprits, everything),
        "Last collectives": list(_collectives(incident, most)),
        "Batches finished": list(_batches(incident)),
        "Stacks, innermost last": list(_stacks(incident, most, everything)),
    }
    blocks += [f"{title}\n" + textwrap.indent("\n".join(lines), "  ") for title, lines in sections.items() if lines]
    return "\n\n".join(blocks)


def _collectives(incident: Incident, most: int) -> Iterator[str]:
    timeline = grouping.timeline(incident.ranks, incident.culprits, incident.divergence)
    if not timeline.seqs:
        return
    groups, rest = grouping.cut(timeline.groups, most)
    rows = [
        (f"  #{seq}", *_call(cell), "<- first divergence" if seq == incident.divergence else "")
        for each in groups
        for seq, cell in zip(timeline.seqs, timeline.cells(each.first), strict=True)
    ]
    # Aligned as one table, so that the groups' columns line up.
    lines, each_has = tables.align(rows), len(timeline.seqs)
    for n, each in enumerate(groups):
        yield each.name
        yield from lines[n * each_has : (n + 1) * each_has]
    if rest:
        yield f"{rest}: see --all"


def _call(cell: Call | str) -> tuple[str, str, str, str]:
    if isinstance(cell, str):
        return f"({cell})", "", "", ""
    return cell.op, grouping.name_contents(cell), join_known(cell.via, cell.name, between=" "), name_site(cell.site)


def _batches(incident: Incident) -> Iterator[str]:
    for title, chart in grouping.batch_counts(incident.ranks, incident.culprits).items():
        yield title
        yield from tables.align([(f"  {bar.group.name}", grouping.name_span(bar.low, bar.high)) for bar in chart])


def _stacks(incident: Incident, most: int, every_frame: bool) -> Iterator[str]:
    groups, rest = grouping.cut(grouping.stacks(incident.ranks, incident.culprits), most)
    for each in groups:
        yield each.name
        yield from message.indented([*_frames(each.first.stack, every_frame), *each.first.error.splitlines()[:10]])
    if rest:
        yield f"{rest}: see --all"


def _frames(stack: Sequence[Frame], every_frame: bool) -> Iterator[str]:
    for shown, frames in grouping.folded(stack):
        if shown or every_frame or len(frames) == 1:
            yield from map(message.name_frame, frames)
        else:
            yield f"({len(frames)} frames in libraries)"
