"""An incident as the text that the job prints: one screen, however many ranks there are."""

import shlex
import textwrap
from collections.abc import Sequence

from lightning_ddp_guard.records.incident import Incident, Row
from lightning_ddp_guard.records.wording import name_ranks, name_site, printable

_MOST_ROWS = 8
_MOST_FRAMES = 6
_WIDTH = 110


def render(incident: Incident, label: str = "") -> str:
    """The headline, the place, the table, the culprit's stack and the advice."""
    advice = [
        line
        for paragraph in incident.advice.splitlines()
        for line in textwrap.wrap(paragraph, _WIDTH, break_long_words=False, break_on_hyphens=False)
    ]
    lines = [incident.where or f"stage {incident.stage}"]
    for block in (_table(incident.rows), _stack(incident), advice):
        lines += ["", *block] if block else []
    body = textwrap.indent("\n".join(lines), "  ")
    return printable(f"ddp-guard: {incident.summary}   [{label or incident.kind}]\n{body}")


def render_ending(incident: Incident, folder: str | None) -> str:
    """The lines that follow once the rescue is over. ``folder`` is None if the report could not be written."""
    lines = [incident.rescue, f"Full report: ddp-guard explain {shlex.quote(folder)}" if folder else ""]
    return printable("\n".join(f"  {line}" for line in lines if line))


def _table(rows: Sequence[Row]) -> list[str]:
    shown = [(name_ranks(row.ranks), *row.cells) for row in rows[:_MOST_ROWS]]
    columns = max(map(len, shown), default=0)
    widths = [max(len(cells[n]) for cells in shown if n < len(cells)) for n in range(columns)]
    lines = [
        "   ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=False) if width).rstrip()
        for cells in shown
    ]
    if rest := [rank for row in rows[_MOST_ROWS:] for rank in row.ranks]:
        lines.append(f"{name_ranks(rest)}: see the full report")
    return lines


def _stack(incident: Incident) -> list[str]:
    culprit = next((state for state in incident.ranks if state.stack and state.rank in incident.culprits), None)
    if culprit is None or incident.kind not in ("stall", "rank_lost"):
        return []
    frames = [frame for frame in culprit.stack[:-1] if frame.user] + [culprit.stack[-1]]
    return [
        f"Stack of rank {culprit.rank}, innermost last:",
        *(f"  {name_site(frame)} in {frame.function}   {frame.code}".rstrip() for frame in frames[-_MOST_FRAMES:]),
    ]
