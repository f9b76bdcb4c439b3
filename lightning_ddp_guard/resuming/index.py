"""The checkpoint index of an unfinished job: ``<report_dir>/resume/<job>/``. A job that finishes removes it.

Each process that writes checkpoints keeps one entry in it, so no two write the same file. Beside the entries lie the
states that ranks left when they could not put them into the checkpoint. Where ``report_dir`` is remote, what did not
reach it is kept in its local twin, and both are read.
"""

import functools
import io
import math
import os
import time
from pathlib import Path
from typing import Any

import torch
from msgspec import Struct, field

from lightning_ddp_guard._deadlines import TIMING, Task, within
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.records import decode, encode
from lightning_ddp_guard.reporting import remote
from lightning_ddp_guard.reporting.folder import replacing

FOLDER = "resume"
_MOST_CHECKPOINTS = 64  # an entry keeps the latest


class ListedCheckpoint(Struct, frozen=True):
    """A checkpoint as the index lists it."""

    path: str
    token: str  # the file holds it too, unless something else has since been written there
    progress: tuple[int, ...]  # global step, epoch, batches and phase: the greater is further
    sizes: dict[str, int] = {}  # of its files, if it is a folder
    written: float = field(default_factory=time.time)


class IndexEntry(Struct, frozen=True):
    """The checkpoints that one process wrote in one attempt at the job."""

    run: str  # the folder that holds this attempt's incident, if it had one
    traits: dict[str, str]
    entries: list[ListedCheckpoint] = []
    started: float = field(default_factory=time.time)
    format: int = 1


class CheckpointIndex:
    """Reads and writes the index of one job. Every method may raise OSError, and none waits long for a disk."""

    def __init__(self, report_dir: str, job: str) -> None:
        self.job, self._report_dir = job, report_dir
        self._roots = list(dict.fromkeys([report_dir, remote.local_twin(report_dir)]))
        self._upload: Task[None] | None = None

    def entries(self, job: str = "") -> tuple[list[IndexEntry], str]:
        """Those of this job or, for ``*``, of all; and what went wrong if some could not be read."""
        attempts, failure = [], ""
        for root in self._roots:
            try:
                texts = remote.request(os.path.join(root, FOLDER), functools.partial(_read_entries, job or self.job))
            except OSError as error:
                texts, failure = [], f"{root} could not be read: {error}"
            for text in texts:
                with tolerating(ValueError, when="reading an entry of the index"):
                    attempts.append(decode(IndexEntry, text))
        return attempts, failure

    def write_entry(self, name: str, attempt: IndexEntry) -> None:
        del attempt.entries[:-_MOST_CHECKPOINTS]
        self._write(f"{name}.json", encode(attempt).encode())

    def write_states(self, name: str, states: dict[str, Any]) -> None:
        stream = io.BytesIO()
        torch.save(states, stream)
        self._write(f"{name}.pt", stream.getvalue())

    def read_states(self, name: str) -> dict[str, Any]:
        """Empty if there are none. Like a checkpoint loaded with ``weights_only``, they can hold no code."""
        for root in reversed(self._roots):
            with tolerating(Exception, when="reading a rank's states, which it may not have left"):
                data = remote.request(self._path(root, f"{name}.pt"), lambda files, path: files.cat_file(path))
                return dict(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
        return {}

    def download_folder(self) -> str:
        """A local place for a remote checkpoint, which goes with the index."""
        return self._path(self._roots[-1], "downloaded.ckpt")

    def remove(self) -> None:
        for root in reversed(self._roots):
            with tolerating(FileNotFoundError, when="removing the index, as another node may be doing"):
                remote.request(self._path(root, ""), lambda files, path: files.rm(path, recursive=True))
            with tolerating(OSError, when="removing folders that may not be empty"):
                os.rmdir(os.path.join(root, FOLDER))
                os.rmdir(root)

    def _write(self, name: str, data: bytes) -> None:
        def write_locally() -> None:
            with replacing(self._path(self._roots[-1], name)) as scratch:
                Path(scratch).write_bytes(data)

        within(TIMING.write, write_locally)
        if not remote.is_url(self._report_dir):
            return
        # A server that has stopped answering holds up one checkpoint, and not every one.
        if self._upload is None or self._upload.finished():
            self._upload = Task(lambda: remote.write_bytes(self._path(self._report_dir, name), data, math.inf), "index")
            self._upload.finished(wait=TIMING.write)
        if not self._upload.finished():
            raise TimeoutError("the server does not answer")
        self._upload.result()

    def _path(self, root: str, name: str) -> str:
        return os.path.join(root, FOLDER, self.job, name)


def _read_entries(job: str, files: Any, folder: str) -> list[bytes]:
    """Not by a glob, since the user's folder may have brackets in its name."""
    paths = files.find(folder if job == "*" else f"{folder}/{job}")
    return [files.cat_file(path) for path in paths if path.endswith(".json")]
