"""What one member does on rank 0's orders: settle its interfaces, open ports, and probe other hosts."""

import os

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.preflight import records
from lightning_ddp_guard.preflight.network import interfaces, ports, probes
from lightning_ddp_guard.preflight.records import (
    Answer,
    Endpoint,
    Instruction,
    Library,
    Member,
    Placement,
    Step,
    libraries,
)
from lightning_ddp_guard.reporting.terminal import say


class HostNetwork:
    """This host's interfaces, and the ports that it holds open for the others' probes until ``close``."""

    def __init__(self, place: Placement) -> None:
        self.is_passive = False  # it opens, probes and changes nothing, and finds no fault
        self._place = place
        self._choices: list[interfaces.InterfaceChoice] = []
        self._interfaces: interfaces.Interfaces = {}
        self._listeners: list[probes.ProbeListener] = []

    def carry_out(self, order: Instruction, me: Member) -> Answer:
        if self.is_passive:
            return Answer(me.token, failures=("",) * len(order.targets))
        if order.step is Step.LISTEN:
            # A sandbox may hide the interfaces. Then nothing is probed, and the backend is left to try.
            with tolerating(OSError, when="opening ports to be probed"):
                return self._listen(order, me)
        if order.step is Step.GO:
            self.close()
            self._settle(order, me)
        return Answer(me.token, failures=probes.reach_all(order.targets))

    def close(self) -> None:
        while self._listeners:
            self._listeners.pop().close()

    def _listen(self, order: Instruction, me: Member) -> Answer:
        if order.peer:
            self._choose(me, order.peer)
        if not order.for_host:
            return Answer(me.token)
        used = [choice for choice in self._choices if choice.library in libraries(self._place.backend)]
        for choice in used:
            if choice.error:
                summary, advice = f"on {me.host}, {choice.error}", interfaces.offer(choice.library, self._interfaces)
                return Answer(me.token, fault=records.startup_incident([me.rank], summary, advice, members=[me]))
        if fault := ports.shortage(self._place, order.for_host):
            return Answer(me.token, fault=fault)
        endpoints = []
        for choice in used:
            endpoints += self._open(choice.library, choice.address, spare=False)
            if choice.spare and not choice.forced:
                endpoints += self._open(choice.library, self._interfaces[choice.spare][0], spare=True)
        return Answer(me.token, tuple(endpoints))

    def _choose(self, me: Member, peer: Member) -> None:
        self._interfaces = found = interfaces.local_interfaces()
        route = interfaces.route_interface(me, peer, found)
        # gloo's choice matters under NCCL too: scripts and checkpointers make gloo groups on the side.
        self._choices = [interfaces.choose_gloo(os.environ, found, route)]
        if Library.NCCL in libraries(self._place.backend):
            self._choices.append(interfaces.choose_nccl(interfaces.nccl_settings(), found, route))

    def _open(self, library: Library, address: str, spare: bool) -> list[Endpoint]:
        """The endpoint of a new listener at ``address``, if one can be opened."""
        if not address or address.startswith("fe80:"):  # a link-local address means nothing without its zone
            return []
        for server in ports.listeners(address, self._place.port_range):
            self._listeners.append(probes.ProbeListener(server))
            return [self._listeners[-1].endpoint(library, address, spare)]
        return []

    def _settle(self, order: Instruction, me: Member) -> None:
        """Move each library that needs it to its spare interface. One member of the host says so."""
        for choice in self._choices:
            if choice.spare and (choice.forced or choice.library in order.switch):
                interfaces.use(choice.library, choice.spare)
                if order.for_host:
                    cause = choice.forced or f"the hosts cannot reach each other at addresses such as {choice.address}"
                    say(
                        f"ddp-guard: on {me.host} {cause}, so {choice.library} uses {choice.spare} "
                        f"({self._interfaces[choice.spare][0]}), the interface that reaches the master. "
                        f"Set {interfaces.VARIABLES[choice.library]} to choose another."
                    )
