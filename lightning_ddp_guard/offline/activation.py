"""Switch this process offline, and keep it so. The one module of offline mode that holds the ``Mode``.

Switching means setting variables now, and watching imports from now on: sentry_sdk and wandb are patched when the
script imports them, and under ``"auto"`` a tracker's server is probed just before the tracker reads its variable.
Nothing is ever undone. Any thread may call ``current``, since the mode is immutable and is replaced whole.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lightning_ddp_guard._errors import log
from lightning_ddp_guard._imports import Action, ImportWatch
from lightning_ddp_guard._settings import disabled
from lightning_ddp_guard.compat import sentry
from lightning_ddp_guard.offline import children, hints, hosts, summary
from lightning_ddp_guard.offline.mode import Mode, OfflineRequest, SentryPolicy, merge, spool_of
from lightning_ddp_guard.offline.probe import probe
from lightning_ddp_guard.offline.switches import loaded, wandb_runs
from lightning_ddp_guard.offline.switches.plan import SwitchPlan, needs_verdict, plan
from lightning_ddp_guard.offline.switches.services import SERVICES, SWITCHES
from lightning_ddp_guard.reporting import notify

_mode: Mode | None = None
_watch = ImportWatch()


def current() -> Mode | None:
    """The mode of this process, or None if it is not in offline mode."""
    return _mode


def activate(request: OfflineRequest) -> None:
    """Set the switches, route Sentry, and print the summary unless this process or its parent already has."""
    earlier = _mode or children.inherited()
    asked = merge(earlier, request, os.environ.get("DDP_GUARD_REPORT_DIR", "").strip())
    awaits_trainer = request.for_one_trainer and request.report_dir is None and not asked.folder_chosen
    outcome = _enter(asked if awaits_trainer else asked._replace(announced=asked.announced or asked.folder))
    if earlier is None or asked._replace(folder=earlier.folder, folder_chosen=earlier.folder_chosen) != earlier:
        modules = [service.module for service in SERVICES]
        installed = [name for name in modules if name in sys.modules or importlib.util.find_spec(name)]
        summary.say_once_per_job(summary.summarise(outcome, installed, wandb_runs.too_late(outcome.mode)))
    else:
        _say_if_moved(earlier, outcome.mode)


def resume() -> None:
    """Take up the parent's mode, in silence."""
    if not disabled() and (mode := children.inherited()):
        _enter(mode)


def follow(report_dir: str, *, chosen: bool) -> None:
    """Spool under a Trainer's ``report_dir`` from now on, unless that is only a default and the user chose another."""
    earlier, folder = _mode, spool_of(report_dir)
    if earlier is None:
        return
    if not folder or (earlier.folder_chosen and not chosen):
        folder = earlier.folder
    mode = earlier._replace(folder=folder, announced=earlier.announced or folder)
    _adopt(mode)
    _say_if_moved(earlier, mode)
    wandb_runs.link(mode)


def _enter(mode: Mode) -> SwitchPlan:
    outcome = _set_switches(mode)
    if _watch not in sys.meta_path:
        sys.meta_path.insert(0, _watch)
        children.cover_multiprocessing(resume)
        hints.explain_at_exit()
        _watch.after(sentry.TRANSPORT_MODULE, _harmless(_route_sentry))
        _watch.after("wandb", _harmless(lambda wandb: wandb_runs.steer(wandb, _reconsider)))
        for service in SERVICES:
            if service.offline and service.import_is_use:
                _watch.before(service.module, _harmless(lambda _: _reconsider()))
    return outcome


def _set_switches(mode: Mode) -> SwitchPlan:
    """Bring the environment in line with ``mode``, after probing the servers that have no verdict yet."""
    if mode.host != (host := os.uname().nodename):
        mode = mode._replace(host=host, verdicts={})
    if mode.auto:
        mode = mode._replace(verdicts={**mode.verdicts, **_new_verdicts(mode)})
    outcome = plan(mode, os.environ, {service.module: service.server.locate() for service in SERVICES})
    for name in outcome.released:
        del os.environ[name]
        loaded.turn(SWITCHES[name], on=False)
    # Also those that the script has set itself, which it may have done after the import.
    reasons = {switch.variable: loaded.turn(switch, on=True) for switch in outcome.switched}
    late = tuple(f"{name} ({reason})" for name, reason in reasons.items() if reason and name not in os.environ)
    os.environ.update(outcome.variables)
    _adopt(outcome.mode)
    return outcome._replace(late=late)


def _adopt(mode: Mode) -> None:
    global _mode
    _mode = mode
    notify.may_reach = mode.is_online
    children.export(mode)


def _new_verdicts(mode: Mode) -> dict[str, bool]:
    """Probe the servers that the job uses and that have no verdict: trackers', and the global Sentry client's."""
    used = [service for service in SERVICES if needs_verdict(service, mode, os.environ, sys.modules)]
    targets: dict[str, Any] = {service.server.locate(): {} for service in used}
    if (client := sentry.global_options()) is not None:
        targets[hosts.origin(str(client["dsn"]))] = client
    return probe({url: options for url, options in targets.items() if url and mode.is_online(url) is None})


def _reconsider() -> Mode | None:
    """Under "auto", judge the servers that the script has come to use since the last look. Returns the mode."""
    earlier = _mode
    if earlier and earlier.auto:
        added = _set_switches(earlier).variables.keys() - earlier.ours
        for service in SERVICES:
            if switched := ", ".join(str(switch) for switch in service.offline if switch.variable in added):
                upload = f" Upload later: {service.upload}" if service.upload else ""
                summary.say_once_per_job(f"{service.server.locate()} does not answer, so {switched}.{upload}")
    return _mode


def _route_sentry(transports: ModuleType) -> None:
    from lightning_ddp_guard.offline.sentry.routing import Router  # it imports sentry_sdk

    sentry.divert(transports, Router(current).take)


def _say_if_moved(earlier: Mode, mode: Mode) -> None:
    has_moved = mode.folder != earlier.folder
    if (has_moved or mode.announced != earlier.announced) and mode.sentry == SentryPolicy.SPOOL:
        stay = f" Earlier ones stay in {earlier.folder}." if has_moved and os.path.isdir(earlier.folder) else ""
        command = summary.send_command(mode.folder)
        summary.say_once_per_job(f"Sentry's events now go to the job's folder.{stay} Upload later: {command}")


def _harmless(action: Callable[[ModuleType], object]) -> Action:
    """A release of a library that offline mode does not understand must still import, so its error is a warning."""

    def run(module: ModuleType) -> None:
        try:
            action(module)
        except Exception as error:
            log.debug("Offline mode does not cover %s", module.__name__, exc_info=True)
            summary.notify(f"warning: offline mode does not cover {module.__name__}: {error!r}")

    return run
