"""The guard under Ray Train. It needs the extra ``[ray]``.

Ray makes the process group before the training function runs. So the start-up checks and ``port_range`` belong to
``GuardedTorchConfig``, which serves any training function, and the rest of the guard to ``GuardedRayDDP``.
"""

import os
import socket
from dataclasses import dataclass
from typing import Any

try:
    import ray
    from ray.train.lightning import RayDDPStrategy
    from ray.train.torch import TorchConfig
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Install the extra: lightning-ddp-guard[ray]", name=error.name) from error

from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard._settings import Settings, disabled
from lightning_ddp_guard.compat.ray_train import TorchBackend, make_process_group, starting_with
from lightning_ddp_guard.preflight import gpus, paths, ports
from lightning_ddp_guard.preflight.forming import forming
from lightning_ddp_guard.preflight.line import Line
from lightning_ddp_guard.preflight.probe import Beacon, reach
from lightning_ddp_guard.preflight.records import Endpoint, PortRange, Seat
from lightning_ddp_guard.preflight.rollcall import RollCall
from lightning_ddp_guard.preflight.versions import versions
from lightning_ddp_guard.preflight.voice import Voice, first_on_node
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.reporting.folder import new_run_name
from lightning_ddp_guard.reporting.publishing import stamp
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
        self._settings = None if disabled() else Settings.read(port_range=self.port_range, report_dir=self.report_dir)
        if self._settings:
            folder = self._settings.report_dir or "ddp_guard"
            self.port_range = self._settings.port_range
            self.report_dir = folder if "://" in folder else os.path.abspath(folder)

    @property
    def backend_cls(self) -> Any:
        return _GuardedBackend if self._settings else super().backend_cls


class _GuardedBackend(TorchBackend):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: GuardedTorchConfig) -> None:
        settings, report_dir = backend_config._settings, str(backend_config.report_dir)
        assert settings is not None
        master = worker_group.execute_single(0, _open_master_port, settings.port_range)
        if isinstance(master, Incident):
            incident: Incident | None = master
        else:
            # Worker 0 is known to be up, so here a master's port that does not answer is a proven fault.
            calls = worker_group.execute(_call_master, master)
            worker_group.execute_single(0, _serve_master_port)
            incident = paths.master_blocked(master, calls, settings.port_range)
        if incident:
            incident = stamp(incident, new_run_name())
            worker_group.execute(_report, incident, report_dir)
            raise GuardError(incident)
        place = master.address, master.port

        def make_group(**arguments: Any) -> None:
            _start(settings, report_dir, place, arguments)

        with starting_with(place, make_group):
            super().on_start(worker_group, backend_config)


# What follows runs on the workers.

_beacons: list[Beacon] = []
_servers: list[Line] = []


def _open_master_port(port_range: PortRange | None) -> Endpoint | Incident:
    address, host = ray.util.get_node_ip_address(), socket.gethostname()
    listener = next(ports.listeners("::" if ":" in address else "", port_range), None)
    if listener is None:
        assert port_range is not None
        return ports.used_up(port_range, 0, host)
    _beacons.append(beacon := Beacon(listener))
    return Endpoint(host, "the store", address, beacon.port, beacon.token)


def _call_master(master: Endpoint) -> tuple[str, str, str]:
    return socket.gethostname(), ray.util.get_node_ip_address(), reach(master)


def _serve_master_port() -> None:
    """Put the store where the beacon was at once, or another trial on this node could take the port."""
    beacon = _beacons.pop()
    _servers.append(line := Line(Seat(0, 1, "", beacon.port, "")))
    beacon.close()
    line.serve()


def _report(incident: Incident, report_dir: str) -> None:
    Voice(report_dir).report(incident, for_node=first_on_node(incident.run), for_job=False)


def _start(settings: Settings, report_dir: str, master: tuple[str, int], arguments: dict[str, Any]) -> None:
    rank, backend = arguments["world_rank"], arguments["backend"]
    seat = Seat(rank, arguments["world_size"], *master, backend, port_range=settings.port_range)
    limit = settings.limit("startup") or arguments["timeout_s"]
    with RollCall(seat, Voice(report_dir), settings.warn_after, limit, versions()) as call:
        call.start()
        with forming(call, lambda error: gpus.blame(error, rank) if "nccl" in backend else None):
            make_process_group(**arguments)
    _servers.clear()
