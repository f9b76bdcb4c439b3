"""What one member does on rank 0's orders: settle its interfaces, open ports, and probe other hosts."""

import contextlib
import os

from lightning_ddp_guard.preflight import interfaces, ports
from lightning_ddp_guard.preflight.interfaces import VARIABLES, Choice
from lightning_ddp_guard.preflight.probe import Beacon, reach_all
from lightning_ddp_guard.preflight.records import Answer, Endpoint, Member, Order, Seat, libraries, startup_incident
from lightning_ddp_guard.preflight.voice import Voice
from lightning_ddp_guard.records.incident import Incident


class Duties:
    def __init__(self, seat: Seat, voice: Voice) -> None:
        self._seat = seat
        self._voice = voice
        self._choices: list[Choice] = []
        self._interfaces: interfaces.Interfaces = {}
        self._beacons: list[Beacon] = []

    def obey(self, order: Order, me: Member) -> Answer:
        if order.step == "listen":
            # A sandbox may hide the interfaces. Then nothing is probed, and the backend is left to try.
            with contextlib.suppress(OSError):
                return self._listen(order, me)
        if order.step == "probe":
            return Answer(me.token, failures=reach_all(order.targets))
        if order.step == "go":
            self.close()
            self._settle(order, me)
        return Answer(me.token)

    def close(self) -> None:
        while self._beacons:
            self._beacons.pop().close()

    def _listen(self, order: Order, me: Member) -> Answer:
        if order.peer:
            self._choose(me, order.peer)
        if not order.for_host:
            return Answer(me.token)
        used = [choice for choice in self._choices if choice.library in libraries(self._seat.backend)]
        if fault := self._misnamed(used, me) or ports.shortage(self._seat, order.for_host, me.host):
            return Answer(me.token, fault=fault)
        endpoints = []
        for choice in used:
            endpoints += self._open(me, choice.library, choice.address, spare=False)
            if choice.spare and not choice.forced:
                endpoints += self._open(me, choice.library, self._interfaces[choice.spare][0], spare=True)
        return Answer(me.token, tuple(endpoints))

    def _choose(self, me: Member, peer: Member) -> None:
        self._interfaces = found = interfaces.local_interfaces()
        route = interfaces.route_interface(me, peer, found)
        resolved = interfaces.host_address() if route and len(os.environ.get(VARIABLES["gloo"], "")) < 2 else ""
        # gloo's choice matters under NCCL too: scripts and checkpointers make gloo groups on the side.
        self._choices = [interfaces.choose_gloo(os.environ, found, route, resolved)]
        if "nccl" in libraries(self._seat.backend):
            self._choices.append(interfaces.choose_nccl(interfaces.nccl_settings(), found, route))

    def _misnamed(self, choices: list[Choice], me: Member) -> Incident | None:
        for choice in choices:
            if choice.error:
                advice = interfaces.offer(choice.library, self._interfaces)
                return startup_incident([me.rank], f"on {me.host}, {choice.error}", advice, members=[me])
        return None

    def _open(self, me: Member, library: str, address: str, spare: bool) -> list[Endpoint]:
        if not address or address.startswith("fe80:"):  # a link-local address means nothing without its zone
            return []
        listener = next(ports.listeners(address, self._seat.port_range), None)
        if listener is None:
            return []
        beacon = Beacon(listener)
        self._beacons.append(beacon)
        return [Endpoint(me.host, library, address, beacon.port, beacon.token, spare)]

    def _settle(self, order: Order, me: Member) -> None:
        for choice in self._choices:
            if choice.spare and (choice.forced or choice.library in order.switch):
                interfaces.use(choice.library, choice.spare)
                if order.for_host:
                    cause = choice.forced or f"the hosts cannot reach each other at addresses such as {choice.address}"
                    self._voice.note(
                        f"on {me.host} {cause}, so {choice.library} uses {choice.spare} "
                        f"({self._interfaces[choice.spare][0]}), the interface that reaches the master. "
                        f"Set {VARIABLES[choice.library]} to choose another."
                    )
