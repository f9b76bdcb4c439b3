"""The two ways in which a wandb run slips past ``WANDB_MODE``, be it a ``WandbLogger``'s or the script's own.

wandb stops reading its variables once ``wandb.login`` or ``wandb.setup`` has run, and a ``mode`` argument beats them.
"""

import functools
import os
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.sentry import Connection
from lightning_ddp_guard.offline.hosts import origin, spared
from lightning_ddp_guard.offline.mode import Mode
from lightning_ddp_guard.offline.probe import probe
from lightning_ddp_guard.offline.servers import locate
from lightning_ddp_guard.offline.services import SERVICES
from lightning_ddp_guard.offline.summary import say

_WANDB = next(service for service in SERVICES if service.module == "wandb")
_NEED_NO_SERVER = ("offline", "dryrun", "disabled")


def steer(patches: Patches, wandb: ModuleType, current: Callable[[], Mode | None]) -> None:
    """Start runs offline. One that asks for ``mode="online"`` gets it if its server answers, since it dies if not."""

    def wrapper(init: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(init)
        def steered(*args: Any, **kwargs: Any) -> Any:
            mode = current()
            if mode and _is_switched(mode):
                kwargs["mode"] = _choose(kwargs.get("mode"), kwargs.get("settings"), mode)
            return init(*args, **kwargs)

        return steered

    if hasattr(wandb, "init"):  # the folder of runs, ./wandb, imports as an empty package where wandb is not installed
        patches.replace(wandb, "init", wrapper)


def too_late(mode: Mode) -> list[str]:
    """Name the run that was started online before offline mode began, if there is one."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    online = run is not None and not (getattr(run, "offline", True) or getattr(run, "disabled", True))
    return ["WANDB_MODE (a wandb run has already started)"] if online and _is_switched(mode) else []


def _is_switched(mode: Mode) -> bool:
    return "WANDB_MODE" in mode.ours and os.environ.get("WANDB_MODE") == "offline"


def _choose(asked: str | None, settings: object, mode: Mode) -> str:
    in_settings = _setting(settings, "mode")
    asked = asked or (None if in_settings == "online" else in_settings)  # "online" is the default of wandb.Settings
    named = origin(_setting(settings, "base_url") or "")
    server = named if named not in ("", _WANDB.server.default) else locate(_WANDB.server)
    if asked in _NEED_NO_SERVER or spared(server, mode.keep_online):
        return asked or "online"
    if asked is None:
        return "offline"
    if server not in mode.unreachable and probe({server: Connection()}):
        return asked
    say(f"wandb was given mode={asked!r}, but {server} does not answer. The run is offline: upload it with wandb sync.")
    return "offline"


def _setting(settings: object, name: str) -> str | None:
    value = settings.get(name) if isinstance(settings, Mapping) else getattr(settings, name, None)
    return value if isinstance(value, str) else None
