"""An incident as the text that the job prints: one screen, however many ranks there are."""

import shlex
import textwrap
from collections.abc import Iterable, Sequence

from lightning_ddp_guard.records import Frame, Incident, Kind, Row, tables, wording
from lightning_ddp_guard.records.redaction import redact

_MOST_ROWS = 8
_MOST_FRAMES = 6
_WIDTH = 110


def render(incident: Incident, label: str = "") -> str:
    """The headline, the place, the table, the culprit's stack and the advice. ``label`` stands in for the kind."""
    advice = [line for paragraph in incident.advice.splitlines() for line in wrapped(paragraph)]
    blocks = ([incident.where or f"stage {incident.stage}"], _table(incident.rows), _stack(incident), advice)
    body = textwrap.indent("\n\n".join("\n".join(lines) for lines in blocks if lines), "  ")
    return wording.printable(f"ddp-guard: {incident.summary}   [{label or incident.kind}]\n{body}")


def render_ending(incident: Incident, folder: str | None) -> str:
    """The lines that follow once the rescue is over. ``folder`` is None if the report could not be written."""
    lines = [incident.rescue]
    if folder:
        lines.append(f"Full report: ddp-guard explain {shlex.quote(folder)}")
    return wording.printable(redact("\n".join(f"  {line}" for line in lines if line)))


def wrapped(text: str, bullet: str = "") -> list[str]:
    """One paragraph as lines. Paths and options stay whole, so that they can be copied."""
    indent = " " * len(bullet)
    return textwrap.wrap(
        text, _WIDTH, initial_indent=bullet, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}".rstrip() for line in lines]


def name_frame(frame: Frame) -> str:
    """Return ``train.py:41 in training_step``, and the line of source."""
    return f"{wording.name_site(frame)} in {frame.function}   {frame.code}".rstrip()


def _table(rows: Sequence[Row]) -> list[str]:
    lines = tables.align([(wording.name_ranks(row.ranks), *row.cells) for row in rows[:_MOST_ROWS]])
    if rest := [rank for row in rows[_MOST_ROWS:] for rank in row.ranks]:
        lines.append(f"{wording.name_ranks(rest)}: see the full report")
    return lines


def _stack(incident: Incident) -> list[str]:
    """The user's frames and the innermost one, for the kinds in which no traceback or call shows the place."""
    culprit = next((state for state in incident.ranks if state.stack and state.rank in incident.culprits), None)
    if culprit is None or incident.kind not in (Kind.STALL, Kind.RANK_LOST):
        return []
    frames = [frame for frame in culprit.stack[:-1] if frame.user] + [culprit.stack[-1]]
    return [f"Stack of rank {culprit.rank}, innermost last:", *indented(map(name_frame, frames[-_MOST_FRAMES:]))]
