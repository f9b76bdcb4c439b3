"""Keeps ``status-<node>.json`` fresh for ``ddp-guard status``, and removes it at a healthy end."""

import os
import time
from pathlib import Path

from lightning_ddp_guard._deadlines import TIMING, NoThread, Task, within
from lightning_ddp_guard._errors import log, tolerating
from lightning_ddp_guard.monitor.node import Liveness, Node
from lightning_ddp_guard.monitor.watchdog.states import States
from lightning_ddp_guard.records import Snapshot, encode
from lightning_ddp_guard.records.redaction import redact_json
from lightning_ddp_guard.reporting import remote
from lightning_ddp_guard.reporting.folder import STATUS_FILE, write_record
from lightning_ddp_guard.reporting.terminal import say


class Snapshots:
    """Writes the node's status file.

    The node leader's watchdog calls ``refresh``, and the main thread ``close`` once the watchdog has ended.

    The disk may be slow or dead, so each write runs on a thread of its own, one at a time.
    """

    def __init__(self, node: Node, liveness: Liveness, states: States, report_dir: str) -> None:
        self._node, self._liveness, self._states, self._report_dir = node, liveness, states, report_dir
        self._path = os.path.join(report_dir, node.run, STATUS_FILE.format(node=node.index))
        self._period = max(TIMING.snapshot, node.count / 16)  # a shared disk gets at most 16 writes a second
        if remote.is_url(report_dir):
            self._period = max(self._period, TIMING.remote_snapshot)
        self._due = TIMING.snapshot / 2 + node.index / 16
        self._writer: Task[None] | None = None
        self._made_report_dir = False

    def refresh(self) -> None:
        if self._liveness.now < self._due or (self._writer and not self._writer.finished()):
            return
        period = self._period * (TIMING.idle_look / TIMING.snapshot if self._liveness.is_idle() else 1)
        self._due = self._liveness.now + period
        _, states = self._states.align(self._states.in_full(calls=4))
        snapshot = Snapshot(self._node.run, self._node.world_size, time.time(), period, tuple(states))
        with tolerating(NoThread, when="writing a snapshot"):
            self._writer = Task(lambda: self._write(snapshot), "snapshot")

    def close(self, keep: bool) -> None:
        if self._writer is None:
            return
        self._writer.finished(wait=TIMING.tidy)
        if not keep:
            with tolerating(OSError, when="removing the run's folder, which may not be empty"):
                within(TIMING.tidy, self._remove)

    def _write(self, snapshot: Snapshot) -> None:
        try:
            if remote.is_url(self._path):
                remote.write_bytes(self._path, redact_json(encode(snapshot)).encode())
                return
            self._made_report_dir |= not os.path.exists(self._report_dir)
            write_record(self._path, snapshot)
        except (OSError, ValueError) as error:
            log.debug("A snapshot could not be written", exc_info=True)
            just_removed = isinstance(error, FileNotFoundError)  # a node that has finished took the empty folder away
            if not just_removed and not self._node.warned_of_disk and self._node.me.rank == 0:
                self._node.warned_of_disk = True
                say(f"ddp-guard: warning: cannot write to report_dir {self._report_dir}: {error}. The job goes on.")

    def _remove(self) -> None:
        if remote.is_url(self._path):
            remote.request(self._path, lambda files, path: files.rm_file(path), TIMING.tidy)
            return
        Path(self._path).unlink(missing_ok=True)
        os.rmdir(os.path.dirname(self._path))
        if self._made_report_dir:
            os.rmdir(self._report_dir)
