"""What a run's folder holds. The fields of ``Incident`` and ``Snapshot`` are stored: add to them, never change them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from lightning_ddp_guard.records.names import EventKind, Kind
from lightning_ddp_guard.records.state import RankState

FORMAT = 1
MOST_RANKS = 10**6  # a larger number in a file is damage


@dataclass(frozen=True)
class Location:
    """A line of the user's code."""

    file: str
    line: int


@dataclass(frozen=True)
class Row:
    """One line of the message's table: some ranks, and what they did, in columns."""

    ranks: tuple[int, ...]
    cells: tuple[str, ...]


@dataclass(frozen=True)
class Incident:
    """Who is at fault, where, and what to do."""

    kind: Kind
    culprits: list[int]
    stage: str
    summary: str
    advice: str
    location: Location | None = None
    ranks: tuple[RankState, ...] = ()
    where: str = ""  # "stage validation, epoch 3, on_validation_epoch_end"
    rows: tuple[Row, ...] = ()
    divergence: int | None = None  # the `seq` of the first collective on which the ranks differ
    rescue: str = ""  # what became of the rescue checkpoint, as a sentence
    run: str = ""  # the name of the run's folder
    time: str = ""  # ISO 8601
    format: int = FORMAT
    repeats: str = ""  # the earlier run of this job that stopped in the same way at the same batch
    retry: bool | None = None  # whether a restart can help


@dataclass(frozen=True)
class Snapshot:
    """One node's ranks in a running job: the format of ``status-<node>.json``."""

    run: str
    world_size: int
    written: float  # seconds since the epoch
    period: float  # seconds between refreshes: a snapshot several periods old is of a job that has ended
    ranks: tuple[RankState, ...]
    format: int = FORMAT


@dataclass(frozen=True)
class JobEvent:
    """Something that the job's owner should hear of."""

    kind: EventKind
    summary: str  # one line
    message: str  # as the terminal shows it
    details: Mapping[str, object]  # the further fields of its line in events.jsonl
    incident: Incident | None = None  # for a stall, the one that it would be at its limit
    folder: str = ""  # the run's
    may_repeat: bool = False  # another process may announce it too

    @property
    def run(self) -> str:
        return os.path.basename(self.folder)
