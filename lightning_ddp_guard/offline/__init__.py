"""Offline mode: switch trackers to their offline modes, silence vendors' telemetry, and spool Sentry's events.

``activation`` holds the process's ``Mode`` and drives the two halves, ``switches/`` and ``sentry/``. Nothing here
imports torch, and nothing here talks to another rank.

Every Python process that an offline job starts imports ``activation``, and ``sentry.routing`` if it uses Sentry. That
may be another installation of Python, without this package's dependencies, or a tool that runs for a tenth of a second,
which is about what wrapt takes to import. So those two modules, and all that they import, need only the standard
library and sentry-sdk: their records are named tuples, and they patch without wrapt and ``Patches``.
"""

import os
from collections.abc import Iterable
from typing import Literal

from lightning_ddp_guard._settings import disabled
from lightning_ddp_guard.offline import activation
from lightning_ddp_guard.offline.mode import OfflineRequest


def go_offline(
    offline: bool | Literal["auto"] = True,
    *,
    sentry: Literal["spool", "drop"] | None = None,
    keep_online: Iterable[str] | str | None = None,
    report_dir: str | os.PathLike[str] | None = None,
    spool_mb: float | None = None,
) -> None:
    """Stop this process, and those that it starts, from waiting for an internet that is not there.

    Call it before the script's other imports, since some libraries read their switches on import. It lasts as long as
    the process. A later call, or ``GuardedDDP(offline=...)``, keeps each option that it leaves out.

    Args:
        offline: ``True``; ``"auto"`` to take offline only the services that do not answer; ``False`` to do nothing.
        sentry: ``"spool"``, the default, keeps events for ``ddp-guard telemetry send``. ``"drop"`` discards them.
        keep_online: Hosts of Sentry and tracker servers that can be reached. A host covers its subdomains.
        report_dir: The spool is ``<report_dir>/telemetry``. The default is ``DDP_GUARD_REPORT_DIR``, or else
            ``./ddp_guard`` until a Trainer with ``GuardedDDP`` runs.
        spool_mb: The spool's cap in megabytes. The default is 100.

    """
    if not disabled():
        request = OfflineRequest.read(offline, sentry, keep_online, report_dir, spool_mb)
        if request.offline:
            activation.activate(request)
