"""Decide, for each envelope of each Sentry client, between the network, the spool and the bin."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning_ddp_guard.compat.sentry import connection
from lightning_ddp_guard.offline import envelopes
from lightning_ddp_guard.offline.hosts import origin, spared
from lightning_ddp_guard.offline.mode import Mode
from lightning_ddp_guard.offline.probe import probe
from lightning_ddp_guard.offline.spool import SpoolWriter
from lightning_ddp_guard.offline.summary import say, say_once_per_job, send_command


class Router:
    """It writes in the caller's thread: a DataLoader worker or a stopped rank exits without draining any queue."""

    def __init__(self, current: Callable[[], Mode | None]) -> None:
        self._current = current
        self._answers: dict[str, bool] = {}
        self._writers: dict[tuple[str, int], SpoolWriter] = {}
        self._has_failed = False

    def take(self, options: Mapping[str, Any], serialize: Callable[[], bytes]) -> bool:
        """Return False if the client should send the envelope itself. Never raises."""
        mode = self._current()
        try:
            if mode is None or self._is_online(options, mode):
                return False
            if mode.sentry == "spool":
                self._writer(mode).write(envelopes.addressed(envelopes.parse(serialize()), str(options["dsn"])))
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                say(f"warning: a Sentry event could not be spooled, and is lost: {error!r}")
        return True

    def _is_online(self, options: Mapping[str, Any], mode: Mode) -> bool:
        server = origin(str(options["dsn"]))
        if spared(server, mode.keep_online):
            return True
        if not mode.auto or server in mode.unreachable:
            return False
        if server not in mode.reachable and server not in self._answers:
            self._answers[server] = bool(probe({server: connection(options)}))
            if not self._answers[server] and mode.sentry == "spool":
                say_once_per_job(f"{server} does not answer. Upload its events later: {send_command(mode.folder)}")
        return server in mode.reachable or self._answers[server]

    def _writer(self, mode: Mode) -> SpoolWriter:
        key = (mode.folder, mode.spool_bytes)
        if key not in self._writers:
            self._writers[key] = SpoolWriter(*key)
        return self._writers[key]
