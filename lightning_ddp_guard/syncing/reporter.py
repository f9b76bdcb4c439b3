"""Where findings go: into ``callback.report``, into the stream of events, and, if strict, into an incident."""

from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Finding, Incident, Kind, Stage
from lightning_ddp_guard.records.findings import NOT_REPAIRED, VERDICTS
from lightning_ddp_guard.reporting import events
from lightning_ddp_guard.reporting.folder import next_run_folder, report_dir
from lightning_ddp_guard.reporting.publishing import publish
from lightning_ddp_guard.syncing.exchange import exchange, is_distributed

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_LISTED = ("code", "summary", "fix", "repaired", "ranks", "location")  # the fields of a finding in the report
_MOST_LISTED = 50  # a run that never validates would otherwise list every epoch's findings


def emit_finding(finding: Finding, trainer: "Trainer") -> None:
    """On rank 0, with or without a guard."""
    events.emit_finding(finding, run_folder_of(trainer))


def run_folder_of(trainer: "Trainer") -> str:
    guard = Guard.running
    return guard.run_folder if guard else next_run_folder(_unguarded_report_dir(trainer))


def _unguarded_report_dir(trainer: "Trainer") -> str:
    return report_dir(Settings.read().report_dir, trainer.default_root_dir)


class HasReport(Protocol):
    report: dict[str, Any]


@dataclass
class Reporter:
    """Reports for one Trainer call. Every rank reaches the same findings at the same point.

    Users save and compare ``callback.report``, so it holds plain values only, and no enums.
    """

    trainer: "Trainer"
    ignore: Container[str]
    strict: bool
    callback: HasReport
    _given: dict[str, int] = field(default_factory=dict)  # by code: the gravest of the VERDICTS that was warned of

    def counts(self, stage: Stage, loaders: list[dict[str, Any]]) -> None:
        """Start the report of a pass."""
        epoch = self.trainer.current_epoch
        self.callback.report = {"stage": stage.value, "epoch": epoch, "loaders": loaders, "findings": []}

    def findings(self, stage: Stage, findings: Iterable[Finding]) -> None:
        """List each finding and warn of the new ones. If strict, stop the job at the first that was not repaired."""
        findings = [finding for finding in findings if finding.code not in self.ignore]
        for finding in findings:
            self._list(finding)
            # A mild finding must not hide a later and graver one of the same code.
            gravity = VERDICTS.index(finding.verdict)
            if gravity > self._given.get(finding.code, -1) and self.trainer.is_global_zero:
                self._given[finding.code] = gravity
                emit_finding(finding, self.trainer)
        for finding in findings:
            if self.strict and finding.verdict == NOT_REPAIRED:
                self._stop(stage, finding)

    def _list(self, finding: Finding) -> None:
        fields = asdict(finding) | {"ranks": list(finding.ranks)}
        entry = {name: fields[name] for name in _LISTED}
        listed = self.callback.report["findings"]
        if entry not in listed:
            listed.append(entry)
            del listed[:-_MOST_LISTED]

    def _stop(self, stage: Stage, finding: Finding) -> NoReturn:
        trainer = self.trainer
        incident = Incident(
            kind=Kind.FINDING,
            culprits=sorted(finding.ranks or range(trainer.world_size)),
            stage=Stage.SANITY if trainer.sanity_checking else stage,
            summary=f"[ddp-guard:{finding.code}] {finding.summary}",
            advice=f"{finding.fix}\nstrict=True stopped the job. To let it run, pass ignore=[{finding.code!r}].",
            location=finding.location,
        )
        self.stop(incident)

    def stop(self, incident: Incident) -> NoReturn:
        """Every rank calls it."""
        trainer = self.trainer
        if guard := Guard.current():
            guard.stop(incident)
        folder, is_first = _unguarded_report_dir(trainer), trainer.is_global_zero
        incident = publish(incident, folder, show=trainer.local_rank == 0, write=is_first, announce=is_first)
        if is_distributed(trainer):
            exchange("the report", None)  # a launcher kills rank 0 as soon as another rank has ended
        raise GuardError(incident)
