"""Decide, for each envelope of each Sentry client, whether it is sent, spooled or discarded."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from sentry_sdk.envelope import Envelope

from lightning_ddp_guard._errors import log
from lightning_ddp_guard.offline import hosts, links, summary
from lightning_ddp_guard.offline.mode import Mode, SentryPolicy
from lightning_ddp_guard.offline.probe import probe
from lightning_ddp_guard.offline.sentry.spool import SpoolWriter


class Router:
    """One for each process. Any thread that captures an event calls ``take``, and none waits for another.

    It writes in the caller's thread: a DataLoader worker or a stopped rank exits without draining any queue.
    """

    def __init__(self, current: Callable[[], Mode | None]) -> None:
        self._current = current
        self._verdicts: dict[str, bool] = {}  # not in the mode, since changing that writes to the environment
        self._writer = functools.cache(SpoolWriter)
        self._has_failed = False

    def take(self, options: Mapping[str, Any], envelope: Envelope) -> bool:
        """Return False if the client, whose ``options`` these are, should send the envelope itself. Never raises."""
        try:
            mode, event = self._current(), envelope.get_event() or {}
            # Sentry can be set to make events of DEBUG records. Ours are logged from in here, and would never end.
            if (event.get("logger"), event.get("level")) == (log.name, "debug"):
                return True
            if mode is None or self._is_online(options, mode):
                return False
            if mode.sentry == SentryPolicy.SPOOL:
                # A stale sent_at would make the server shift the event's times, as it does for a wrong clock.
                stored = Envelope({**envelope.headers, "dsn": str(options["dsn"])}, envelope.items)
                stored.headers.pop("sent_at", None)
                self._writer(mode.folder, mode.spool_bytes).write(stored)
                links.lead_to(mode.folder, mode)
        except Exception as error:
            log.debug("A Sentry event could not be spooled", exc_info=True)
            if not self._has_failed:
                self._has_failed = True
                summary.notify(f"warning: a Sentry event could not be spooled, and is lost: {error!r}")
        return True

    def _is_online(self, options: Mapping[str, Any], mode: Mode) -> bool:
        server = hosts.origin(str(options["dsn"]))
        if (verdict := mode.is_online(server)) is not None:
            return verdict
        if server not in self._verdicts:
            self._verdicts |= probe({server: options})
            if not self._verdicts[server] and mode.sentry == SentryPolicy.SPOOL:
                command = summary.send_command(mode.folder)
                summary.say_once_per_job(f"{server} does not answer. Upload its events later: {command}")
        return self._verdicts[server]
