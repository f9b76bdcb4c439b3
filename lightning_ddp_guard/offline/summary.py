"""What offline mode tells the user: a table of what it switched, and later one line for each thing that changes."""

import os
import shlex
import textwrap
from collections.abc import Container, Iterable
from itertools import zip_longest

from lightning_ddp_guard.offline.mode import SentryPolicy
from lightning_ddp_guard.offline.switches.plan import SwitchPlan
from lightning_ddp_guard.offline.switches.services import SERVICES
from lightning_ddp_guard.records import align
from lightning_ddp_guard.reporting.terminal import say

REMEDY = "Call go_offline() at the top of the script, or start it with: ddp-guard offline -- COMMAND"
_SPOOL_UNKNOWN = "the command for Sentry's events follows, once the Trainer has said where its folder is"
_RANK_VARIABLES = ("LOCAL_RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "JSM_NAMESPACE_RANK")


def summarise(plan: SwitchPlan, installed: Container[str], running: Iterable[str] = ()) -> str:
    """The table of what ``plan`` did. ``running`` names the runs that had already started online.

    To stay short, it gives upload commands only for the libraries whose modules are ``installed``.
    """
    mode = plan.mode
    title, events, verdicts = "offline mode", "events", {}
    if mode.auto:
        title, events, verdicts = "offline mode (auto)", "events for a server that does not answer", dict(mode.verdicts)
    offline = [service for service in SERVICES if set(service.offline) & set(plan.switched)]
    uploads = [service.upload for service in offline if service.upload and service.module in installed]
    fate = "discarded"
    if mode.sentry == SentryPolicy.SPOOL:
        fate = f"spooled, up to {mode.spool_bytes / 1e6:g} MB"
        uploads.append(send_command(mode.folder) if mode.announced else _SPOOL_UNKNOWN)
    late = [*plan.late, *running]
    sections = {
        "switched": _wrap(plan.switched),
        "left as set": _wrap(plan.overridden),
        "no answer": _wrap(url for url in verdicts if not verdicts[url]),
        "still online": _wrap(dict.fromkeys([*mode.keep_online, *filter(verdicts.get, verdicts)])),
        "too late": [*_wrap(late), REMEDY] if late else [],
        "Sentry": [f"{events} are {fate}"],
        "upload later": uploads,
    }
    rows = [row for label, lines in sections.items() if lines for row in zip_longest([label], lines, fillvalue="")]
    return "\n  ".join([title, *align(rows)])


def send_command(folder: str) -> str:
    """The command that uploads the spool in ``folder``."""
    return f"ddp-guard telemetry send {shlex.quote(folder)}"


def notify(text: str) -> None:
    """Print on the caller's thread: Sentry flushes at exit, when no thread can be started."""
    say(f"ddp-guard: {text}", may_block=True)


def say_once_per_job(text: str) -> None:
    """Print on the first rank. The launcher's variables tell which that is, since no process group exists yet."""
    names = ("RANK",) if "RANK" in os.environ else _RANK_VARIABLES
    if all(os.environ.get(name, "0") in ("0", "-1", "") for name in names):
        notify(text)


def _wrap(parts: Iterable[object]) -> list[str]:
    return textwrap.wrap(", ".join(map(str, parts)), 100, break_long_words=False, break_on_hyphens=False)
