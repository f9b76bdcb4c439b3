"""One process's part in the roll call: reach the master, check in, and carry out rank 0's orders.

Only what rank 0 writes to this process proves that a round is of this attempt. Until then the round may be one that an
earlier attempt left in the store, so the process neither believes its verdict nor offers one to it.

The others wait for every process. So one that fails by an error of the guard's own starts again *passively*: it checks
in and answers, and does nothing else. The job then goes on unguarded.
"""

import contextlib
import dataclasses
import math
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import NoReturn

import torch
from msgspec import structs

from lightning_ddp_guard._deadlines import TIMING, now
from lightning_ddp_guard._errors import GuardError, tolerating
from lightning_ddp_guard.compat.lightning.trees import TREES
from lightning_ddp_guard.monitor import process
from lightning_ddp_guard.monitor.node.failures import failure_of, require_descriptors
from lightning_ddp_guard.preflight.network import interfaces, ports, probes
from lightning_ddp_guard.preflight.network.host import HostNetwork
from lightning_ddp_guard.preflight.publisher import Publisher, first_on_node
from lightning_ddp_guard.preflight.records import (
    CheckResult,
    Instruction,
    Member,
    Placement,
    RollCallTopic,
    Step,
    states,
)
from lightning_ddp_guard.preflight.rollcall import verdicts
from lightning_ddp_guard.preflight.rollcall.coordinator import Coordinator, Replaced
from lightning_ddp_guard.preflight.rollcall.shutdown import StartupShutdown
from lightning_ddp_guard.preflight.rollcall.waits import StartFailed, Waits
from lightning_ddp_guard.records import Incident
from lightning_ddp_guard.store import server
from lightning_ddp_guard.store.client import StoreClient, StoreError
from lightning_ddp_guard.store.rendezvous import Rendezvous


class RollCall:
    """A context manager that holds the store open. The process group must be made before it is left.

    One thread uses it at a time: the main thread, or the watch while the main thread is in ``init_process_group``.
    """

    def __init__(
        self,
        place: Placement,
        publisher: Publisher,
        warn_after: float,
        limit: float,
        checks: Sequence[CheckResult] = (),
    ) -> None:
        self.place, self._publisher = place, publisher
        self.client = StoreClient("ddp_guard/rollcall")
        self.rendezvous = Rendezvous(self.client)
        self.waits = Waits(place, self.client, publisher, warn_after, limit)
        where = socket.gethostname(), os.getpid(), interfaces.namespace_id()
        me = Member(self.rendezvous.token, place.rank, place.world_size, *where)
        self.me = structs.replace(me, backend=place.backend, versions=versions_in_use(), checks=tuple(checks))
        self.coordinator: Coordinator | None = None
        self.ordered_to_stop = False
        self.failure = ""  # why this process is passive, if it is
        self._host = HostNetwork(place)
        self._server: object = None
        self._started: bool | None = None  # RollCallTopic.STARTED, if the round was over when this process came to it
        # Of the last attempt to connect. The error itself would hold every frame of the Trainer call in a cycle.
        self._unreached = probes.describe(TimeoutError())
        self._was_refused = False  # by a host that is up, as opposed to one that is unknown, silent or walled off

    def __enter__(self) -> "RollCall":
        return self

    def __exit__(self, *_: object) -> None:
        self._host.close()
        self.client.disconnect()
        self.let_go_of_server()
        self.waits.close()

    def let_go_of_server(self) -> None:
        self._server = None

    @property
    def members(self) -> list[Member]:
        """The processes that this one knows of: rank 0 knows all that have checked in."""
        return self.coordinator.members if self.coordinator else [self.me]

    def run(self) -> None:
        """Apply the port range, and return once every rank is present and reachable. Otherwise raise GuardError."""
        try:
            try:
                self._run_checks()
            except (StartFailed, GuardError, Warning):  # a warning is raised where the user has asked for that
                raise
            except Exception as error:
                self._run_passively(failure_of(self.place.rank, error))
        except StartFailed as failure:
            raise GuardError(self._end_roll_call(failure.incident, TIMING.startup_grace)) from None

    def _run_checks(self) -> None:
        if fault := ports.apply(self.place):
            self.withdraw(fault)
        if self.place.world_size > 1:
            # The store's host has two connections from each rank until the group is made: the guard's and torch's.
            require_descriptors(2 * self.place.world_size if self.place.rank == 0 else 0)
            self._take_part()
        elif fault := ports.shortage(self.place, 1):
            self.withdraw(fault)

    def _run_passively(self, failure: str) -> None:
        self.failure, self._host.is_passive = failure, True
        if self.place.world_size == 1:
            return
        process.note_failure(failure)
        # A process that cannot even reach the store will fail in init_process_group, with torch's own error.
        with tolerating(OSError, RuntimeError, when="taking part in the roll call passively"):
            self._host.close()
            self._take_part()
        self.client.disconnect()

    def withdraw(self, fault: Incident, patience: float = TIMING.startup_grace) -> NoReturn:
        """Report a fault of this process, tell the ranks that turn up within ``patience``, and raise GuardError.

        It closes what it opens, so it needs no ``with`` block around it.
        """
        fault = self.stop(fault, patience)
        if patience and self.place.world_size > 1:
            # A member that checks in with a fault makes rank 0 stop the job.
            self.me = structs.replace(self.me, fault=fault)
            self.waits.warn_after, self.waits.cutoff = math.inf, now() + patience
            with self:
                with contextlib.suppress(StartFailed):  # which is how it ends
                    self._take_part()
                self._end_roll_call(fault, patience)
        raise GuardError(fault)

    def stop(
        self, fault: Incident, patience: float, returned: Callable[[], bool] = lambda: True, may_announce: bool = True
    ) -> Incident:
        """Stop the job together with the other ranks, and return its verdict. See ``StartupShutdown`` for the rest."""
        fault = dataclasses.replace(fault, ranks=fault.ranks or states(self.members))
        for_node = self.me.fault is None and first_on_node(f"incident {self.place.master}")
        shutdown = StartupShutdown(
            self.rendezvous, self.coordinator, self._publisher, fault, patience, for_node, may_announce
        )
        return shutdown.run(returned)

    def _end_roll_call(self, fault: Incident, patience: float) -> Incident:
        if self.ordered_to_stop:
            patience = 2 * TIMING.startup_grace  # to outlast rank 0's
        elif self.coordinator is None:
            self.client.disconnect()
        # Where rank 0 cannot be heard, rank 1 speaks for the job.
        verdict = self.stop(fault, patience, may_announce=self.place.rank <= 1)
        if self.ordered_to_stop and self._server:  # the other rank 0, which coordinates, may be using this store
            time.sleep(TIMING.hang_up / 2)
        return verdict

    # Reaching the store

    def _take_part(self) -> None:
        """Return when the ranks are let go, or raise StartFailed."""
        coordinates = self.place.rank == 0 and self._serve()
        while True:
            self._reach_master(coordinates)
            try:
                if coordinates:
                    with contextlib.suppress(Replaced):
                        return self._coordinate()
                    coordinates, self.coordinator, self.rendezvous.round = False, None, ""
                return self._follow()
            except StoreError as error:
                self.client.disconnect()
                if self._in_open_round():
                    raise StartFailed(verdicts.master_silent(self.place, f"left the roll call: {error}")) from None
                self.rendezvous.round, self._started = "", None  # that store was an earlier job's: await this job's

    def _serve(self) -> bool:
        """Open the store. Returns False if another rank 0 has, and this process has checked in to its round."""
        try:
            if not server.agent_hosts_store() and self._server is None:
                self._server = server.serve(self.place.master_port)
            return True
        except RuntimeError as error:
            if "in use" not in str(error):
                raise
        holder, same_script = server.port_holder(self.place.master_port)
        with self.client.briefly(TIMING.startup_grace):
            while same_script and self._connect() and not self._check_in():
                self.client.pause()
        if not self._in_open_round():
            raise StartFailed(verdicts.port_taken(self.place, self.me, holder))
        return False

    def _reach_master(self, coordinates: bool) -> None:
        def explain() -> Incident:
            return verdicts.master_unreachable(self.place, self.me, self._unreached, self._was_refused)

        with self.waits.explaining(explain, evident=lambda: coordinates or not self._was_refused):
            while not self._connect():
                self.waits.pause()

    def _connect(self) -> bool:
        """Try once. A plain socket goes first: it tells why it failed, where the store would retry in silence."""
        if self.client.connected:
            return True
        try:
            address, master = self.client.run(lambda: probes.dial(self.place.master_address, self.place.master_port))
            self.client.connect(master, self.place.master_port)
        except OSError as error:
            if probes.is_shortage(error):
                if not self.failure:
                    raise
                self.client.connect(self.place.master_address, self.place.master_port)
                return True
            self._unreached, self._was_refused = probes.describe(error), isinstance(error, ConnectionError | StoreError)
            return False
        self.me = structs.replace(self.me, address=address, master=master)
        return True

    # The round

    def _coordinate(self) -> None:
        if self.coordinator is None:
            self.coordinator = Coordinator(self.place, self.me, self.rendezvous, self.waits, self._host)
        self.coordinator.gather()
        if self.failure:
            self.coordinator.dismiss()
            return
        if warning := verdicts.versions_differ(self.members):
            self._publisher.warn(warning)
        self.coordinator.release()

    def _follow(self) -> None:
        order = self._await_order(done=None)
        while order.step is not Step.GO:
            answer = self._host.carry_out(order, self.me)
            with self.waits.explaining(self._why_waiting, TIMING.startup_grace):
                self.rendezvous.post(order.reply_to, answer)
            order = self._await_order(done=order)
        self._host.carry_out(order, self.me)
        if order.hang_up:
            self.client.disconnect()

    def _await_order(self, done: Instruction | None) -> Instruction:
        """Rank 0 holds the limit, and the grace lets its verdict arrive first. A new round restarts the wait."""
        while True:
            with self.waits.explaining(self._why_waiting, TIMING.startup_grace if self._in_open_round() else 0):
                while (order := self._receive()) or not self._check_in():
                    if order and order != done:
                        return order
                    if self._started and not server.agent_hosts_store() and self.waits.waited > TIMING.evident:
                        raise StartFailed(verdicts.came_late(self.place, self.me))
                    self.waits.pause()

    def _receive(self) -> Instruction | None:
        """The latest order, if any. One to stop raises StartFailed."""
        order = self.rendezvous.receive(Instruction)
        if order:
            self._started = None  # whatever has become of the round, it is this attempt's
            if order.step is Step.STOP and (verdict := self.rendezvous.get(RollCallTopic.VERDICT, Incident)):
                self.ordered_to_stop = True
                raise StartFailed(verdict)
        return order

    def _check_in(self) -> bool:
        """Join the current round. Returns False if there is none that is new."""
        joined = self.rendezvous.check_in(self.me)
        if joined:
            self._started = self.rendezvous.get(RollCallTopic.STARTED, bool)
        return joined

    def _in_open_round(self) -> bool:
        return bool(self.rendezvous.round) and self._started is None

    def _why_waiting(self) -> Incident:
        """Rank 0's reason, if it counts this process among those who wait: otherwise it is an earlier attempt's."""
        how = "does not answer"
        with self.client.briefly(TIMING.startup_answer):
            posted = self.rendezvous.get(RollCallTopic.WAITING, Incident)
            how = "has not joined the job"
            if posted and any((state.rank, state.pid) == (self.me.rank, self.me.pid) for state in posted.ranks):
                return posted
        return verdicts.master_silent(self.place, how)


def versions_in_use() -> str:
    """Those of torch and of the Lightning that is imported; or, as under ``ddp-guard doctor``, that is installed."""
    imported = {sys.modules[tree].__version__ for tree in TREES if tree in sys.modules}
    parts = [f"torch {torch.__version__}"]
    with tolerating(metadata.PackageNotFoundError, when="looking for Lightning"):
        parts.append(f"Lightning {' and '.join(sorted(imported)) or metadata.version('lightning')}")
    return ", ".join(parts)
