"""Keeps wandb's runs offline, be they a ``WandbLogger``'s or the script's own, and finds them again for the upload.

wandb stops reading its variables once ``wandb.login`` or ``wandb.setup`` has run, and a ``mode`` argument beats them.
So ``wandb.init`` is wrapped, and is always given the mode as an argument.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning_ddp_guard.offline import hosts, links, summary
from lightning_ddp_guard.offline.mode import Mode
from lightning_ddp_guard.offline.probe import probe
from lightning_ddp_guard.offline.switches.services import WANDB_SERVER

_NEED_NO_SERVER = ("offline", "dryrun", "disabled")


def steer(wandb: Any, current: Callable[[], Mode | None]) -> None:
    """Start runs offline. One that asks for ``mode="online"`` gets it if its server answers, since it dies if not."""
    # The folder of runs, ./wandb, imports as an empty package where wandb is not installed.
    if (init := getattr(wandb, "init", None)) is None:
        return

    @functools.wraps(init)  # not wrapt, which a child process may lack
    def steered(*args: Any, **kwargs: Any) -> Any:
        if (mode := current()) and _is_switched(mode):
            kwargs["mode"] = _choose(kwargs.get("mode"), kwargs.get("settings"), mode)
        run = init(*args, **kwargs)
        if mode:
            link(mode, run)
        return run

    wandb.init = steered


def link(mode: Mode, run: Any = None) -> None:
    """Have the spool lead to the folder of that run, or of the current one, if it is offline."""
    run = run or getattr(sys.modules.get("wandb"), "run", None)
    if getattr(run, "offline", False) and not getattr(run, "disabled", False):
        links.lead_to(os.path.dirname(run.dir), mode)


def waiting(folders: Iterable[Path]) -> list[Path]:
    """The offline runs that have not been synced, among ``folders`` or where wandb would keep them there."""
    patterns = ("run-*.wandb", "offline-run-*/run-*.wandb", "wandb/offline-run-*/run-*.wandb")
    logs = {log.resolve() for folder in folders for pattern in patterns for log in folder.glob(pattern)}
    return sorted({log.parent for log in logs if not log.with_suffix(".wandb.synced").exists()})


def too_late(mode: Mode) -> list[str]:
    """Name the run that was started online before offline mode began, if there is one."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    online = not (getattr(run, "offline", True) or getattr(run, "disabled", True))
    return ["WANDB_MODE (a wandb run has already started)"] if online and _is_switched(mode) else []


def _is_switched(mode: Mode) -> bool:
    return "WANDB_MODE" in mode.ours and os.environ.get("WANDB_MODE") == "offline"


def _choose(asked: str | None, settings: object, mode: Mode) -> str:
    """The mode to give ``wandb.init``, which was called with ``mode=asked`` and these ``settings``."""
    # In wandb.Settings, "online" and the public server are defaults, and so no choice of the user's.
    if not asked and _setting(settings, "mode") != "online":
        asked = _setting(settings, "mode")
    server = hosts.origin(_setting(settings, "base_url"))
    if server in ("", WANDB_SERVER.public()):
        server = WANDB_SERVER.locate()
    if asked in _NEED_NO_SERVER or hosts.spared(server, mode.keep_online):
        return asked or "online"
    if not asked:
        return "offline"
    if mode.verdicts.get(server) is not False and probe({server: {}})[server]:
        return asked
    remedy = "The run is offline: upload it with wandb sync."
    summary.notify(f"wandb was given mode={asked!r}, but {server} does not answer. {remedy}")
    return "offline"


def _setting(settings: object, name: str) -> str:
    """One value of a ``wandb.Settings`` or of a dict, or an empty string."""
    value = settings.get(name) if isinstance(settings, Mapping) else getattr(settings, name, None)
    return value if isinstance(value, str) else ""
