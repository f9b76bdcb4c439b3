"""``ddp-guard explain``: a guarded run's report, or what the logs of an unguarded job can tell."""

import sys
from pathlib import Path

import click

from lightning_ddp_guard.cli.output import refuse, refusing_bad_input
from lightning_ddp_guard.records.opening import STDIN
from lightning_ddp_guard.reporting.terminal import show


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--html", type=click.Path(path_type=Path), metavar="FILE", help="Write a page that needs no network.")
@click.option("--all", "everything", is_flag=True, help="Leave no rank or frame out of the text.")
def explain(paths: tuple[str, ...], as_json: bool, html: Path | None, everything: bool) -> None:
    """Explain a guarded run's incident, or the logs of any distributed job.

    PATH is a run's folder, a report_dir (its newest run), or the logs of one job. '-' is standard input.
    """
    from lightning_ddp_guard.cli.reports import read_report

    if not paths and sys.stdin.isatty():
        refuse("name a run's folder or a log, or pipe a log in: ddp-guard explain PATH")
    with refusing_bad_input():
        report = read_report(paths or [STDIN], everything)
    if html:
        _write_page(html, report.html())
    if as_json:
        show(report.json())
    elif html:
        show(f"Wrote {html}")
    else:
        show(report.text())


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
