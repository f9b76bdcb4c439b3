"""``ddp-guard explain``: a guarded run's report, or what the logs of an unguarded job can tell."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from lightning_ddp_guard.cli.output import refuse, refusing_bad_input, show


def register(app: typer.Typer) -> None:
    app.command()(explain)


def explain(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH",
            help="A run's folder, a report_dir (its newest run), or the logs of one job. '-' is standard input.",
            show_default=False,
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a page that needs no network.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Leave no rank or frame out of the text.")] = False,
) -> None:
    """Explain a guarded run's incident, or the logs of any distributed job."""
    from lightning_ddp_guard.cli.reports import read_report
    from lightning_ddp_guard.records.reading import STDIN

    if not paths and sys.stdin.isatty():
        refuse("name a run's folder or a log, or pipe a log in: ddp-guard explain PATH")
    with refusing_bad_input():
        report = read_report(paths or [STDIN])
    if html:
        _write_page(html, report.html())
    if as_json:
        show(report.json())
    else:
        show(f"Wrote {html}" if html else report.text(everything))


def _write_page(target: Path, page: str) -> None:
    try:
        # `explain --html *.log` makes the first log the target.
        if target.is_file() and target.stat().st_size and not _is_page(target):
            refuse(f"{target} exists and is not a page, so it was left alone. Give --html a name such as report.html.")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        refuse(f"{target} cannot be written: {error.strerror}.")


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() in (".html", ".htm") or file.read(9) == b"<!doctype"
