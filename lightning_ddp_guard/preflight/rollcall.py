"""The roll call: the ranks meet on the master's port before the backend does, where every wait can be explained.

Rank 0 opens a *round* under a random name, and the others check in to whichever round is current. It then sends each
member orders under that member's own random token: listen, probe, and at last go or stop. So nothing that an earlier
attempt left in the store is ever taken for an order, and no count of attempts is needed, on which torchrun's agents
can disagree. A rank 0 that finds its round replaced checks in to the new one, and is seen to be claimed twice.
"""

import contextlib
import dataclasses
import os
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard.preflight import ports, verdicts
from lightning_ddp_guard.preflight.clock import EVIDENT_S, GRACE_S, Clock, Stop
from lightning_ddp_guard.preflight.duties import Duties
from lightning_ddp_guard.preflight.leader import Leader, Replaced
from lightning_ddp_guard.preflight.line import Line, LineError, agent_hosts_store, port_holder
from lightning_ddp_guard.preflight.probe import SILENCE
from lightning_ddp_guard.preflight.records import Check, Member, Order, Seat, parse, states
from lightning_ddp_guard.preflight.voice import Voice, first_on_node
from lightning_ddp_guard.records.codec import encode
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.reporting.folder import new_run_name


def _network() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")
    return ""


class RollCall:
    """One process's part. It is a context manager, and the process group must be made before it is left."""

    def __init__(
        self,
        seat: Seat,
        voice: Voice,
        warn_after: float,
        limit: float,
        versions: str = "",
        checks: Sequence[Check] = (),
    ) -> None:
        self.seat, self.voice = seat, voice
        self.line = Line(seat)
        self.clock = Clock(seat, self.line, voice, warn_after, limit)
        self.me = Member(
            token=secrets.token_hex(8),
            rank=seat.rank,
            world_size=seat.world_size,
            host=socket.gethostname(),
            pid=os.getpid(),
            network=_network(),
            backend=seat.backend,
            versions=versions,
            checks=tuple(checks),
        )
        self.round = ""
        self.leader: Leader | None = None
        self._duties = Duties(seat, voice)
        self._leading = False
        self._ended = ""  # how the round had already ended when this process came to it
        self._told = ""  # the incident that came with an order to stop
        self._failure = LineError(SILENCE, refused=False)

    def __enter__(self) -> "RollCall":
        return self

    def __exit__(self, *_: object) -> None:
        self._duties.close()
        self.line.close()
        self.clock.close()

    @property
    def heard_rank_0(self) -> bool:
        return bool(self._told)

    def start(self) -> None:
        """Apply the port range and, unless this process is the whole job, ``run``."""
        alone = self.seat.world_size == 1
        if fault := ports.apply(self.seat) or (ports.shortage(self.seat, 1, self.me.host) if alone else None):
            self.withdraw(fault)
        if not alone:
            self.run()

    def run(self) -> None:
        """Return once every rank is present and reachable. Otherwise report why not, and raise GuardError."""
        try:
            return self._take_part()
        except Stop as stop:
            incident = stop.incident
        # An incident that has a run was reported for the job by the process that named the run.
        for_job = not incident.run and (self._leading or self.seat.rank <= 1)
        incident = dataclasses.replace(self.with_ranks(incident), run=incident.run or new_run_name())
        for_node = self.speaks_for_node()
        with self.line.briefly(GRACE_S):
            if self.leader:
                self.leader.tell(incident)
        incident = self.voice.report(incident, for_node=for_node, for_job=for_job)
        self._part(GRACE_S)
        raise GuardError(incident)

    def withdraw(self, fault: Incident, patience: float = GRACE_S) -> NoReturn:
        """Report a fault of this process, tell the ranks that turn up within ``patience``, and raise GuardError."""
        for_node = self.speaks_for_node()
        fault = self.voice.report(self.with_ranks(fault), for_node=for_node, for_job=for_node)
        self.me = dataclasses.replace(self.me, fault=fault)
        if patience and self.seat.world_size > 1:
            with self.line.briefly(patience), contextlib.suppress(Stop):
                self._serve()
                while not self._connect():
                    self.line.pause(0.1)
                if self._leading:
                    self.leader = Leader(self.seat, self.me, self.line, self.clock, self._duties)
                    self.leader.open()
                    self.leader.tell(fault)
                while not self._leading and not self._next_order():
                    self.line.pause()
                self._part(patience)
        raise GuardError(fault)

    def with_ranks(self, incident: Incident) -> Incident:
        known = self.leader.members if self.leader else []
        return dataclasses.replace(incident, ranks=incident.ranks or states(known or [self.me]))

    def speaks_for_node(self) -> bool:
        return first_on_node(f"incident {self.seat.master}")

    def _take_part(self) -> None:
        self._serve()
        while True:
            self._reach_master()
            try:
                if self._leading:
                    with contextlib.suppress(Replaced):
                        return self._lead()
                    self._leading, self.leader, self.round = False, None, ""
                return self._follow()
            except LineError as error:
                self.line.hang_up()
                if self.round and not self._ended:
                    raise Stop(verdicts.master_silent(self.seat, self.me, f"left the roll call: {error}")) from None
                self.round = self._ended = ""  # that store was an earlier job's, and this job's is yet to come

    def _serve(self) -> None:
        self._leading = self.seat.rank == 0
        if not self._leading or agent_hosts_store():
            return
        try:
            self.line.serve()
        except RuntimeError as error:
            if "in use" not in str(error):
                raise
            self._leading = False
            holder, is_twin = port_holder(self.seat.master_port)
            with self.line.briefly(GRACE_S):
                while is_twin and self._connect() and not self.round:
                    self._next_order()
                    self.line.pause()
            if not self.round or self._ended:
                self.line.hang_up()
                raise Stop(verdicts.port_taken(self.seat, self.me, holder)) from None

    def _connect(self) -> bool:
        try:
            if not self.line.connected:
                self.line.connect()
        except LineError as error:
            self._failure = error
            return False
        self.me = dataclasses.replace(self.me, address=self.line.address, master=self.line.master)
        return True

    def _reach_master(self) -> None:
        def explain() -> Incident:
            return verdicts.master_unreachable(self.seat, self.me, str(self._failure), self._failure.refused)

        with self.clock.waiting(explain, evident=lambda: self._leading or not self._failure.refused):
            while not self._connect():
                self.clock.pause()

    def _lead(self) -> None:
        self.leader = Leader(self.seat, self.me, self.line, self.clock, self._duties)
        self.round = self.leader.round
        self.leader.gather()
        if warning := verdicts.versions_differ(self.leader.members):
            self.voice.caution(warning)
        self.leader.clear()

    def _follow(self) -> None:
        done = None
        while True:
            order = self._await_order(done)
            if order.step == "stop":
                raise Stop(parse(Incident, self._told))
            answer = self._duties.obey(order, self.me)
            if order.step == "go":
                return
            with self.clock.waiting(self._why_waiting, GRACE_S):
                self.line.post(order.reply_to, encode(answer))
            done = order

    def _await_order(self, done: Order | None) -> Order:
        """Rank 0 holds the limit; the grace lets its verdict arrive first. Its arrival restarts the wait."""
        while True:
            joined = self.round
            with self.clock.waiting(self._why_waiting, GRACE_S if joined and not self._ended else 0):
                while self.round == joined:
                    order = self._next_order()
                    if order and order != done:
                        return order
                    if self._ended == "started" and not agent_hosts_store() and self.clock.waited > EVIDENT_S:
                        raise Stop(verdicts.came_late(self.seat, self.me))
                    self.clock.pause()

    def _next_order(self) -> Order | None:
        """Check in to the current round if that is new, and return the latest order, if any."""
        text = self.line.get(f"{self.round}/to/{self.me.token}") if self.round else ""
        if not text and (current := self.line.get("round")) != self.round:
            self.line.post(f"{current}/members", encode(self.me))
            self.round, self._ended = current, self.line.get(f"{current}/ended")
        if not text:
            return None
        order, self._ended = parse(Order, text), ""
        if order.step == "stop":
            self._told = self.line.get(f"{self.round}/incident")
        return order

    def _why_waiting(self) -> Incident:
        how = "does not answer"
        with self.line.briefly(2):
            text = self.line.get(f"{self.round}/waiting")
            how = "has not joined the job"
            posted = parse(Incident, text) if text else None
            if posted and any((state.rank, state.pid) == (self.me.rank, self.me.pid) for state in posted.ranks):
                return posted
        return verdicts.master_silent(self.seat, self.me, how)

    def _part(self, patience: float) -> None:
        """Leave only when every node has printed."""
        if self.leader:
            self.leader.see_off(patience)
        elif self._told:
            with self.line.briefly(2 * GRACE_S):
                self.line.post(f"{self.round}/printed", self.me.token)
                while not self.line.get(f"{self.round}/ended"):
                    self.line.pause()
                self.line.post(f"{self.round}/gone", self.me.token)
                if self.seat.rank == 0:  # the store may be this process's, though its twin leads
                    self.line.pause(0.5)
