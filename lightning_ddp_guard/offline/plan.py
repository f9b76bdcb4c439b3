"""Which variables to set, as a pure function of the table, the mode and what the process looks like."""

from collections.abc import Container, Mapping
from dataclasses import dataclass

from lightning_ddp_guard.offline.hosts import spared
from lightning_ddp_guard.offline.mode import Mode
from lightning_ddp_guard.offline.services import SERVICES, SWITCHES, Service, Switch


@dataclass(frozen=True)
class Step:
    """What becomes of one service."""

    service: Service
    switched: tuple[Switch, ...]  # in force, whoever set them
    users: tuple[tuple[str, str], ...]  # variables that the user set to another value
    late: tuple[Switch, ...]


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    variables: Mapping[str, str]  # every variable that is offline mode's from now on
    released: tuple[str, ...]  # those that it set earlier and no longer wants


def in_use(service: Service, environ: Mapping[str, str], imported: Container[str]) -> bool:
    """Whether the job shows that it will talk to the service's server. No other server is ever probed."""
    return any(map(environ.get, service.configured_by)) or (service.import_is_use and service.module in imported)


def plan(mode: Mode, environ: Mapping[str, str], imported: Container[str], servers: Mapping[str, str]) -> Plan:
    """``servers`` maps a service's name to the origin of its server."""
    ours = {name for name in mode.ours if name in SWITCHES and environ.get(name) == SWITCHES[name].value}
    steps = tuple(_step(service, mode, environ, imported, servers.get(service.name, "")) for service in SERVICES)
    variables = {
        switch.variable: switch.value
        for step in steps
        for switch in step.switched
        if switch.variable in ours or switch.variable not in environ
    }
    return Plan(steps, variables, tuple(sorted(ours - variables.keys())))


def _step(service: Service, mode: Mode, environ: Mapping[str, str], imported: Container[str], server: str) -> Step:
    online = spared(server, mode.keep_online) or (mode.auto and server in mode.reachable)
    offline = not online and (not mode.auto or server in mode.unreachable)
    wanted = service.telemetry + (service.offline if offline else ())
    switched = tuple(switch for switch in wanted if environ.get(switch.variable, switch.value) == switch.value)
    return Step(
        service,
        switched,
        tuple((switch.variable, environ[switch.variable]) for switch in wanted if switch not in switched),
        tuple(switch for switch in switched if switch.variable not in environ and switch.read_on_import_of in imported),
    )
