"""Hold the readings of one Trainer call, and set them against what the ranks did."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import structs

from lightning_ddp_guard.data.evaluation_audit import EvaluationAudit
from lightning_ddp_guard.data.loaders import LoaderSpec, describe_loader
from lightning_ddp_guard.evaluation.context import EvaluationContext
from lightning_ddp_guard.evaluation.scoring import rules
from lightning_ddp_guard.evaluation.scoring.script import Script, read_script
from lightning_ddp_guard.records import Finding, Stage
from lightning_ddp_guard.syncing.columns import GatheredValue
from lightning_ddp_guard.syncing.logged_values import LoggedValueSync
from lightning_ddp_guard.syncing.rules import ActiveRanks, Coverage


class ScoringAudit:
    """Rank 0 reads each stage once and tells the others, so that all reach the same findings.

    So every rank must call each method at the same point.
    """

    def __init__(self, state: EvaluationContext) -> None:
        self._state = state
        self._scripts: dict[str, Script] = {}

    def after_pass(self, values: LoggedValueSync, data: EvaluationAudit) -> list[Finding]:
        """All findings on the values of an evaluation pass."""
        stage, active = data.stage, data.active_ranks
        if not any(read.is_split for read in data.passes):  # a rank's share is the whole
            return list(values.findings(active, lambda _: Coverage.WHOLE))
        if stage not in self._scripts:
            self._read(stage, [read.specs[0] for read in data.passes])
        script = self._script(stage)

        def coverage(value: GatheredValue) -> Coverage:
            return Coverage.WHOLE if self._skips_only_copies(value) else rules.coverage(value, script)

        judged = [value for value in values.received if not self._skips_only_copies(value)]
        return [
            *values.findings(active, coverage),
            *rules.partial_values(judged, active, script),
            *rules.unlogged(script),
        ]

    def after_epoch(self, values: LoggedValueSync, active: ActiveRanks) -> list[Finding]:
        """All findings on the values of a training epoch. Its last hook may score the outputs of validation."""

        def coverage(value: GatheredValue) -> Coverage:
            if Stage.TRAIN not in self._scripts:
                self._read(Stage.TRAIN)
            return rules.coverage(value, self._script(Stage.TRAIN))

        findings = list(values.findings(active, coverage))
        if Stage.VALIDATION in self._scripts:
            findings += rules.partial_values(values.received, active, self._script(Stage.VALIDATION))
        return findings

    def _skips_only_copies(self, value: GatheredValue) -> bool:
        """Of the ranks that share a batch, one may log for all, as the last stage of a pipeline does."""
        world = self._state.trainer.world_size
        return bool(world - len(self._state.copies) <= len(value.ranks) < world)

    def _read(self, stage: str, loaders: Sequence[LoaderSpec] = ()) -> None:
        trainer, mine = self._state.trainer, None
        if trainer.is_global_zero:
            mine = read_script(trainer.lightning_module, trainer.callbacks, stage, loaders)  # type: ignore[attr-defined]
        self._scripts[stage] = self._state.exchange("the reading of the script", mine)[0] or Script()

    def _script(self, stage: str) -> Script:
        """The reading, which is not sure if the ranks have made a collective that it did not foresee."""
        script, seen = self._scripts[stage], self._state.observed.get(stage)
        if seen and seen.equal_batches and not any(span.holds(seen.equal_batches.location) for span in script.gathers):
            return structs.replace(script, is_sure=False, shown=())
        return script


def after_predict(trainer: Any) -> Iterator[Finding]:
    """The ranks do not meet at the end of ``predict``, so each reads for itself."""
    loaders = trainer.predict_dataloaders
    specs = [describe_loader(each, 0) for each in (loaders if isinstance(loaders, list | tuple) else [loaders])]
    if any(spec.is_sharded for spec in specs):
        yield from rules.unlogged(read_script(trainer.lightning_module, trainer.callbacks, Stage.PREDICT, specs))
