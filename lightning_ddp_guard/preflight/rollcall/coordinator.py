"""Rank 0's side of the roll call: it waits for every rank, has the hosts probe each other, and lets the ranks go.

On each host the lowest rank acts for the others. A rank 0 that finds its round replaced raises ``Replaced``, checks in
to the new round like any other rank, and is there seen to be claimed twice.
"""

import secrets
from collections.abc import Callable

from msgspec.structs import replace

from lightning_ddp_guard._deadlines import TIMING, now
from lightning_ddp_guard.preflight.network import paths
from lightning_ddp_guard.preflight.network.host import HostNetwork
from lightning_ddp_guard.preflight.records import (
    Answer,
    Instruction,
    Library,
    Member,
    Placement,
    RollCallTopic,
    Step,
    libraries,
)
from lightning_ddp_guard.preflight.rollcall import verdicts
from lightning_ddp_guard.preflight.rollcall.waits import StartFailed, Waits, after
from lightning_ddp_guard.records import Incident
from lightning_ddp_guard.store.rendezvous import MEMBERS, Rendezvous


class Replaced(Exception):
    """Another process that claims rank 0 has opened a round."""


class Coordinator:
    """One round. ``gather`` and ``release`` raise StartFailed, and belong to the thread that uses the rendezvous."""

    def __init__(self, place: Placement, me: Member, rendezvous: Rendezvous, waits: Waits, host: HostNetwork) -> None:
        self._place, self._me, self._rendezvous, self._waits, self._host = place, me, rendezvous, waits, host
        self.members = [me]
        self.probed: list[paths.Path] = []
        self._is_open = False
        self._expected = 0  # the ranks that are worth waiting for in a stop, even if they have not checked in
        self._stopped = 0  # how many of the members have been ordered to stop

    def gather(self) -> None:
        """Open a round, unless an earlier call has, and wait for every rank."""

        def explain() -> Incident:
            return verdicts.absent(self._place, self.members)

        def arrived() -> int:
            if self._rendezvous.current_round() != self._rendezvous.round:
                raise Replaced
            if (self._admit() or self._me.fault) and (conflict := verdicts.conflict(self.members)):
                self._expected = self._place.world_size
                raise StartFailed(conflict)
            if self._place.lacks_srun and len(self.members) == 1 and self._waits.waited > TIMING.evident:
                raise StartFailed(after(explain(), self._waits.waited))
            return len(self.members)

        with self._waits.explaining(explain):
            if not self._is_open:
                self._rendezvous.open(self._me)
                self._is_open = True
            self._poll(arrived, self._place.world_size, explain)

    def release(self) -> None:
        """Have the hosts settle their interfaces and probe each other, then let every rank go."""
        hosts = verdicts.by_host(self.members)
        sizes = {host[0].token: len(host) for host in hosts}
        listen: dict[str, Instruction] = {}
        for host in hosts:
            peer = next((replace(other[0], checks=()) for other in hosts if other is not host), None)
            listen |= {member.token: Instruction(Step.LISTEN, sizes.get(member.token, 0), peer) for member in host}
        switch = self._check_paths(hosts, self._command(listen))
        go = {member.token: Instruction(Step.GO, sizes.get(member.token, 0), switch=switch) for member in self.members}
        self._host.carry_out(go[self._me.token], self._me)
        self._send_off(go)

    def dismiss(self) -> None:
        """In place of ``release``: let every rank go with no checks."""
        self._send_off({member.token: Instruction(Step.GO, hang_up=True) for member in self.members})

    def _send_off(self, go: dict[str, Instruction]) -> None:
        with self._waits.explaining(lambda: verdicts.master_silent(self._place, "has lost its store")):
            self._rendezvous.send(go)
            self._rendezvous.put(RollCallTopic.STARTED, True)

    def order_stop(self) -> int:
        """Tell those who have checked in since the last call to stop. Returns how many processes should acknowledge."""
        self._admit()
        self._rendezvous.send({member.token: Instruction(Step.STOP) for member in self.members[self._stopped :]})
        self._stopped = len(self.members)
        return max(self._stopped, self._expected)

    def _admit(self) -> list[Member]:
        new = self._rendezvous.read(MEMBERS, Member, skip=len(self.members))
        self.members += new
        return new

    def _poll(self, count: Callable[[], int], target: int, explain: Callable[[], Incident]) -> None:
        """Wait until ``count`` gives ``target``. The reason for the wait is kept in the store, for others' warnings."""
        posted, due = -1, now() + 0.05
        while (progress := count()) != target:
            if progress != posted and now() > due:
                self._rendezvous.put(RollCallTopic.WAITING, explain())
                posted, due = progress, now() + self._place.world_size / 1000
            self._waits.pause()

    def _command(self, orders: dict[str, Instruction]) -> dict[str, Answer]:
        """Send each token its order, carry out rank 0's own, and collect the answers."""
        reply_to = f"answers/{secrets.token_hex(4)}"
        answers: dict[str, Answer] = {}

        def explain() -> Incident:
            return verdicts.fell_silent(self.members, orders.keys() - {self._me.token, *answers})

        def answered() -> int:
            for answer in self._rendezvous.read(reply_to, Answer, skip=len(answers)):
                answers[answer.token] = answer
                if answer.fault:
                    raise StartFailed(answer.fault)
            return len(answers)

        own = orders[self._me.token]
        # A probe of a silent port takes seconds, and must not be mistaken for a silent rank.
        with self._waits.explaining(explain, grace=TIMING.startup_grace if own.step is Step.PROBE else 0):
            self._rendezvous.send({to: replace(order, reply_to=reply_to) for to, order in orders.items()})
            self._rendezvous.post(reply_to, self._host.carry_out(own, self._me))
            self._poll(answered, len(orders), explain)
        return answers

    def _check_paths(self, hosts: list[list[Member]], answers: dict[str, Answer]) -> tuple[Library, ...]:
        """Return the libraries that must fall back on the interface that reaches the master."""
        offers = [answers[host[0].token].endpoints for host in hosts]
        failures = self._probe(hosts, paths.plan(offers, libraries(self._place.backend), spare=False))
        switch = tuple(dict.fromkeys(path.target.library for path in failures))
        spares = {end.library for endpoints in offers for end in endpoints if end.spare}
        if failures and spares.issuperset(switch):
            spare_failures = self._probe(hosts, paths.plan(offers, switch, spare=True))
            if not spare_failures:
                return switch
            failures = spare_failures | failures
        if failures:
            raise StartFailed(paths.blocked(failures, hosts, self._place.port_range))
        return ()

    def _probe(self, hosts: list[list[Member]], plan: list[paths.Path]) -> dict[paths.Path, str]:
        """Return the paths that are blocked, each with the reason."""
        if not plan:
            return {}
        calls: dict[str, list[paths.Path]] = {host[0].token: [] for host in hosts}
        for path in plan:
            calls[hosts[path.caller][0].token].append(path)
        self.probed += plan
        orders = {
            token: Instruction(Step.PROBE, targets=tuple(path.target for path in own)) for token, own in calls.items()
        }
        answers = self._command(orders)
        results = (zip(own, answers[token].failures, strict=True) for token, own in calls.items())
        return {path: why for result in results for path, why in result if why}
