"""The checkpoint index of an unfinished job: ``<report_dir>/resume/<job>/``.

Every file's name begins with the *attempt* that wrote it, a token for one ``fit`` of one launch, so no two processes
write the same file. An attempt that resumes another keeps its *origin*, and the attempts of one origin make a *run*.

    <attempt>-<rank>.json   the checkpoints that this process wrote
    <attempt>-<rank>.pt     the states that it could not put into a checkpoint
    <attempt>.lease         there while the attempt lives
    <attempt>.rows          what its loggers were given
    <attempt>.ckpt          the state at the end of training, if no other checkpoint has it

Where ``report_dir`` is remote, what did not reach it is kept in its local twin, and both are read.
"""

import functools
import io
import math
import os
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

import torch
from msgspec import Struct, field, structs

from lightning_ddp_guard._deadlines import TIMING, Task, within
from lightning_ddp_guard._errors import log, tolerating
from lightning_ddp_guard.records import decode, encode
from lightning_ddp_guard.reporting import remote
from lightning_ddp_guard.reporting.folder import RESCUE_FILE, replacing

T = TypeVar("T")

FOLDER = "resume"
ABSENT = (FileNotFoundError, NotADirectoryError)  # every other error leaves open whether a file is there
_READS = 3


class ListedCheckpoint(Struct, frozen=True):
    """A checkpoint as the index lists it."""

    path: str
    token: str  # the file holds it too, unless something else has since been written there
    progress: tuple[int, ...]  # global step, epoch, batches and phase: the greater is further
    sizes: dict[str, int] = {}  # of its files, if it is a folder
    written: float = field(default_factory=time.time)


class IndexEntry(Struct):
    """The checkpoints that one process wrote in one attempt at the job."""

    run: str  # the folder that holds this attempt's incident, if it had one
    traits: dict[str, str]
    entries: list[ListedCheckpoint] = []
    started: float = field(default_factory=time.time)
    attempt: str = ""
    origin: str = ""
    setup: dict[str, str] = {}  # the digests that are known only once the run has been set up
    report_dir: str = ""  # of `run`
    format: int = 1

    @property
    def rescues(self) -> list[ListedCheckpoint]:
        return [each for each in self.entries if each.path.endswith(f"/{self.run}/{RESCUE_FILE}")]


class CheckpointIndex:
    """Reads and writes the index of one job. Every method may raise OSError, and none waits long for a disk."""

    def __init__(self, report_dir: str, job: str) -> None:
        self.job, self.report_dir = job, report_dir
        self._roots = list(dict.fromkeys([remote.local_twin(report_dir), report_dir]))
        self._uploads: dict[str, Task[None]] = {}  # the latest, by the file's name
        self._failures: dict[str, str] = {}  # by root, of the last listing: a dead server is not waited for again

    def local_path(self, name: str) -> str:
        return self._path(self._roots[0], name)

    def entries(self) -> tuple[list[IndexEntry], str]:
        """Those of this job, and what went wrong if some could not be read."""
        attempts, failure, self._failures = [], "", {}
        for root in self._roots:
            try:
                texts = read_patiently(self._path(root, ""), _read_entries)
            except OSError as error:
                texts, failure = {}, f"{self._path(root, '')} could not be read: {error}"
                self._failures[root] = failure
            for name, text in texts.items():
                try:
                    attempts.append(structs.replace(decode(IndexEntry, text), attempt=_attempt_of(name)))
                except ValueError as error:
                    failure = f"{self._path(root, name)} is damaged: {error}"
        return attempts, failure

    def entries_of_other_jobs(self) -> list[IndexEntry]:
        """As many as can be read."""
        attempts = []
        with tolerating(OSError, when="listing the other jobs"):
            for job in remote.request(os.path.join(self.report_dir, FOLDER), _names_in):
                attempts += CheckpointIndex(self.report_dir, job).entries()[0] if job != self.job else []
        return attempts

    def write_entry(self, rank: int, entry: IndexEntry) -> None:
        self.write(f"{entry.attempt}-{rank}.json", encode(entry).encode())

    def write_states(self, attempt: str, rank: int, states: dict[str, Any]) -> None:
        stream = io.BytesIO()
        torch.save(states, stream)
        self.write(f"{attempt}-{rank}.pt", stream.getvalue())

    def read_states(self, attempt: str, rank: int) -> dict[str, Any]:
        """Empty if there are none. Like a checkpoint loaded with ``weights_only``, they can hold no code."""
        with tolerating(Exception, when="reading a rank's states, which it may not have left"):
            data = io.BytesIO(self.read(f"{attempt}-{rank}.pt"))
            return dict(torch.load(data, map_location="cpu", weights_only=True))
        return {}

    def read(self, name: str) -> bytes:
        """Empty if there is no such file."""
        for root in self._roots:
            if root in self._failures:
                raise OSError(self._failures[root])
            with tolerating(*ABSENT, when=f"looking for {name}"):
                return bytes(read_patiently(self._path(root, name), lambda files, path: files.cat_file(path)))
        return b""

    def write(self, name: str, data: bytes) -> None:
        def write_locally() -> None:
            with replacing(self.local_path(name)) as scratch:
                Path(scratch).write_bytes(data)

        within(TIMING.write, write_locally)
        self.upload(name, lambda: data)

    def upload(self, name: str, data: Callable[[], bytes]) -> None:
        """Where the index is remote. A server that has stopped answering holds up one write, and not every one."""
        if not remote.is_url(self.report_dir):
            return
        upload, url = self._uploads.get(name), self._path(self.report_dir, name)
        if upload is None or upload.finished():
            upload = self._uploads[name] = Task(lambda: remote.write_bytes(url, data(), math.inf), "index")
            upload.finished(wait=TIMING.write)
        if not upload.finished():
            raise TimeoutError("the server does not answer")
        upload.result()

    def remove(self, names: Collection[str], seconds: float, *, only_locally: bool = False) -> bool:
        """Remove the files with those names, or of those attempts. Returns whether the index is now empty."""
        is_empty = True
        for root in self._roots[:1] if only_locally else self._roots:
            is_empty &= remote.request(self._path(root, ""), functools.partial(_remove, names), seconds)
            with tolerating(OSError, when="removing folders that may not be empty"):
                for folder in (self._path(root, ""), os.path.join(root, FOLDER), root):
                    os.rmdir(folder)
        return is_empty

    def _path(self, root: str, name: str) -> str:
        return os.path.join(root, FOLDER, self.job, name)


def read_patiently(path: str, read: Callable[[Any, str], T], seconds: float = TIMING.remote) -> T:
    """``remote.request``, made again after any error that leaves open whether the file is there."""
    for tries in range(1, _READS):
        try:
            return remote.request(path, read, seconds)
        except ABSENT:
            raise
        except OSError:
            log.debug("A read of %s failed, and is made again", path, exc_info=True)
            time.sleep(tries * TIMING.read_again)
    return remote.request(path, read, seconds)


def remove_tree(files: Any, path: str) -> None:
    """fsspec's own ``rm`` would take brackets in the user's folder for a pattern."""
    for file in files.find(path):
        with tolerating(FileNotFoundError, when="removing a file, as another node may be doing"):
            files.rm_file(file)
    for folder, _, _ in os.walk(path, topdown=False):  # an object store has none
        os.rmdir(folder)


def _attempt_of(name: str) -> str:
    return name.partition(".")[0].partition("-")[0]


def _names_in(files: Any, folder: str) -> list[str]:
    """``ls`` raises what goes wrong, where ``find`` would call the folder empty."""
    try:
        return [os.path.basename(path.rstrip("/")) for path in files.ls(folder, detail=False)]
    except ABSENT:
        return []


def _read_entries(files: Any, folder: str) -> dict[str, bytes]:
    texts = {}
    for name in _names_in(files, folder):
        with tolerating(*ABSENT, when="reading an entry, whose run may just have finished"):
            if name.endswith(".json"):
                texts[name] = files.cat_file(f"{folder}/{name}")
    return texts


def _remove(names: Collection[str], files: Any, folder: str) -> bool:
    """The entries go first: a run that is half removed must not look resumable."""
    found = sorted(_names_in(files, folder), key=lambda name: not name.endswith(".json"))
    doomed = [name for name in found if name in names or _attempt_of(name) in names]
    for name in doomed:
        remove_tree(files, f"{folder}/{name}")
    return len(doomed) == len(found)
