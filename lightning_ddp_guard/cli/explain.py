"""``ddp-guard explain``: an incident, a run with no incident, or what the logs of an unguarded job can tell."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import click
import msgspec

from lightning_ddp_guard.cli.ending import refuse
from lightning_ddp_guard.log_analysis import explain_logs, read_log
from lightning_ddp_guard.records import codec, join_known, reading
from lightning_ddp_guard.records.opening import STDIN, Unreadable, opened
from lightning_ddp_guard.records.redaction import redact, redact_json
from lightning_ddp_guard.reporting import fulltext, history, page, runs, status, terminal, verdicts
from lightning_ddp_guard.reporting.attempts import LAST_SEEN, Attempt, read_attempts
from lightning_ddp_guard.reporting.fetching import fetched
from lightning_ddp_guard.reporting.folder import EVENTS_FILE


class Report(NamedTuple):
    """The three forms of one report. Each is made only if it is asked for."""

    text: Callable[[], str]
    json: Callable[[], str]
    html: Callable[[], str]


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@click.option("--html", type=click.Path(path_type=Path), metavar="FILE", help="Write a page that needs no network.")
@click.option("--all", "everything", is_flag=True, help="Leave no rank or frame out of the text.")
def explain(paths: tuple[str, ...], as_json: bool, html: Path | None, everything: bool) -> None:
    """Explain a guarded run's incident, or the logs of any distributed job.

    PATH is a run's folder, a report_dir (the job's history and newest run), or the logs of one job. It may be a URL
    such as s3://bucket/reports. '-' is standard input.
    """
    if not paths and sys.stdin is not None and sys.stdin.isatty():
        refuse("name a run's folder or a log, or pipe a log in: ddp-guard explain PATH")
    report = _read_report(paths or [STDIN], everything)
    if html:
        _write_page(html, report.html())
    if as_json:
        terminal.show(redact_json(report.json()))
    elif html:
        terminal.show(f"Wrote {html}")
    else:
        terminal.show(redact(report.text()))


def _read_report(paths: Sequence[str], everything: bool) -> Report:
    """Read one run, or any number of logs as those of one job. With ``everything``, the text leaves no rank out."""
    logs = []
    for path in dict.fromkeys(paths):
        if os.path.basename(path) == EVENTS_FILE:
            raise Unreadable(f"{path} lists a run's events as JSON, and is no log. For an incident, name its folder.")
        with fetched(path) as local:
            if path != STDIN and os.path.isdir(local):
                _must_be_alone(path, paths)
                return _of_folder(path, local, everything)
            with opened(local, may_be_empty=len(paths) > 1) as source:
                if reading.is_record(source):
                    _must_be_alone(path, paths)
                    return _of_run(runs.load_file(source), "", everything)
                logs.append(read_log(source.name if local == path else path, source.blocks))
    found = explain_logs(logs)
    if not (found.verdicts or found.earlier_runs) and len(paths) == 1 and paths[0].endswith(".json"):
        raise Unreadable(f"{paths[0]} is neither a whole report of ddp-guard nor a log with a known fault.")
    return Report(
        text=lambda: verdicts.render(found),
        json=lambda: codec.encode(found, indent=2),
        html=lambda: page.of_logs(found),
    )


def _of_folder(named: str, local: str, everything: bool) -> Report:
    attempts = read_attempts(Path(local))
    if not history.is_worth_telling(attempts):
        return _of_run(*runs.open_named(named, local), everything)
    if attempts[-1].end.event == LAST_SEEN:
        return _of_run(*runs.open_named(named, local), everything, attempts)
    if incidents := runs.find_incidents(Path(local)):  # the snapshot that a pre-emption leaves would tell less
        return _of_run(runs.load_run(incidents[-1]), "", everything, attempts)
    return Report(
        text=lambda: history.render(attempts),
        json=lambda: json.dumps({"attempts": msgspec.to_builtins(attempts)}, indent=2),
        html=lambda: page.of_history(attempts),
    )


def _of_run(run: runs.Run, note: str, everything: bool, attempts: Sequence[Attempt] = ()) -> Report:
    def text(*parts: str) -> str:
        story = (history.render(attempts), f"The newest report, of the run {Path(run.path).name}:") if attempts else ()
        return join_known(*story, *parts, note, between="\n\n")

    if incident := run.incident:
        return Report(
            text=lambda: text(fulltext.render(incident, everything)),
            json=lambda: json.dumps(run.written),
            html=lambda: page.of_incident(incident, attempts),
        )
    seen, lead = runs.look_at(run), "There is no incident. This is the run's last status."
    return Report(
        text=lambda: text(lead, status.render(seen, everything)),
        json=lambda: codec.encode(seen, indent=2),
        html=lambda: page.of_status(seen, attempts),
    )


def _must_be_alone(path: str, paths: Sequence[str]) -> None:
    if len(set(paths)) > 1:
        raise Unreadable(f"{path} is a folder or a report, which is explained on its own. Only logs go together.")


def _write_page(target: Path, html: str) -> None:
    try:
        # `explain --html *.log` makes the first log the target.
        if target.is_file() and target.stat().st_size and not _is_page(target):
            refuse(f"{target} exists and is not a page, so it was left alone. Give --html a name such as report.html.")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(html, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        refuse(f"{target} cannot be written: {error.strerror}.")


def _is_page(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() in (".html", ".htm") or file.read(9) == b"<!doctype"
