"""What offline mode was asked to do, and what it does in this process.

Each call of ``go_offline`` and each ``GuardedDDP(offline=...)`` is an ``OfflineRequest``. They merge into the
process's one ``Mode``, which child processes inherit.
"""

import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from lightning_ddp_guard._errors import not_one_of
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.offline.hosts import parse_hosts, spared
from lightning_ddp_guard.records import Name
from lightning_ddp_guard.reporting.folder import report_dir

SPOOL_NAME = "telemetry"


class SentryPolicy(Name):
    """What becomes of the events for a Sentry server that is offline."""

    SPOOL = "spool"
    DROP = "drop"


class OfflineRequest(NamedTuple):
    """The arguments of one ``go_offline`` call, checked. None keeps what an earlier call chose."""

    offline: bool | Literal["auto"] = True
    sentry: str | None = None
    keep_online: tuple[str, ...] | None = None
    report_dir: str | None = None
    spool_bytes: int | None = None
    for_one_trainer: bool = False  # a strategy's report_dir does not bind the next Trainer

    @classmethod
    def read(
        cls, offline: object, sentry: object, keep_online: Iterable[str] | None, report_dir: object, spool_mb: object
    ) -> "OfflineRequest":
        """Check the arguments as the user gave them. Raises ValueError."""
        settings = Settings.read(offline=offline, report_dir=report_dir)
        hosts = None if keep_online is None else parse_hosts(keep_online)
        chosen = None if report_dir is None else settings.report_dir  # the variable is only a default
        return cls(settings.offline, _parse_policy(sentry), hosts, chosen, _parse_size(spool_mb))


class Mode(NamedTuple):
    """Offline mode as it stands in one process."""

    folder: str  # the spool, as an absolute path
    folder_chosen: bool = False  # by the user, so that a Trainer's default does not replace it
    announced: str = ""  # the first spool that the user was told of
    auto: bool = False
    sentry: str = SentryPolicy.SPOOL
    keep_online: tuple[str, ...] = ()
    spool_bytes: int = 100_000_000
    ours: tuple[str, ...] = ()  # the variables that offline mode set; any other is the user's
    host: str = ""  # where the verdicts below were reached: they hold for no other machine
    verdicts: Mapping[str, bool] = {}  # for each server that was probed, whether it answered

    def is_online(self, server: str) -> bool | None:
        """Whether the job may talk to ``server``, an origin. None if that depends on a probe that has not run."""
        if spared(server, self.keep_online):
            return True
        return self.verdicts.get(server) if self.auto else False


def spool_of(report_dir: str | None) -> str | None:
    """The spool under ``report_dir``, or None if that is unset or a URL, where an offline job may not get to write."""
    if not report_dir or "://" in report_dir:
        return None
    return os.path.abspath(os.path.expanduser(os.path.join(report_dir, SPOOL_NAME)))


def merge(earlier: Mode | None, request: OfflineRequest, default_report_dir: str | None) -> Mode:
    """The mode after ``request``. Once forced offline, a process does not go back to ``"auto"``."""
    mode = earlier or Mode(spool_of(default_report_dir) or os.path.join(report_dir(None), SPOOL_NAME), auto=True)
    if folder := spool_of(request.report_dir):
        mode = mode._replace(folder=folder, folder_chosen=not request.for_one_trainer)
    options = {"sentry": request.sentry, "keep_online": request.keep_online, "spool_bytes": request.spool_bytes}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    return mode._replace(auto=mode.auto and request.offline == "auto", **given)


def _parse_policy(value: object) -> SentryPolicy | None:
    try:
        return None if value is None else SentryPolicy(str(value).strip().lower())
    except ValueError:
        raise ValueError(not_one_of("value for sentry:", value, SentryPolicy)) from None


def _parse_size(megabytes: object) -> int | None:
    if megabytes is None:
        return None
    if isinstance(megabytes, bool) or not isinstance(megabytes, int | float) or not 0 < megabytes < math.inf:
        raise ValueError(f"spool_mb is {megabytes!r}. Valid: a number of megabytes above 0.")
    return math.ceil(megabytes * 1_000_000)
