"""Which variables to set, as a pure function of the table, the mode and what the process looks like.

A variable that the user set is never touched. One that offline mode set stays its own while it has that value, so that
a later request which spares the server can take it back.
"""

from collections.abc import Container, Mapping
from typing import NamedTuple

from lightning_ddp_guard.offline.mode import Mode
from lightning_ddp_guard.offline.switches.services import SERVICES, SWITCHES, Service, Switch


class SwitchPlan(NamedTuple):
    """What to do to the environment, and what to tell the user about it."""

    mode: Mode  # as it is once the plan has been carried out
    variables: Mapping[str, str]  # every variable that is offline mode's from now on
    released: set[str]  # those that it set earlier and does not want any more
    switched: list[Switch]  # in force, whoever set them
    overridden: list[Switch]  # wanted, but the user set another value, which is the one given here
    late: tuple[str, ...] = ()  # those that can no longer act, each with the reason, once the plan is carried out


def needs_verdict(service: Service, mode: Mode, environ: Mapping[str, str], imported: Container[str]) -> bool:
    """Whether the job shows that it will use the service, and leaves a switch open. No other server is ever probed."""
    configured = any(map(environ.get, (service.server.variable, service.server.token[0], *service.configured_by)))
    in_use = configured or (service.import_is_use and service.module in imported)
    return in_use and any(switch.variable not in environ or switch.variable in mode.ours for switch in service.offline)


def plan(mode: Mode, environ: Mapping[str, str], servers: Mapping[str, str]) -> SwitchPlan:
    """Decide on every switch. ``servers`` maps a service's module to the origin of its server."""
    wanted: list[Switch] = []
    for service in SERVICES:
        wanted += service.telemetry
        if mode.is_online(servers[service.module]) is False:
            wanted += service.offline
    switched = [switch for switch in wanted if environ.get(switch.variable, switch.value) == switch.value]
    overridden = [Switch(switch.variable, environ[switch.variable]) for switch in wanted if switch not in switched]
    unset = [switch for switch in switched if switch.variable not in environ]
    ours = {name for name in mode.ours if name in SWITCHES and environ.get(name) == SWITCHES[name].value}
    variables = {switch.variable: switch.value for switch in switched if switch in unset or switch.variable in ours}
    return SwitchPlan(mode._replace(ours=tuple(variables)), variables, ours - variables.keys(), switched, overridden)
