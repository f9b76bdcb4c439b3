"""The two ways in which a wandb run slips past ``WANDB_MODE``, be it a ``WandbLogger``'s or the script's own.

wandb stops reading its variables once ``wandb.login`` or ``wandb.setup`` has run, and a ``mode`` argument beats them.
So ``wandb.init`` is wrapped, and is always given the mode as an argument.
"""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from lightning_ddp_guard.offline import hosts, summary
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
        return init(*args, **kwargs)

    wandb.init = steered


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
    if server in ("", WANDB_SERVER.default):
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
