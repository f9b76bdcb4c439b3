"""Switch this process offline, and keep it so. The one module of offline mode that holds state."""

import dataclasses
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from types import ModuleType

from lightning_ddp_guard._imports import Action, ImportWatch
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard._settings import disabled
from lightning_ddp_guard.compat import sentry
from lightning_ddp_guard.offline import children, wandb_runs
from lightning_ddp_guard.offline.hosts import origin, spared
from lightning_ddp_guard.offline.mode import Mode, Request, merge, spool_of
from lightning_ddp_guard.offline.plan import Plan, in_use, plan
from lightning_ddp_guard.offline.probe import probe
from lightning_ddp_guard.offline.servers import locate
from lightning_ddp_guard.offline.services import SERVICES, Service
from lightning_ddp_guard.offline.summary import say, say_once_per_job, send_command, summarise

_mode: Mode | None = None
_patches = Patches()  # never undone: offline mode lasts as long as the process
_watch = ImportWatch()


def current() -> Mode | None:
    """The mode of this process, or None if it is not in offline mode."""
    return _mode


def activate(request: Request) -> None:
    """Set the switches, route Sentry, and print the summary unless this process or its parent already has."""
    earlier = _mode or children.inherited()
    mode = merge(earlier, request, os.path.expanduser(os.environ.get("DDP_GUARD_REPORT_DIR", "").strip()))
    outcome = _enter(mode)
    assert _mode is not None
    if (
        earlier is None
        or dataclasses.replace(mode, folder=earlier.folder, folder_chosen=earlier.folder_chosen) != earlier
    ):
        installed = {service.module for service in SERVICES if _is_installed(service.module)}
        say_once_per_job(summarise(_mode, outcome.steps, installed, wandb_runs.too_late(_mode)))
    elif mode.folder != earlier.folder:
        _say_moved(earlier.folder, mode)


def resume() -> None:
    """Take up the parent's mode, in silence."""
    if not disabled() and (mode := children.inherited()):
        _enter(mode)


def follow(report_dir: str, *, chosen: bool) -> None:
    """Spool under a Trainer's ``report_dir`` from now on, unless that is only a default and the user chose another."""
    earlier, folder = _mode, spool_of(report_dir)
    if earlier and folder and folder != earlier.folder and (chosen or not earlier.folder_chosen):
        mode = dataclasses.replace(earlier, folder=folder)
        _adopt(mode)
        _say_moved(earlier.folder, mode)


def _enter(mode: Mode) -> Plan:
    outcome = _settle(mode)
    if _watch not in sys.meta_path:
        sys.meta_path.insert(0, _watch)
        children.cover_multiprocessing(_patches, resume)
        _watch.after(sentry.TRANSPORT_MODULE, _harmless(_route_sentry))
        _watch.after("wandb", _harmless(lambda wandb: wandb_runs.steer(_patches, wandb, _reconsider)))
        for service in SERVICES:
            if service.offline and service.import_is_use:
                _watch.before(service.module, _harmless(lambda _: _reconsider()))
    return outcome


def _settle(mode: Mode) -> Plan:
    """Bring the environment in line with ``mode``, after probing the servers that have no verdict yet."""
    if mode.host != (host := os.uname().nodename):
        mode = dataclasses.replace(mode, host=host, reachable=(), unreachable=())
    servers = {service.name: locate(service.server) for service in SERVICES}
    if mode.auto:
        used = [servers[service.name] for service in SERVICES if _awaits_verdict(service, mode)]
        mode = _with_verdicts(mode, used)
    outcome = plan(mode, os.environ, sys.modules, servers)
    for name in outcome.released:
        del os.environ[name]
    os.environ.update(outcome.variables)
    _adopt(dataclasses.replace(mode, ours=tuple(outcome.variables)))
    return outcome


def _adopt(mode: Mode) -> None:
    global _mode
    _mode = mode
    children.bequeath(mode)


def _awaits_verdict(service: Service, mode: Mode) -> bool:
    undecided = any(switch.variable not in os.environ or switch.variable in mode.ours for switch in service.offline)
    return undecided and in_use(service, os.environ, sys.modules)


def _with_verdicts(mode: Mode, servers: Iterable[str]) -> Mode:
    targets = {server: sentry.Connection() for server in servers}
    if (options := sentry.global_options()) is not None:
        targets[origin(str(options["dsn"]))] = sentry.connection(options)
    known = ("", *mode.reachable, *mode.unreachable)
    targets = {url: way for url, way in targets.items() if url not in known and not spared(url, mode.keep_online)}
    if not targets:
        return mode
    answered = probe(targets)
    return dataclasses.replace(
        mode,
        reachable=(*mode.reachable, *(url for url in targets if url in answered)),
        unreachable=(*mode.unreachable, *(url for url in targets if url not in answered)),
    )


def _reconsider() -> Mode | None:
    """Under "auto", judge the servers that the script has come to use since the last look."""
    earlier = _mode
    if earlier and earlier.auto:
        for step in _settle(earlier).steps:
            new = [s for s in step.service.offline if _mode and s.variable in {*_mode.ours} - {*earlier.ours}]
            if new:
                switched = ", ".join(f"{switch.variable}={switch.value}" for switch in new)
                upload = f" Upload later: {step.service.upload}" if step.service.upload else ""
                say_once_per_job(f"{locate(step.service.server)} does not answer, so {switched}.{upload}")
    return _mode


def _route_sentry(transports: ModuleType) -> None:
    from lightning_ddp_guard.offline.routing import Router

    sentry.divert(_patches, transports, Router(current).take)


def _say_moved(before: str, mode: Mode) -> None:
    if mode.sentry == "spool":
        stay = f" Earlier ones stay in {before}." if os.path.isdir(before) else ""
        say_once_per_job(f"Sentry's events now go to the job's folder.{stay} Upload later: {send_command(mode.folder)}")


def _is_installed(module: str) -> bool:
    return module in sys.modules or importlib.util.find_spec(module) is not None


def _harmless(action: Callable[[ModuleType], object]) -> Action:
    """A release of a library that offline mode does not understand must still import."""

    def run(module: ModuleType) -> None:
        try:
            action(module)
        except Exception as error:
            say(f"warning: offline mode does not cover {module.__name__}: {error!r}")

    return run
