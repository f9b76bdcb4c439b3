"""The guard that is running in this process: starting it, ending it, and what the rest of the package may ask of it."""

import atexit
import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator

import torch.distributed as dist
from msgspec import convert

from lightning_ddp_guard._errors import GuardError, GuardWarning
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat.torch import c10d
from lightning_ddp_guard.diagnosis.rules.absence import never_met
from lightning_ddp_guard.monitor import crash, meeting, parting
from lightning_ddp_guard.monitor.callsites import Callsites
from lightning_ddp_guard.monitor.ending import Outlets, Stop
from lightning_ddp_guard.monitor.intercept import Interceptor
from lightning_ddp_guard.monitor.session import Session
from lightning_ddp_guard.monitor.team import Team
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.records.state import Call
from lightning_ddp_guard.reporting import publishing as report


class _Process:
    session: Session | None = None
    interceptor: Interceptor | None = None
    team: Team | None = None
    group: Callable[[], object] | None = None  # a weak reference to the process group that `team` is of
    exit_hook = False


def current() -> Session | None:
    """The session, if the caller is on its thread."""
    session = _Process.session
    return session if session is not None and session.thread == threading.get_ident() else None


def start(
    settings: Settings, default_limit: float, outlets: Outlets, callsites: Callsites, stage: str
) -> Session | None:
    """Guard the default process group. Returns None where a guard runs already, or none can: the job goes on."""
    if _Process.session is not None:
        return None
    world = dist.group.WORLD if dist.is_initialized() else None
    try:
        counter = c10d.counter(world) if world is not None else int
        team = _team(world, settings.limit("startup") or default_limit)
    except meeting.Absent as absent:
        incident = never_met(absent.ranks)
        raise GuardError(report.publish(incident, outlets.report_dir, write=bool(absent.ranks))) from None
    except (OSError, RuntimeError, AttributeError) as error:
        warnings.warn(f"ddp-guard cannot run here, and the job goes on unguarded: {error}", GuardWarning, stacklevel=2)
        return None
    if (stop := team.note("stop")) is not None:
        raise GuardError(convert(stop, Stop).incident)

    _Process.session = session = Session(team, counter, settings, default_limit, outlets, callsites)
    session.cleanup.callback(_retire)
    session.cleanup.enter_context(crash.recording(team.me.journal))
    if world is not None:
        _Process.interceptor = Interceptor(session.recorder, world)
        _Process.interceptor.install(session.patches)
    session.open(stage)
    return session


def _team(world: dist.ProcessGroup | None, patience: float) -> Team:
    if world is None or world.size() == 1:
        return meeting.alone()
    if _Process.team is None or _Process.group is None or _Process.group() is not world:
        _Process.team = team = meeting.meet(c10d.default_store(), world.rank(), world.size(), patience)
        # The guard's connections must not keep the store, and with it the port, once the user destroys the group.
        _Process.group = weakref.ref(world, team.hang_up)
        if not _Process.exit_hook:
            _Process.exit_hook = True
            atexit.register(_at_exit)
    return _Process.team


def _retire() -> None:
    if _Process.interceptor is not None:
        _Process.interceptor.retire()
    _Process.session = _Process.interceptor = None


def _at_exit() -> None:
    if _Process.team is not None:
        parting.at_exit(_Process.team)


def _forget_in_child() -> None:
    """A DataLoader worker is no rank. Nor may it keep the line open that tells the other nodes of this rank's death."""
    if _Process.team is not None and _Process.team.wire is not None:
        _Process.team.wire.close_line()
    if _Process.session is not None:
        _Process.session.patches.undo()
    _retire()
    _Process.team = None


os.register_at_fork(after_in_child=_forget_in_child)


@contextlib.contextmanager
def named(name: str) -> Iterator[None]:
    """Give the collectives in the block a name that the gate compares. It does nothing where no guard runs."""
    session = current()
    if session is None:
        yield
        return
    before, session.recorder.name = session.recorder.name, name
    try:
        yield
    finally:
        session.recorder.name = before


def observe(observer: Callable[[Call], None] | None) -> None:
    """Tell ``observer`` of each collective made from Python outside ``named``, until the Trainer call ends."""
    if session := current():
        session.recorder.observer = observer


def halt(incident: Incident) -> None:
    """Stop the job and raise GuardError. Every rank calls this with the same incident. Returns if no guard runs."""
    if session := current():
        session.halt(incident)
