"""Keeps ``status-<node>.json`` fresh for ``ddp-guard status``, and removes it at a healthy end."""

import contextlib
import os
import threading
import time

from lightning_ddp_guard._deadlines import within
from lightning_ddp_guard.monitor.observer import Observer
from lightning_ddp_guard.monitor.team import Team
from lightning_ddp_guard.records.incident import Snapshot
from lightning_ddp_guard.reporting.folder import STATUS_FILE, write_record
from lightning_ddp_guard.reporting.terminal import say


class Snapshots:
    def __init__(self, team: Team, observer: Observer, report_dir: str) -> None:
        self._team, self._observer, self._report_dir = team, observer, report_dir
        self._path = os.path.join(report_dir, team.run, STATUS_FILE.format(node=team.node))
        self._period = max(1.0, team.nodes / 16)  # a shared disk gets at most 16 writes a second
        self._due = 0.5 + team.node / 16
        self._writer: threading.Thread | None = None
        self._made_report_dir = False

    def refresh(self) -> None:
        """Called on every tick. The disk may be slow or dead, so the write runs aside, one at a time."""
        now = self._observer.clock.now
        if now < self._due or (self._writer and self._writer.is_alive()):
            return
        period = self._period * (5 if self._observer.is_idle() else 1)
        self._due = now + period
        _, states = self._observer.align(self._observer.sightings(calls=4))
        snapshot = Snapshot(self._team.run, self._team.world_size, time.time(), period, tuple(states))
        self._writer = threading.Thread(target=self._write, args=(snapshot,), name="ddp-guard-status", daemon=True)
        self._writer.start()

    def close(self, keep: bool) -> None:
        if self._writer is not None:
            self._writer.join(2.0)
            if not keep:
                with contextlib.suppress(OSError):
                    within(2.0, self._remove)

    def _write(self, snapshot: Snapshot) -> None:
        try:
            self._made_report_dir |= not os.path.exists(self._report_dir)
            write_record(self._path, snapshot)
        except FileNotFoundError:
            pass  # a node that has finished took the empty folder away just now
        except OSError as error:
            if not self._team.warned_of_disk and self._team.me.rank == 0:
                self._team.warned_of_disk = True
                say(f"ddp-guard: warning: cannot write to report_dir {self._report_dir}: {error}. The job goes on.")

    def _remove(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path)
        os.rmdir(os.path.dirname(self._path))
        if self._made_report_dir:
            os.rmdir(self._report_dir)
