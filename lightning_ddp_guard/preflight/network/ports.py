"""``port_range``: keep the listeners of gloo and NCCL inside it.

Both bind to port 0 and have no setting for a range, so the C helper, ``_bind.c``, redirects their calls of ``bind``.
"""

import errno
import itertools
import socket
import sys
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

from lightning_ddp_guard.preflight.network.interfaces import family_of
from lightning_ddp_guard.preflight.records import Library, Placement, PortRange, libraries, startup_incident
from lightning_ddp_guard.records import Incident

# The fewest that a rank can start with. NCCL has up to four listeners open at once, for its bootstrap, proxy and RAS.
_PER_RANK = {Library.GLOO: 1, Library.NCCL: 4}
_NOT_COMPILED = (
    "its C helper was not compiled when lightning-ddp-guard was installed. Install gcc and the Python headers, "
    "then reinstall the package with pip's --force-reinstall --no-deps --no-cache-dir"
)
_WIDEN = (
    "Widen port_range, and the firewall's rule with it. Every process group takes ports of its own on every rank, "
    "and jobs on one host share the range; `ss -tlnp` shows who holds it."
)


def name_range(ports: PortRange) -> str:
    return f"{ports[0]}-{ports[1]}"


def helper(ports: PortRange) -> ModuleType:
    """Return the C helper, or raise RuntimeError with what to do without it."""
    if sys.platform != "linux":
        raise _unavailable(ports, "it works on Linux only")
    try:
        return import_module(f"{__package__}._bind")
    except ImportError:
        raise _unavailable(ports, _NOT_COMPILED) from None


def confine(ports: PortRange) -> None:
    """From now on the backends that are loaded listen only on ``ports``. Raises RuntimeError if that cannot be."""
    try:
        slots = helper(ports).confine(*ports)
    except OSError as error:
        raise _unavailable(ports, f"this system forbids redirecting bind() ({error.strerror})") from None
    if not slots:
        raise _unavailable(ports, "this build of torch does not load gloo or NCCL as a shared library")


def apply(place: Placement) -> Incident | None:
    """``confine`` to the job's range, if it has one, and return the incident if that fails."""
    try:
        if place.port_range:
            confine(place.port_range)
    except RuntimeError as error:
        summary, _, advice = str(error).partition(". ")
        return startup_incident([place.rank], summary, advice)
    return None


def _unavailable(ports: PortRange, cause: str) -> RuntimeError:
    return RuntimeError(
        f"port_range {name_range(ports)} cannot be applied: {cause}. Or leave port_range out and narrow the ports of "
        f"the whole host or container, as root: sysctl -w net.ipv4.ip_local_port_range='{ports[0]} {ports[1]}'. "
        "Outgoing connections then draw on that range too, so make it a few thousand ports wide."
    )


def is_confined(ports: PortRange) -> bool:
    return bool(helper(ports).state()[:2] == ports)


def listeners(address: str, ports: PortRange | None) -> Iterator[socket.socket]:
    """Open one listener after another on the ports that a backend would get."""
    low, high = ports or (0, 0)  # for port 0 the kernel picks one
    for port in range(low, high + 1):
        try:
            yield socket.create_server((address, port), family=family_of(address), backlog=socket.SOMAXCONN)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise


def free_ports(ports: PortRange, most: int | None = None) -> list[int]:
    """The ports of the range that can be listened on, up to ``most`` of them."""
    found = []
    for listener in itertools.islice(listeners("", ports), most):
        with listener:
            found.append(listener.getsockname()[1])
    return found


def shortage(place: Placement, ranks: int) -> Incident | None:
    """The incident for a range that cannot serve ``ranks`` ranks on this host."""
    if place.port_range is None:
        return None
    needed = ranks * sum(_PER_RANK[library] for library in libraries(place.backend))
    free = len(free_ports(place.port_range, needed))
    if free >= needed:
        return None
    host, size = socket.gethostname(), place.port_range[1] - place.port_range[0] + 1
    state = f"used up on {host}: {free} of {size} are free"
    if size < needed:
        state = f"too small for {host}: it has {size}"
    summary = f"port_range {name_range(place.port_range)} is {state}, and {place.backend} needs at least {needed} there"
    return startup_incident([place.rank], summary, _WIDEN)


def exhaustion(place: Placement) -> Incident | None:
    """The incident for a backend that has asked for a port in vain."""
    if place.port_range is None or not helper(place.port_range).state()[2]:
        return None
    return used_up(place.port_range, place.rank)


def used_up(ports: PortRange, rank: int) -> Incident:
    return startup_incident([rank], f"port_range {name_range(ports)} is used up on {socket.gethostname()}", _WIDEN)
