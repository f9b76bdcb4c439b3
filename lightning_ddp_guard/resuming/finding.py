"""The ranks look for their job's unfinished run together, before Lightning loads anything."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar

from msgspec import Struct

from lightning_ddp_guard._errors import tolerating, warn_user
from lightning_ddp_guard.compat.lightning.strategy import StrategyKind, kind_of
from lightning_ddp_guard.diagnosis.rules import place_of
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Incident, Kind, Stage, decode
from lightning_ddp_guard.reporting import remote
from lightning_ddp_guard.reporting.folder import INCIDENT_FILE, RESCUE_FILE
from lightning_ddp_guard.reporting.publishing import shown
from lightning_ddp_guard.reporting.terminal import say
from lightning_ddp_guard.resuming import blocked_shards, choice, files, lease
from lightning_ddp_guard.resuming.files import Condition, Contents
from lightning_ddp_guard.resuming.index import FOLDER, CheckpointIndex, IndexEntry, ListedCheckpoint
from lightning_ddp_guard.syncing.exchange import exchange

if TYPE_CHECKING:
    import lightning.pytorch as pl

T = TypeVar("T")


class Found(Struct, frozen=True):
    """Where a ``fit`` starts. With no ``path`` it starts afresh."""

    path: str | None = None  # for Lightning to load
    source: str = ""  # the same, before any download
    how: str = ""  # completes "resuming from PATH"
    writer: IndexEntry | None = None  # the attempt that listed the checkpoint, if one did
    earlier: list[IndexEntry] = []  # the attempts that are finished when this one is


class CheckpointFinder(Struct, frozen=True):
    """Chooses the checkpoint to resume from. Its methods are collectives, and one rank a node reads the disk."""

    guard: Guard
    trainer: "pl.Trainer"
    index: CheckpointIndex
    me: IndexEntry
    dead: set[str] = set()  # attempts whose lease has been watched, which a second search need not do again

    def find(self, lightnings: str | None, *, is_asked_for: bool) -> Found:
        """``lightnings`` is what Lightning has found by itself: for ``"last"``, or unasked after SLURM's requeue."""
        attempts, failures = self._read_index()
        living = self._living_origins(attempts)
        own = choice.own_attempts(attempts, self.me.setup, living)
        chosen = choice.choose(own, self._inspect)
        others = {each.path for attempt in attempts if attempt not in own for each in attempt.entries}
        contents = self._contents_of(lightnings)
        if not is_asked_for and contents.is_claimed and (not contents.is_own or lightnings in others):
            contents = Contents(Condition.ABSENT)
        takes_lightnings = choice.prefers_lightnings(contents, chosen.entry)
        if chosen.entry is None and not takes_lightnings:
            self._refuse_to_start_afresh(
                failures, chosen, lightnings if contents.condition is Condition.DAMAGED else ""
            )
        if self.trainer.is_global_zero:
            for text in [*failures, *chosen.warnings]:
                warn_user(f"ddp-guard: {text}")
        self._note_last_fault(own)
        if takes_lightnings:
            return Found(lightnings, str(lightnings), "as Lightning would", earlier=own)
        if chosen.entry is not None:
            return self._listed(chosen.entry, own)
        if self.trainer.is_global_zero:
            why = choice.why_afresh(self.me, attempts, living, self.index.entries_of_other_jobs)
            say(f"ddp-guard: starting afresh: {why}.{self._hint()}")
        return Found(earlier=own)

    def stop(self, summary: str, advice: str) -> NoReturn:
        self.guard.stop(Incident(Kind.STARTUP, list(range(self.trainer.world_size)), Stage.STARTUP, summary, advice))

    def _inspect(self, entry: ListedCheckpoint) -> dict[int, Condition]:
        if blocked_shards.fits(entry.sizes, self.trainer.world_size):
            return self._on_each_node(entry.path, lambda: files.condition_of(entry))
        if self.trainer.is_global_zero:
            warn_user(f"ddp-guard: {entry.path} holds the raw shards of another number of ranks, and was passed over.")
        return {0: Condition.ABSENT}

    def _refuse_to_start_afresh(self, failures: list[str], chosen: choice.Choice, damaged: str | None) -> None:
        if failures:
            self._stop_on_unreadable("this job's checkpoint index", "\n".join(failures))
        if chosen.is_split:
            self.stop("only some nodes can see this job's checkpoint", "\n".join(chosen.warnings))
        if damaged:
            advice = "Its save was cut short, and the job has no other. Pass an earlier one as ckpt_path, or remove it."
            self.stop(f"{shown(damaged)} is truncated, or its parts are from different steps", advice)

    def _stop_on_unreadable(self, what: str, cause: str) -> NoReturn:
        advice = (
            f"{cause}\nA fresh start might lose the job's work. Start it again once that can be read, or is removed."
        )
        self.stop(f"{what} cannot be read", advice)

    def _on_each_node(self, what: str, look: Callable[[], T]) -> dict[int, T]:
        """By the node's first rank. An OSError on any stops the job."""
        seen, failure = [], ""
        try:
            seen = [look()] if self.trainer.local_rank == 0 else []
        except OSError as error:
            failure = f"On the node of rank {self.trainer.global_rank}: {type(error).__name__}: {error}"
        self.guard.note_progress()
        everyone = exchange("the look for a checkpoint", (seen, failure))
        if failures := [failure for _, failure in everyone if failure]:
            self._stop_on_unreadable(shown(what), failures[0])
        return {rank: theirs[0] for rank, (theirs, _) in enumerate(everyone) if theirs}

    def _read_index(self) -> tuple[list[IndexEntry], list[str]]:
        found = self._on_each_node(self.index.report_dir, self.index.entries).values()
        attempts = [each for some, _ in found for each in some if each.attempt != self.me.attempt]
        return attempts, list(dict.fromkeys(failure for _, failure in found if failure))

    def _living_origins(self, attempts: list[IndexEntry]) -> set[str]:
        def look() -> set[str]:
            with tolerating(OSError, when="reading the leases on a server that is down, which `entries` has said"):
                unknown = {each.attempt for each in attempts} - self.dead
                living = lease.living_among(self.index, unknown)
                self.dead.update(unknown - living)
                return living
            return set()

        living = exchange("the leases", look() if self.trainer.is_global_zero else set())[0]
        return {each.origin for each in attempts if each.attempt in living}

    def _contents_of(self, path: str | None) -> Contents:
        """As rank 0 sees them. Whether the other nodes can is Lightning's affair, as it is without the guard."""
        if not exchange("Lightning's checkpoint", path)[0]:
            return Contents(Condition.ABSENT)
        return self._on_each_node(str(path), lambda: files.contents_of(str(path), self.index.job))[0]

    def _listed(self, entry: ListedCheckpoint, own: list[IndexEntry]) -> Found:
        writer = next(attempt for attempt in own if entry in attempt.entries)
        earlier = [each for each in own if each.origin == writer.origin or not each.entries]
        step, epoch, *_ = entry.progress
        how = f"(epoch {epoch}, step {step}), the furthest sound checkpoint of this job's unfinished run"
        path = entry.path
        if remote.is_url(path) and kind_of(type(self.trainer.strategy)) is not StrategyKind.DDP:
            path = self.index.local_path(f"{self.me.attempt}.downloaded")
            self._on_each_node(entry.path, lambda: files.download(entry.path, path, entry.sizes))
        return Found(path, entry.path, how, writer, earlier)

    def _note_last_fault(self, own: list[IndexEntry]) -> None:
        """So that an incident can say that it is a repeat. An earlier choice may have noted another run's."""
        self.guard.note(last_fault=None)
        if latest := max(own, key=lambda attempt: attempt.started, default=None):
            report_dir = latest.report_dir or self.index.report_dir
            places = self._on_each_node(report_dir, lambda: _place_of_fault(report_dir, latest.run)).values()
            self.guard.note(last_fault=(latest.run, max(places)) if any(places) else None)

    def _hint(self) -> str:
        """A rescue from before ``resume=True`` was set says nothing of its job."""
        with tolerating(OSError, when="looking for a rescue that no index lists"):
            runs = remote.request(self.me.report_dir, lambda fs, at: fs.ls(at, detail=False))
            others = (FOLDER, "telemetry", self.guard.run)
            latest = max(os.path.basename(run) for run in ["", *runs] if not run.endswith(others))
            contents = files.contents_of(path := os.path.join(self.me.report_dir, latest, RESCUE_FILE), self.index.job)
            if contents.condition is Condition.SOUND and not contents.is_claimed:
                return f" {shown(path)} was saved without resume=True: to go on from it, pass it as ckpt_path."
        return ""


def _place_of_fault(report_dir: str, run: str) -> str:
    for root in dict.fromkeys([remote.local_twin(report_dir), report_dir]):
        with tolerating(OSError, ValueError, when="reading the last incident, if there was one"):
            text = remote.request(os.path.join(root, run, INCIDENT_FILE), lambda fs, at: fs.cat_file(at))
            return place_of(decode(Incident, text))
    return ""
