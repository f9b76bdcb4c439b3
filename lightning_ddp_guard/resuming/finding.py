"""The ranks look for their job's unfinished run together, before Lightning loads anything."""

import os
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from lightning_ddp_guard._errors import tolerating, warn_user
from lightning_ddp_guard.compat.lightning.strategy import StrategyKind, kind_of
from lightning_ddp_guard.diagnosis.rules import place_of
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Incident, Kind, Stage, decode
from lightning_ddp_guard.reporting import events, remote
from lightning_ddp_guard.reporting.folder import INCIDENT_FILE, RESCUE_FILE
from lightning_ddp_guard.reporting.publishing import shown
from lightning_ddp_guard.reporting.terminal import say
from lightning_ddp_guard.resuming import files
from lightning_ddp_guard.resuming.choice import choose, why_afresh
from lightning_ddp_guard.resuming.index import FOLDER, CheckpointIndex, IndexEntry, ListedCheckpoint
from lightning_ddp_guard.syncing.exchange import exchange

if TYPE_CHECKING:
    import lightning.pytorch as pl


class CheckpointFinder(Struct, frozen=True):
    """Chooses the checkpoint to resume from. Its methods are collectives, and one rank a node reads the disk."""

    guard: Guard
    trainer: "pl.Trainer"
    index: CheckpointIndex
    traits: dict[str, str]
    report_dir: str

    def path_to_resume(self, lightnings: str | None) -> str | None:
        """``lightnings`` is what Lightning has found by itself: for ``"last"``, or after SLURM's requeue."""
        found = self._from_each_node("the index", self._read_index).values()
        attempts = [attempt for some, _, _ in found for attempt in some]
        choice = choose(attempts, lambda entry: self._from_each_node("a checkpoint", lambda: files.condition_of(entry)))
        if choice.entry is None and choice.is_split:
            summary = "only some nodes can see this job's checkpoint"
            ranks = list(range(self.trainer.world_size))
            self.guard.stop(Incident(Kind.STARTUP, ranks, Stage.STARTUP, summary, "\n".join(choice.warnings)))
        if self.trainer.is_global_zero:
            for text in dict.fromkeys([*(failure for _, failure, _ in found if failure), *choice.warnings]):
                warn_user(f"ddp-guard: {text}")
        if faults := [fault for _, _, fault in found if fault]:
            self.guard.note(last_fault=max(faults)[1:])
        if entry := choice.entry:
            step, epoch, *_ = entry.progress
            why = "the furthest sound checkpoint of this job's unfinished run"
            self._emit_resumed(entry.path, f"(epoch {epoch}, step {step}), {why}")
            return self._loadable(entry)
        if all(self._from_each_node("the last checkpoint", lambda: _is_unclaimed(lightnings)).values()):
            self._emit_resumed(str(lightnings), "as Lightning would: it was saved without resume=True")
            return lightnings
        if self.trainer.is_global_zero:
            why = why_afresh(self.traits, attempts, self.index.entries("*")[0])
            say(f"ddp-guard: starting afresh: {why}.{self._hint()}")
        return None

    def _from_each_node(self, what: str, look: Any) -> dict[int, Any]:
        mine = (look(),) if self.trainer.local_rank == 0 else ()
        self.guard.note_progress()
        return {rank: theirs[0] for rank, theirs in enumerate(exchange(f"the look at {what}", mine)) if theirs}

    def _read_index(self) -> tuple[list[IndexEntry], str, tuple[float, str, str] | None]:
        """With the time, run and place of the latest attempt's fault."""
        attempts, failure = self.index.entries()
        if latest := max(attempts, key=lambda attempt: attempt.started, default=None):
            for root in dict.fromkeys([remote.local_twin(self.report_dir), self.report_dir]):
                with tolerating(OSError, ValueError, when="reading the last incident, if there was one"):
                    text = remote.request(os.path.join(root, latest.run, INCIDENT_FILE), lambda fs, at: fs.cat_file(at))
                    return attempts, failure, (latest.started, latest.run, place_of(decode(Incident, text)))
        return attempts, failure, None

    def _loadable(self, entry: ListedCheckpoint) -> str:
        if not remote.is_url(entry.path) or kind_of(type(self.trainer.strategy)) is StrategyKind.DDP:
            return entry.path
        local = self.index.download_folder()
        self._from_each_node("the download", lambda: files.download(entry.path, local, entry.sizes))
        return local

    def _hint(self) -> str:
        """A rescue from before ``resume=True`` was set says nothing of its job."""
        with tolerating(OSError, when="looking for a rescue that no index lists"):
            runs = remote.request(self.report_dir, lambda fs, at: fs.ls(at, detail=False))
            others = (FOLDER, "telemetry", self.guard.run)
            latest = max(os.path.basename(run) for run in ["", *runs] if not run.endswith(others))
            if files.is_unclaimed(path := os.path.join(self.report_dir, latest, RESCUE_FILE)):
                return f" {shown(path)} was saved without resume=True: to go on from it, pass it as ckpt_path."
        return ""

    def _emit_resumed(self, path: str, how: str) -> None:
        if self.trainer.is_global_zero:
            events.emit(events.of_resume(path, f"resuming from {shown(path)} {how}."), self.guard.run_folder)


def _is_unclaimed(path: str | None) -> bool:
    return path is not None and files.is_unclaimed(str(path))
