"""The three things that ``explain`` can be given: an incident, a run with no incident, and logs."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from lightning_ddp_guard.cli.locating import look_at, open_run
from lightning_ddp_guard.log_analysis import judge
from lightning_ddp_guard.log_analysis.evidence import Evidence
from lightning_ddp_guard.records.codec import encode
from lightning_ddp_guard.records.opening import STDIN, Unreadable, opened
from lightning_ddp_guard.records.reading import is_record
from lightning_ddp_guard.reporting import fulltext, page, status, verdicts
from lightning_ddp_guard.reporting.runs import Run, load_file


class Report(NamedTuple):
    """The three forms of one report. Each is made only if it is asked for."""

    text: Callable[[], str]
    json: Callable[[], str]
    html: Callable[[], str]


def read_report(paths: Sequence[str], everything: bool) -> Report:
    """Read one run, or any number of logs as those of one job. With ``everything``, the text leaves no rank out."""
    evidence = Evidence()
    for path in dict.fromkeys(paths):
        if path != STDIN and os.path.isdir(path):
            _must_be_alone(path, paths)
            return _of_run(*open_run(Path(path)), everything)
        with opened(path, may_be_empty=len(paths) > 1) as source:
            if is_record(source):
                _must_be_alone(path, paths)
                return _of_run(load_file(source), "", everything)
            evidence.read(source.name, source.blocks)
    found, logs = judge(evidence), evidence.sources
    if not found and len(paths) == 1 and paths[0].endswith(".json"):
        raise Unreadable(f"{paths[0]} is neither a whole report of ddp-guard nor a log with a known fault.")
    return Report(
        text=lambda: verdicts.render(found, logs),
        json=lambda: encode({"logs": logs, "verdicts": found}, indent=2),
        html=lambda: page.of_logs(found, logs),
    )


def _of_run(run: Run, note: str, everything: bool) -> Report:
    if incident := run.incident:
        return Report(
            text=lambda: f"{fulltext.render(incident, everything)}\n\n{note}".rstrip(),
            json=lambda: json.dumps(run.written),
            html=lambda: page.of_incident(incident),
        )
    seen, lead = look_at(run), "There is no incident. This is the run's last status."
    return Report(
        text=lambda: f"{lead}\n\n{status.render(seen, everything)}\n\n{note}".rstrip(),
        json=lambda: encode(seen, indent=2),
        html=lambda: page.of_status(seen),
    )


def _must_be_alone(path: str, paths: Sequence[str]) -> None:
    if len(set(paths)) > 1:
        raise Unreadable(f"{path} is a folder or a report, which is explained on its own. Only logs go together.")
