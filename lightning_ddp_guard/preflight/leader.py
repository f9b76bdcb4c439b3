"""Rank 0's side of the roll call."""

import dataclasses
import secrets
import time
from collections.abc import Callable

from lightning_ddp_guard.preflight import paths, verdicts
from lightning_ddp_guard.preflight.clock import EVIDENT_S, GRACE_S, Clock, Stop, after
from lightning_ddp_guard.preflight.duties import Duties
from lightning_ddp_guard.preflight.line import Line
from lightning_ddp_guard.preflight.records import Answer, Member, Order, Seat, libraries, parse
from lightning_ddp_guard.records.codec import encode
from lightning_ddp_guard.records.incident import Incident


class Replaced(Exception):
    """Another process that claims rank 0 has opened a round."""


class Leader:
    def __init__(self, seat: Seat, me: Member, line: Line, clock: Clock, duties: Duties) -> None:
        self._seat, self._me, self._line, self._clock, self._duties = seat, me, line, clock, duties
        self.round = secrets.token_hex(8)
        self.members: list[Member] = []
        self.probed: list[paths.Path] = []
        self._expects_more = True

    def open(self) -> None:
        self._line.post(f"{self.round}/members", encode(self._me))
        self._line.set({"round": self.round})

    def gather(self) -> None:
        """Wait for every rank."""

        def explain() -> Incident:
            self._expects_more = self._clock.waited <= self._clock.limit
            return verdicts.absent(self._seat, self.members or [self._me])

        with self._clock.waiting(explain):
            self.open()
            post = self._poster(explain)
            while True:
                if self._line.get("round") != self.round:
                    raise Replaced
                if self._admit() and (conflict := verdicts.conflict(self.members)):
                    raise Stop(conflict)
                if len(self.members) == self._seat.world_size:
                    return
                if self._seat.lacks_srun and len(self.members) == 1 and self._clock.waited > EVIDENT_S:
                    self._expects_more = False
                    raise Stop(after(verdicts.absent(self._seat, self.members), self._clock.waited))
                post(len(self.members))
                self._clock.pause()

    def clear(self) -> None:
        """Have the hosts settle their interfaces and probe each other, then let every rank go."""
        hosts = verdicts.by_host(self.members)
        sizes = {host[0].token: len(host) for host in hosts}
        listen: dict[str, Order] = {}
        for index, host in enumerate(hosts):
            peer = dataclasses.replace(hosts[0 if index else 1][0], checks=()) if len(hosts) > 1 else None
            listen |= {member.token: Order("listen", sizes.get(member.token, 0), peer) for member in host}
        answers = self._command(listen)
        switch = self._check_paths(hosts, answers) if len(hosts) > 1 else ()
        go = {member.token: Order("go", sizes.get(member.token, 0), switch=switch) for member in self.members}
        self._duties.obey(go[self._me.token], self._me)
        with self._clock.waiting(lambda: verdicts.master_silent(self._seat, self._me, "has lost its store")):
            self._send(go)
            self._line.set({f"{self.round}/ended": "started"})

    def tell(self, incident: Incident) -> None:
        self._line.set({f"{self.round}/incident": encode(incident)})
        self._admit()
        self._send({member.token: Order("stop") for member in self.members})

    def see_off(self, patience: float) -> None:
        """Tell latecomers too, and wait until those who were told have printed."""
        with self._line.briefly(patience):
            while True:
                self._send({member.token: Order("stop") for member in self._admit()})
                due = max(len(self.members), self._seat.world_size if self._expects_more else 0) - 1
                if len(self._line.read(f"{self.round}/printed")) >= due:
                    break
                self._line.pause()
        with self._line.briefly(1):
            self._line.set({f"{self.round}/ended": "failed"})
            # torch logs a C++ stack for each call that a closing store cuts short, which would bury the message.
            while len(self._line.read(f"{self.round}/gone")) < len(self._line.read(f"{self.round}/printed")):
                self._line.pause()

    def _admit(self) -> list[Member]:
        new = [parse(Member, line) for line in self._line.read(f"{self.round}/members", len(self.members))]
        self.members += new
        return new

    def _poster(self, explain: Callable[[], Incident]) -> Callable[[int], None]:
        """Keep the reason for a wait in the store, for the other nodes' warnings."""
        posted, due = -1, time.monotonic() + 0.05

        def post(progress: int) -> None:
            nonlocal posted, due
            if progress != posted and time.monotonic() > due:
                self._line.set({f"{self.round}/waiting": encode(explain())})
                posted, due = progress, time.monotonic() + self._seat.world_size / 1000

        return post

    def _send(self, orders: dict[str, Order]) -> None:
        self._line.set({f"{self.round}/to/{token}": encode(order) for token, order in orders.items()})

    def _command(self, orders: dict[str, Order]) -> dict[str, Answer]:
        """Send orders, carry out rank 0's own, and collect the answers."""
        reply_to = f"{self.round}/answers/{secrets.token_hex(4)}"
        answers: dict[str, Answer] = {}

        def explain() -> Incident:
            unasked = {member.token for member in self.members} - orders.keys()
            return verdicts.fell_silent(self.members, {self._me.token, *unasked, *answers})

        own = orders[self._me.token]
        with self._clock.waiting(explain, grace=GRACE_S if own.step == "probe" else 0):
            self._send({token: dataclasses.replace(order, reply_to=reply_to) for token, order in orders.items()})
            self._line.post(reply_to, encode(self._duties.obey(own, self._me)))
            post = self._poster(explain)
            while True:
                for line in self._line.read(reply_to, len(answers)):
                    answer = parse(Answer, line)
                    answers[answer.token] = answer
                    if answer.fault:
                        raise Stop(answer.fault)
                if len(answers) == len(orders):
                    return answers
                post(len(answers))
                self._clock.pause()

    def _check_paths(self, hosts: list[list[Member]], answers: dict[str, Answer]) -> tuple[str, ...]:
        """Return the libraries that must fall back on the interface that reaches the master."""
        offers = [answers[host[0].token].endpoints for host in hosts]
        used = libraries(self._seat.backend)
        failures = self._probe(hosts, [path for library in used for path in paths.plan(offers, library, spare=False)])
        switch = tuple(dict.fromkeys(path.target.library for path in failures))
        spares = {end.library for endpoints in offers for end in endpoints if end.spare}
        if failures and spares.issuperset(switch):
            again = [path for library in switch for path in paths.plan(offers, library, spare=True)]
            still = self._probe(hosts, again)
            failures = {**still, **failures} if still else {}
        if failures:
            raise Stop(paths.blocked(failures, hosts, self._seat.port_range))
        return switch

    def _probe(self, hosts: list[list[Member]], plan: list[paths.Path]) -> dict[paths.Path, str]:
        calls: dict[str, list[paths.Path]] = {host[0].token: [] for host in hosts}
        for path in plan:
            calls[hosts[path.caller][0].token].append(path)
        self.probed += plan
        answers = self._command(
            {token: Order("probe", targets=tuple(path.target for path in own)) for token, own in calls.items()}
        )
        return {
            path: why
            for token, own in calls.items()
            for path, why in zip(own, answers[token].failures, strict=True)
            if why
        }
