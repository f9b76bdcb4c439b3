"""Which network interface gloo and NCCL will listen on, and which one reaches the master.

Neither library can be asked, so ``choose_gloo`` and ``choose_nccl`` follow their rules. The interface that reaches the
master is the *spare*: the guard moves a library there if the library's own choice fails and the user has made none.
"""

import ipaddress
import os
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

import psutil
from msgspec import Struct

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.preflight.records import Library, Member

VARIABLES = {Library.GLOO: "GLOO_SOCKET_IFNAME", Library.NCCL: "NCCL_SOCKET_IFNAME"}
_NCCL_PREFERENCES = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")

Interfaces = Mapping[str, tuple[str, ...]]  # name: addresses, both in the order in which the libraries meet them


class InterfaceChoice(Struct, frozen=True):
    """Where ``library`` listens on this host."""

    library: Library
    address: str = ""  # "" if there is no telling: then nothing is probed
    spare: str = ""  # the interface that reaches the master, if the guard may fall back on it
    forced: str = ""  # why the library's own choice cannot work, so that the spare is a must
    error: str = ""  # what is wrong with the user's setting


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def namespace_id() -> str:
    """The same for the processes that share a network stack, and different for all others. It may be unknown: ""."""
    with tolerating(OSError, when="identifying the network namespace"):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")
    return ""


def local_interfaces() -> Interfaces:
    """The interfaces that are up. getifaddrs() lists all IPv4 addresses first, so IPv6-only interfaces come last."""
    stats = psutil.net_if_stats()
    order = {name: index for index, name in socket.if_nameindex()}
    listed = sorted(psutil.net_if_addrs().items(), key=lambda item: order.get(item[0].partition(":")[0], 0))
    found: dict[str, tuple[str, ...]] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for name, entries in listed:
            addresses = tuple(entry.address for entry in entries if entry.family == family)
            if addresses and (name not in stats or stats[name].isup):
                found[name] = found.get(name, ()) + addresses
    return found


def route_interface(me: Member, peer: Member, interfaces: Interfaces) -> str:
    """The interface through which this host meets the others, or "" if only loopback is known to."""
    for address in (me.address, peer.master, _source_towards(peer.address)):
        if address and not is_loopback(address):
            for name, addresses in interfaces.items():
                if address in addresses:
                    return name
    return ""


def _source_towards(address: str) -> str:
    with tolerating(OSError, when="looking up a route"), socket.socket(family_of(address), socket.SOCK_DGRAM) as unsent:
        unsent.connect((address, 9))  # only looks up the route
        return str(unsent.getsockname()[0])
    return ""


def host_address() -> str:
    """What gloo takes when left alone: the first address of the host name that can be bound, or ""."""
    with tolerating(OSError, UnicodeError, when="resolving the host name"):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            with tolerating(OSError, when="binding an address of the host name"), socket.socket(family, kind) as trial:
                trial.bind(address)
                return str(address[0])
    return ""


def choose_gloo(
    settings: Mapping[str, str], interfaces: Interfaces, route: str, resolve: Callable[[], str] = host_address
) -> InterfaceChoice:
    """gloo takes the interface that it is given, or the address of the host name. ``route`` reaches the master."""
    if settings.get("GLOO_DEVICE_TRANSPORT", "TCP") not in ("TCP", "TCP_TLS", "UV"):
        return InterfaceChoice(Library.GLOO)
    names = settings.get(VARIABLES[Library.GLOO], "")
    if len(names) > 1:  # torch ignores a value of one letter
        if missing := [name for name in names.split(",") if name and name not in interfaces]:
            error = f"GLOO_SOCKET_IFNAME names {missing[0]}, which is not up or has no address"
            return InterfaceChoice(Library.GLOO, error=error)
        return InterfaceChoice(Library.GLOO, interfaces.get(names.split(",")[0], ("",))[0])
    if not route:
        return InterfaceChoice(Library.GLOO)
    resolved = resolve()
    if not resolved or is_loopback(resolved):
        forced = f"the host name resolves to {resolved or 'none of its addresses'}"
        return InterfaceChoice(Library.GLOO, interfaces[route][0], route, forced)
    return InterfaceChoice(Library.GLOO, resolved, route if interfaces[route][0] != resolved else "")


def choose_nccl(settings: Mapping[str, str], interfaces: Interfaces, route: str) -> InterfaceChoice:
    """NCCL ignores the host name: it takes the first interface that matches a list of prefixes."""
    if settings.get("NCCL_COMM_ID"):
        return InterfaceChoice(Library.NCCL)
    excluded = {"AF_INET": socket.AF_INET6, "AF_INET6": socket.AF_INET}.get(settings.get("NCCL_SOCKET_FAMILY", ""))
    usable = [
        (name, address)
        for name, addresses in interfaces.items()
        for address in addresses
        if address != "::1" and family_of(address) != excluded
    ]
    given = settings.get(VARIABLES[Library.NCCL], "")
    patterns: tuple[str, ...] = _NCCL_PREFERENCES
    if len(given) > 1:  # the user's choice has no spare
        patterns, route = (given,), ""
    for pattern in patterns:
        for name, address in usable:
            if _matches(name, pattern):
                return InterfaceChoice(Library.NCCL, address, "" if name == route else route)
    if given:
        return InterfaceChoice(Library.NCCL, error=f"NCCL_SOCKET_IFNAME is {given!r}, which matches no interface")
    return InterfaceChoice(Library.NCCL)


def _matches(name: str, pattern: str) -> bool:
    """A pattern lists prefixes. After ``=`` it lists whole names, and ``^`` turns it round."""
    names = pattern.removeprefix("^")
    entries = [entry.partition(":")[0] for entry in names.removeprefix("=").split(",") if entry]
    listed = name in entries if names.startswith("=") else name.startswith(tuple(entries))
    return listed != pattern.startswith("^")


def nccl_settings() -> dict[str, str]:
    """The environment, over what NCCL reads from its configuration files."""
    settings: dict[str, str] = {}
    for path in ("/etc/nccl.conf", os.environ.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")):
        with tolerating(OSError, when="reading NCCL's configuration"):
            lines = Path(path).read_text(errors="replace").splitlines()
            settings.update(line.partition("=")[::2] for line in lines if "=" in line)
    return {**settings, **os.environ}


def offer(library: Library, interfaces: Interfaces) -> str:
    """The advice for a variable that names no interface."""
    listing = ", ".join(f"{name} ({addresses[0]})" for name, addresses in interfaces.items())
    return f"Unset {VARIABLES[library]}, or set it to one of this host's: {listing}."


def use(library: Library, interface: str) -> None:
    """Make ``library`` listen on ``interface``. It stays set, for process groups that are made later."""
    # For NCCL the name is a prefix, so that eth1 would match eth10.
    os.environ[VARIABLES[library]] = f"={interface}" if library == Library.NCCL else interface
