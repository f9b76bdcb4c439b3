"""What offline mode was asked to do, and the record of it that child processes inherit."""

import dataclasses
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from lightning_ddp_guard._errors import not_one_of
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.offline.hosts import parse_hosts

SPOOL_NAME = "telemetry"
_SENTRY_CHOICES = ("spool", "drop")


@dataclass(frozen=True)
class Request:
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
    ) -> "Request":
        settings = Settings.read(offline=offline, report_dir=report_dir)
        choice = None if sentry is None else str(sentry).strip().lower()
        if choice is not None and choice not in _SENTRY_CHOICES:
            raise ValueError(not_one_of("value for sentry:", sentry, _SENTRY_CHOICES))
        hosts = None if keep_online is None else parse_hosts(keep_online)
        return cls(
            settings.offline, choice, hosts, None if report_dir is None else settings.report_dir, _size(spool_mb)
        )


@dataclass(frozen=True)
class Mode:
    """Offline mode as it stands in one process."""

    folder: str  # the spool, as an absolute path
    folder_chosen: bool = False  # by the user, so that a Trainer's default does not replace it
    auto: bool = False
    sentry: str = "spool"
    keep_online: tuple[str, ...] = ()
    spool_bytes: int = 100_000_000
    ours: tuple[str, ...] = ()  # the variables that offline mode set; any other is the user's
    host: str = ""  # where the verdicts below were reached: they hold for no other machine
    reachable: tuple[str, ...] = ()
    unreachable: tuple[str, ...] = ()


def spool_of(report_dir: str) -> str | None:
    """The spool under ``report_dir``, or None if that is a URL: an offline job cannot count on writing there."""
    return None if "://" in report_dir else os.path.abspath(os.path.join(report_dir, SPOOL_NAME))


def merge(earlier: Mode | None, request: Request, default_report_dir: str | None) -> Mode:
    """The mode after ``request``. Once forced offline, a process does not go back to ``"auto"``."""
    default = spool_of(default_report_dir) if default_report_dir else None
    mode = earlier or Mode(default or os.path.abspath(os.path.join("ddp_guard", SPOOL_NAME)), auto=True)
    folder = spool_of(request.report_dir) if request.report_dir else None
    return dataclasses.replace(
        mode,
        folder=folder or mode.folder,
        folder_chosen=mode.folder_chosen if folder is None else not request.for_one_trainer,
        auto=mode.auto and request.offline == "auto",
        sentry=request.sentry or mode.sentry,
        keep_online=mode.keep_online if request.keep_online is None else request.keep_online,
        spool_bytes=request.spool_bytes or mode.spool_bytes,
    )


def _size(megabytes: object) -> int | None:
    if megabytes is None:
        return None
    if isinstance(megabytes, bool) or not isinstance(megabytes, int | float) or not 0 < megabytes < math.inf:
        raise ValueError(f"spool_mb is {megabytes!r}. Valid: a number of megabytes above 0.")
    return math.ceil(megabytes * 1_000_000)
