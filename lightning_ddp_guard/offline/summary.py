"""What offline mode tells the user."""

import contextlib
import os
import shlex
import sys
import textwrap
from collections.abc import Container, Sequence

from lightning_ddp_guard.offline.mode import Mode
from lightning_ddp_guard.offline.plan import Step
from lightning_ddp_guard.records.wording import printable

REMEDY = "Call go_offline() at the top of the script, or start it with: ddp-guard offline -- COMMAND"
_RANK_VARIABLES = ("LOCAL_RANK", "NODE_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "JSM_NAMESPACE_RANK")


def summarise(mode: Mode, steps: Sequence[Step], installed: Container[str], running: Sequence[str] = ()) -> str:
    """To stay short, the summary gives upload commands only for libraries that are ``installed``."""
    shown = [step for step in steps if step.service.module in installed]
    switched = [f"{switch.variable}={switch.value}" for step in steps for switch in step.switched]
    late = [f"{switch.variable} ({switch.read_on_import_of} is already imported)" for s in steps for switch in s.late]
    late += running
    online = dict.fromkeys([*mode.keep_online, *(mode.reachable if mode.auto else ())])
    uploads = [step.service.upload for step in shown if step.service.upload and _is_offline(step)]
    rows = {
        "switched": _wrap(switched),
        "left as set": _wrap([f"{name}={value}" for step in steps for name, value in step.users]),
        "no answer": _wrap(mode.unreachable if mode.auto else ()),
        "still online": _wrap(list(online)),
        "too late": [*_wrap(late), REMEDY] if late else [],
        "Sentry": [_sentry(mode)],
        "upload later": uploads + ([send_command(mode.folder)] if mode.sentry == "spool" else []),
    }
    lines = [f"  {'' if n else label:<14}{line}" for label, texts in rows.items() for n, line in enumerate(texts)]
    return "\n".join([f"offline mode{' (auto)' if mode.auto else ''}", *lines])


def send_command(folder: str) -> str:
    return f"ddp-guard telemetry send {shlex.quote(folder)}"


def say(text: str) -> None:
    """Print to standard error, and not through logging, which Sentry turns into more events."""
    with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):
        sys.stderr.write(f"ddp-guard: {printable(text)}\n")
        sys.stderr.flush()


def say_once_per_job(text: str) -> None:
    """Print on the first rank. The launcher's variables tell which that is, since no process group exists yet."""
    names = ("RANK",) if "RANK" in os.environ else _RANK_VARIABLES
    if all(os.environ.get(name, "0") in ("0", "-1", "") for name in names):
        say(text)


def _is_offline(step: Step) -> bool:
    return any(switch in step.switched for switch in step.service.offline)


def _sentry(mode: Mode) -> str:
    which = "events for a server that does not answer" if mode.auto else "events"
    if mode.sentry == "drop":
        return f"{which} are discarded"
    return f"{which} are spooled, up to {mode.spool_bytes / 1e6:g} MB"


def _wrap(parts: Sequence[str]) -> list[str]:
    return textwrap.wrap(", ".join(parts), 100, break_long_words=False, break_on_hyphens=False)
