"""The guard under Ray Train. It needs the extra ``[ray]``.

Ray makes the process group before the training function runs. So the start-up checks and ``port_range`` belong to
``GuardedTorchConfig``, which serves any training function, and the rest of the guard to ``GuardedRayDDP``.
"""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

try:
    import ray
    from ray.train.lightning import RayDDPStrategy
    from ray.train.torch import TorchConfig
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install the extra: lightning-ddp-guard[ray]", name=error.name) from error

from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard._settings import Settings, disabled
from lightning_ddp_guard.compat.ray_train import RAY_STARTUP, starting_with
from lightning_ddp_guard.preflight.checks import gpus
from lightning_ddp_guard.preflight.network import paths, ports, probes
from lightning_ddp_guard.preflight.publisher import Publisher, first_on_node
from lightning_ddp_guard.preflight.records import Endpoint, Library, Placement, PortRange
from lightning_ddp_guard.preflight.rollcall.participant import RollCall
from lightning_ddp_guard.preflight.rollcall.process_group import watching_init
from lightning_ddp_guard.records import Incident, Stage
from lightning_ddp_guard.reporting import folder
from lightning_ddp_guard.reporting.publishing import stamp
from lightning_ddp_guard.store.server import serve
from lightning_ddp_guard.strategies.guarded import GuardedStrategy

__all__ = ["GuardedRayDDP", "GuardedTorchConfig"]


class GuardedRayDDP(GuardedStrategy, RayDDPStrategy):  # type: ignore[misc]
    """``GuardedDDP`` for Ray Train, with the same arguments. ``prepare_trainer`` accepts it."""


@dataclass
class GuardedTorchConfig(TorchConfig):  # type: ignore[misc]
    """``TorchConfig`` that calls the roll and probes the network before Ray makes the process group.

    Arguments that are left out are read from the driver's ``DDP_GUARD_*`` variables.

    Args:
        port_range: The only ports on which gloo, NCCL and the master's store may listen, such as ``(20000, 20100)``.
        report_dir: Where a start-up incident goes, on every node. The default is ``ddp_guard`` in the driver's folder.

    """

    port_range: tuple[int, int] | str | None = None
    report_dir: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        self._settings = None
        if not disabled() and RAY_STARTUP.is_available():
            self._settings = Settings.read(port_range=self.port_range, report_dir=self.report_dir)
            self.port_range, self.report_dir = self._settings.port_range, folder.report_dir(self._settings.report_dir)

    @property
    def backend_cls(self) -> Any:
        return _GuardedBackend if self._settings else super().backend_cls


class _GuardedBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    """Runs in Ray's controller. It picks the master's port itself, since Ray's own choice ignores ``port_range``."""

    def on_start(self, worker_group: Any, backend_config: GuardedTorchConfig) -> None:
        settings, publisher = backend_config._settings, Publisher(str(backend_config.report_dir))
        assert settings is not None
        master = worker_group.execute_single(0, _open_master_port, settings.port_range)
        if isinstance(master, Incident):
            _stop(worker_group, publisher, master)
        # Worker 0 is known to be up, so here a master's port that does not answer is a proven fault.
        calls = worker_group.execute(_call_master, master)
        worker_group.execute_single(0, _serve_master_port, master.port)
        if incident := paths.master_blocked(master, calls, settings.port_range):
            _stop(worker_group, publisher, incident)
        with starting_with((master.address, master.port), functools.partial(_checked, settings, publisher, master)):
            super().on_start(worker_group, backend_config)


def _stop(worker_group: Any, publisher: Publisher, fault: Incident) -> NoReturn:
    """The workers have no store yet, so the controller has them report."""
    incident = stamp(fault, folder.new_run_name())
    worker_group.execute(_report, publisher, incident)
    publisher.report(incident, for_node=False, for_job=True)
    raise GuardError(incident)


# What follows runs on the workers.

_holders: list[Any] = []  # what holds the master's port on worker 0: first a probe's listener, then the store


def _open_master_port(port_range: PortRange | None) -> Endpoint | Incident:
    address = ray.util.get_node_ip_address()
    for server in ports.listeners("::" if ":" in address else "", port_range):
        _holders.append(listener := probes.ProbeListener(server))
        return listener.endpoint(Library.STORE, address)
    assert port_range is not None
    return ports.used_up(port_range, 0)


def _call_master(master: Endpoint) -> tuple[str, str, str]:
    return socket.gethostname(), ray.util.get_node_ip_address(), probes.reach(master)


def _serve_master_port(port: int) -> None:
    """Put the store where the listener was at once, or another trial on this node could take the port."""
    _holders.pop().close()
    _holders.append(serve(port))


def _report(publisher: Publisher, incident: Incident) -> None:
    publisher.report(incident, for_node=first_on_node(incident.run), for_job=False)


@contextlib.contextmanager
def _checked(
    settings: Settings, publisher: Publisher, master: Endpoint, rank: int, size: int, backend: str, timeout: float
) -> Iterator[None]:
    """The roll call, and then the watch over the block in which Ray makes the process group."""

    def blame_gpus(error: Exception) -> Incident | None:
        return gpus.blame(error, rank) if Library.NCCL in backend else None

    place = Placement(rank, size, master.address, master.port, backend, port_range=settings.port_range)
    with RollCall(place, publisher, settings.warn_after, settings.limit(Stage.STARTUP) or timeout) as call:
        call.run()
        with watching_init(call, blame_gpus):
            yield
    _holders.clear()
