"""What the reader concludes from a log, and that as text."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_ddp_guard.records.tables import align
from lightning_ddp_guard.records.wording import printable

NOTHING_KNOWN = (
    "It knows NCCL and gloo timeouts, unreachable ports, missing GPUs, ranks that train alone and Sentry retries. "
    "That does not show that the job was healthy: a job that hangs prints nothing until its timeout, and the errors "
    "may be in another rank's log. With strategy=GuardedDDP() a hang names its own cause."
)


@dataclass(frozen=True)
class Verdict:
    """One fault in a log. The fields are those of ``explain --json``."""

    kind: str
    summary: str
    meaning: tuple[str, ...]
    advice: tuple[str, ...]
    cannot_tell: tuple[str, ...]
    seen_at: str  # "train.log:118"
    rows: tuple[tuple[str, ...], ...] = ()
    waiting: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()
    world_size: int | None = None


def name_sources(sources: Sequence[str]) -> str:
    return sources[0] if len(sources) == 1 else f"{len(sources)} logs"


def render(verdicts: Sequence[Verdict], sources: Sequence[str]) -> str:
    if not verdicts:
        return printable("\n".join([f"ddp-guard: no known fault in {name_sources(sources)}", *_wrap(NOTHING_KNOWN)]))
    return printable("\n\n".join(map(_render_one, verdicts)))


def _render_one(verdict: Verdict) -> str:
    lines = [f"ddp-guard: {verdict.summary}   [{verdict.kind}]", f"  first seen at {verdict.seen_at}"]
    if verdict.rows:
        lines += ["", *(f"  {line}" for line in align(verdict.rows))]
    for title, points in sections(verdict):
        lines += ["", f"  {title}:", *(line for point in points for line in _wrap(point, "  - "))]
    return "\n".join(lines)


def sections(verdict: Verdict) -> list[tuple[str, tuple[str, ...]]]:
    titled = {
        "What it means": verdict.meaning,
        "What to do": verdict.advice,
        "What a log cannot tell": verdict.cannot_tell,
    }
    return [(title, points) for title, points in titled.items() if points]


def _wrap(text: str, bullet: str = "  ") -> list[str]:
    indent = " " * len(bullet)
    return textwrap.wrap(
        text, 110, initial_indent=bullet, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
