"""Where findings go: into ``callback.report``, into a warning on rank 0, or, if strict, into an incident."""

import os
from collections.abc import Container, Iterable
from typing import Any, NoReturn

from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.evaluation.context import is_distributed
from lightning_ddp_guard.evaluation.exchange import exchange
from lightning_ddp_guard.monitor.current import halt
from lightning_ddp_guard.records.findings import Finding
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.reporting.publishing import publish

_MOST_LISTED = 50  # a run that never validates would otherwise list every epoch's findings


def empty_report() -> dict[str, Any]:
    return {"stage": None, "epoch": None, "loaders": [], "findings": []}


class Reporter:
    """For one Trainer call. Every rank reaches the same findings at the same point."""

    def __init__(self, trainer: Any, ignore: Container[str], strict: bool, owner: Any) -> None:
        self._trainer, self._ignore, self._strict = trainer, ignore, strict
        self._given: set[tuple[str, bool]] = set()
        self._owner = owner  # has the `report`

    def counts(self, stage: str, loaders: list[dict[str, Any]]) -> None:
        self._owner.report = {"stage": stage, "epoch": self._trainer.current_epoch, "loaders": loaders, "findings": []}

    def findings(self, stage: str, findings: Iterable[Finding]) -> None:
        findings = [finding for finding in findings if finding.code not in self._ignore]
        for finding in findings:
            self._record(finding)
            # A repaired finding must not hide a later one of the same code that is not.
            if not {(finding.code, finding.repaired), (finding.code, False)} & self._given:
                self._given.add((finding.code, finding.repaired))
                if self._trainer.is_global_zero:
                    finding.warn()
        for finding in findings:
            if self._strict and not finding.repaired:
                self._stop(stage, finding)

    def _record(self, finding: Finding) -> None:
        entry = {
            "code": finding.code,
            "summary": finding.summary,
            "fix": finding.fix,
            "repaired": finding.repaired,
            "ranks": list(finding.ranks),
            "location": finding.location and {"file": finding.location.file, "line": finding.location.line},
        }
        listed = self._owner.report["findings"]
        if entry not in listed:
            listed.append(entry)
            del listed[:-_MOST_LISTED]

    def _stop(self, stage: str, finding: Finding) -> NoReturn:
        trainer = self._trainer
        incident = Incident(
            kind="finding",
            culprits=sorted(finding.ranks or range(trainer.world_size)),
            stage="sanity" if trainer.sanity_checking else stage,
            summary=f"[ddp-guard:{finding.code}] {finding.summary}",
            advice=f"{finding.fix}\nstrict=True stopped the job. To let it run, pass ignore=[{finding.code!r}].",
            location=finding.location,
        )
        halt(incident)
        folder = Settings.read().report_dir or os.path.join(trainer.default_root_dir, "ddp_guard")
        incident = publish(incident, folder, show=trainer.local_rank == 0, write=trainer.is_global_zero)
        if is_distributed(trainer):
            exchange("the report", None)  # a launcher kills rank 0 as soon as another rank has ended
        raise GuardError(incident)
