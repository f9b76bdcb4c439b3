"""The three things that ``explain`` can be given, each as text, JSON and HTML."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_ddp_guard import log_analysis as logs
from lightning_ddp_guard.cli.locating import look_at, open_run
from lightning_ddp_guard.log_analysis import verdict
from lightning_ddp_guard.log_analysis.evidence import Evidence
from lightning_ddp_guard.records.codec import encode
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.records.reading import STDIN, Unreadable, opened
from lightning_ddp_guard.reporting import fulltext, overview, page
from lightning_ddp_guard.reporting.runs import Run, load_file


@dataclass(frozen=True)
class IncidentReport:
    incident: Incident
    written: dict[str, Any]
    note: str

    def text(self, everything: bool) -> str:
        return f"{fulltext.render(self.incident, everything)}\n\n{self.note}".rstrip()

    def json(self) -> str:
        return json.dumps(self.written)

    def html(self) -> str:
        return page.of_incident(self.incident)


@dataclass(frozen=True)
class StatusReport:
    status: overview.Overview
    note: str

    def text(self, everything: bool) -> str:
        table = overview.render(self.status, everything)
        return f"There is no incident. This is the run's last status.\n\n{table}\n\n{self.note}".rstrip()

    def json(self) -> str:
        return encode(self.status, indent=2)

    def html(self) -> str:
        return page.of_status(self.status)


@dataclass(frozen=True)
class LogReport:
    logs: list[str]
    verdicts: list[verdict.Verdict]

    def text(self, everything: bool) -> str:
        return verdict.render(self.verdicts, self.logs)

    def json(self) -> str:
        return encode(self, indent=2)

    def html(self) -> str:
        return page.of_logs(self.verdicts, self.logs)


def read_report(paths: Sequence[str]) -> IncidentReport | StatusReport | LogReport:
    """Read one run, or any number of logs as those of one job."""
    evidence = Evidence()
    for path in dict.fromkeys(paths):
        if path != STDIN and os.path.isdir(path):
            _must_be_alone(path, paths)
            return _of_run(*open_run(Path(path)))
        with opened(path, may_be_empty=len(paths) > 1) as source:
            if source.is_record:
                _must_be_alone(path, paths)
                return _of_run(load_file(source), "")
            evidence.read(source.name, source)
    verdicts = logs.judge(evidence)
    if not verdicts and len(paths) == 1 and paths[0].endswith(".json"):
        raise Unreadable(f"{paths[0]} is neither a whole report of ddp-guard nor a log with a known fault.")
    return LogReport(evidence.sources, verdicts)


def _of_run(run: Run, note: str) -> IncidentReport | StatusReport:
    return IncidentReport(run.incident, run.written, note) if run.incident else StatusReport(look_at(run), note)


def _must_be_alone(path: str, paths: Sequence[str]) -> None:
    if len(set(paths)) > 1:
        raise Unreadable(f"{path} is a folder or a report, which is explained on its own. Only logs go together.")
