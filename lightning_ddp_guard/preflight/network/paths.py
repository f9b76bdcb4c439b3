"""Which host probes which, and what the results mean. Each host makes at most three calls per library and interface."""

import ipaddress
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lightning_ddp_guard.preflight.network.interfaces import VARIABLES
from lightning_ddp_guard.preflight.network.ports import name_range
from lightning_ddp_guard.preflight.records import Endpoint, Library, Member, PortRange, startup_incident
from lightning_ddp_guard.records import Incident, Row, group_by


class Path(NamedTuple):
    """One probe: the host of ``source`` connects to ``target``."""

    caller: int  # an index into the hosts, as is `callee`
    callee: int
    source: Endpoint
    target: Endpoint


def plan(offers: Sequence[Sequence[Endpoint]], libraries: Iterable[Library], spare: bool) -> list[Path]:
    """The paths that stand for all that the libraries need. ``offers`` has each host's endpoints, rank 0's host first.

    With ``spare``, a host that has a spare interface is called there.
    """
    paths = []
    for library in libraries:
        ends = {}
        for host, endpoints in enumerate(offers):
            for end in sorted(endpoints, key=lambda end: end.spare):
                if end.library == library and (spare or not end.spare):
                    ends[host] = end
        paths += [Path(a, b, ends[a], ends[b]) for a, b in dict.fromkeys(_pairs(ends, library)) if a != b]
    return paths


def _pairs(ends: Mapping[int, Endpoint], library: Library) -> list[tuple[int, int]]:
    """Who calls whom: each host calls its neighbours as the library will, and the first host."""
    hosts = list(ends)
    if library == Library.GLOO:
        # Of two gloo ranks the one with the higher address calls, so the highest host needs no open port at all.
        hosts.sort(key=lambda host: ipaddress.ip_address(ends[host].address).packed)
        pairs = list(zip(hosts[1:], hosts, strict=False))
    else:
        ring = list(zip(hosts, hosts[1:] + hosts[:1], strict=True))
        pairs = ring + [(callee, caller) for caller, callee in ring]
    return pairs + [(host, hosts[0]) for host in hosts]


def blocked(failures: Mapping[Path, str], hosts: Sequence[Sequence[Member]], ports: PortRange | None) -> Incident:
    """Either end's firewall may be the one, so both are culprits."""
    first = next(iter(failures))
    library = first.target.library
    rows, culprits = [], []
    for path, why in failures.items():
        rows.append(_row([member.rank for member in hosts[path.caller]], path.source.address, path.target, why))
        culprits += [member.rank for member in (*hosts[path.caller], *hosts[path.callee])]
    advice = (
        f"The master's port is open, but {library} also needs ports of its own, and a firewall seems to block them. "
        f"{_fix(ports)}\nIf these addresses are on the wrong network, set {VARIABLES[library]} to the right interface."
    )
    summary = _summary(first.source.host, first.source.address, first.target, ports)
    return startup_incident(culprits, summary, advice, rows)


def master_blocked(master: Endpoint, calls: Sequence[tuple[str, str, str]], ports: PortRange | None) -> Incident | None:
    """``calls`` holds each rank's host, its address, and why it could not reach ``master``, if it could not."""
    ranks = group_by((rank for rank, (_, _, why) in enumerate(calls) if why), lambda rank: calls[rank])
    if not ranks:
        return None
    host, address, _ = next(iter(ranks))
    return startup_incident(
        [0, *(rank for alike in ranks.values() for rank in alike)],
        _summary(host, address, master, ports),
        f"A firewall seems to block it. {_fix(ports)}",
        [_row(alike, address, master, why) for (_, address, why), alike in ranks.items()],
    )


def _summary(host: str, address: str, target: Endpoint, ports: PortRange | None) -> str:
    blocked = f"{host} ({address}) cannot reach {target.host} ({target.address}) where {target.library} will listen"
    if ports:
        return f"{blocked}: a port of port_range {name_range(ports)}"
    return f"{blocked}: a random port, since no port_range is set"


def _row(ranks: Sequence[int], address: str, target: Endpoint, why: str) -> Row:
    return Row(tuple(ranks), (f"{address} -> {target.address} port {target.port}", why))


def _fix(ports: PortRange | None) -> str:
    if ports:
        return f"Allow TCP ports {name_range(ports)} between all hosts, both ways, or set port_range to open ports."
    return (
        "Open a range of TCP ports between all hosts and pass it as port_range=(20000, 20100), or as "
        "DDP_GUARD_PORT_RANGE=20000-20100."
    )
