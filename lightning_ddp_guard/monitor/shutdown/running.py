"""The shutdown machine in a running job: what each event means there, and how each action is done."""

import dataclasses
import os
import threading
from collections.abc import Callable

from msgspec import structs

from lightning_ddp_guard._deadlines import TIMING, NoThread, Task
from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard._errors import log, tolerating
from lightning_ddp_guard.diagnosis.rules.rescuer import are_all_at_gates, choose_rescuer, refuse_joint_rescue
from lightning_ddp_guard.monitor.config import Config, SupportsJointRescue
from lightning_ddp_guard.monitor.node import UNSET, Liveness, Node, Topic, processes
from lightning_ddp_guard.monitor.shutdown import stacks
from lightning_ddp_guard.monitor.shutdown.executor import Executor
from lightning_ddp_guard.monitor.shutdown.notices import End, Stop, abridged, forward
from lightning_ddp_guard.monitor.shutdown.timer import ExitTimer
from lightning_ddp_guard.monitor.shutdown.vocabulary import Action, StopEvent, StopPhase
from lightning_ddp_guard.monitor.watchdog.exchange import Exchange
from lightning_ddp_guard.records import Incident
from lightning_ddp_guard.reporting import events, publishing, torchrun
from lightning_ddp_guard.reporting.folder import INCIDENT_FILE
from lightning_ddp_guard.reporting.message import render_ending
from lightning_ddp_guard.reporting.terminal import say

_NO_RESCUE = "No rescue checkpoint"


class Shutdown:
    """One rank's part in stopping a running job.

    The watchdog calls ``advance`` and ``close``, and sets ``verdict`` and ``is_signalled``. The main thread sets
    ``told`` and ``is_holding``, and may read the rest. The slow actions run on threads of their own, and leave the
    writing of notices to the watchdog.

    ``exchange`` gives the way to the mailbox, if there is one and this rank leads its node.
    """

    def __init__(self, node: Node, liveness: Liveness, config: Config, exchange: Callable[[], Exchange | None]) -> None:
        self.told: frozenset[StopEvent] = frozenset()
        self.is_holding = False  # the main thread waits for the stop, so it is not stuck
        self.is_signalled = False  # by a SIGTERM that has no handler
        self.verdict: Incident | None = None  # this rank's own
        self.is_joint = isinstance(config.rescue, SupportsJointRescue)
        self.rescue_thread: int | None = None
        self._node, self._liveness, self._config, self._exchange = node, liveness, config, exchange
        self._local = {rank.rank: rank for rank in node.ranks}
        self._run_folder = os.path.join(config.report_dir, node.run)
        self._all_ended = False
        frozen = f"the job is being stopped, and a call on rank {node.me.rank} has held the GIL for {{}}"
        self._timer = ExitTimer(TIMING.frozen, frozen)
        self._post = node.me.memory.write_notice
        self._forwarded: set[Topic] = set()
        self._claim: Stop | None = None  # what this rank has offered
        self._stop: Stop | None = None  # what the job follows
        self._halt_task: Task[None] | None = None
        self._folder: str | None = None  # as shown, once the report is in it
        self._rescue_outcome = _no_rescue(f"it did not finish within {format_duration(config.rescue_limit)}")
        actions: dict[Action, Callable[[], object]] = {
            Action.CLAIM: self._offer_verdict,
            Action.HALT: self._halt,
            Action.COLLECT_STACKS: self._collect_stacks,
            Action.PRINT: self._print,
            Action.WRITE_REPORT: self._write_report,
            Action.POST_WRITTEN: self._post_written,
            Action.SAVE_CHECKPOINT: self._save_checkpoint,
            Action.POST_RESCUED: self._post_rescued,
            Action.FINISH_REPORT: self._finish_report,
            Action.POST_END: lambda: self._post(Topic.END, End(self._folder)),
            Action.PRINT_ENDING: self._print_ending,
            Action.KILL_SILENT: self._kill_silent,
            Action.POST_OVER: lambda: self._post(Topic.OVER, True),
            Action.EXIT: self._exit,
        }
        self._executor = Executor(self._events, actions, dataclasses.replace(TIMING, rescue=config.rescue_limit))

    @property
    def phase(self) -> StopPhase:
        return self._executor.phase

    @property
    def incident(self) -> Incident | None:
        """The incident on which the job stops, if it does."""
        return None if self._stop is None else self._final_incident()

    def advance(self, all_ended: bool = False) -> None:
        self._all_ended = all_ended
        if self._stop is not None:  # the watchdog keeps every other deadline, and this one is for the watchdog
            self._timer.arm()
        self._executor.advance(self._liveness.now)

    def close(self) -> None:
        """Afterwards it refers to neither its owner nor the Trainer, and only ``phase`` and ``incident`` serve."""
        self._await_halt_task()
        self._timer.disarm()
        self._executor.close()
        self._exchange = lambda: None
        self._config = structs.replace(self._config, rescue=None, on_halt=None)

    def _await_halt_task(self) -> None:
        if self._halt_task is not None:
            self._halt_task.finished(wait=TIMING.tidy)

    # Events

    def _events(self) -> dict[StopEvent, object]:
        node, me, exchange = self._node, self._node.me, self._exchange()
        if exchange is not None:
            forward(node, exchange, self._forwarded)
        self._stop = self._stop or node.notice(Topic.STOP, Stop)
        store_lost = exchange is not None and exchange.lost
        holding: dict[StopEvent, object] = dict.fromkeys(self.told, True)
        holding[StopEvent.FAULT] = self.verdict
        holding[StopEvent.ALL_ENDED] = self._all_ended
        holding[StopEvent.SIGNAL] = self.is_signalled or StopEvent.SIGNAL in holding
        holding[StopEvent.PEER_DEAD] = holding[StopEvent.SIGNAL] and node.has_lost_a_peer()
        holding[StopEvent.MAY_RESCUE] = me.memory.counts.can_rescue and me.memory.watchdog.in_flight != UNSET
        holding[StopEvent.NO_STORE] = node.store is None or store_lost
        if (stop := self._stop) is None:
            return holding
        return holding | {
            StopEvent.STOP: True,
            StopEvent.WRITTEN: node.notice(Topic.WRITTEN, bool),
            StopEvent.RESCUED: node.notice(Topic.RESCUED, str),
            StopEvent.END: node.notice(Topic.END, End),
            StopEvent.OVER: node.notice(Topic.OVER, bool),
            StopEvent.LEADS_NODE: self._liveness.leads(),
            StopEvent.REPORTS: self._reports(),
            StopEvent.RESCUES: stop.rescuer == me.rank or stop.is_joint,
            StopEvent.RESCUE_PLANNED: stop.rescuer is not None,
            StopEvent.REPORTER_HERE: stop.reporter in self._local and not self._is_lost(stop.reporter, store_lost),
            StopEvent.REPORTER_LOST: self._is_lost(stop.reporter, store_lost),
            StopEvent.RESCUER_LOST: stop.rescuer is not None and self._is_lost(stop.rescuer, store_lost),
            StopEvent.ALL_INFORMED: exchange and exchange.all_informed,
            StopEvent.STUCK: me.rank in stop.incident.culprits and not (me.memory.watchdog.blocked or self.is_holding),
        }

    def _is_lost(self, rank: int, store_lost: bool) -> bool:
        return self._liveness.is_gone(self._local[rank]) if rank in self._local else store_lost

    # Actions

    def _offer_verdict(self) -> None:
        assert self.verdict is not None
        rescue, rescuer, refusal = self._config.rescue, None, ""
        if isinstance(rescue, SupportsJointRescue) and rescue.is_wanted():
            refusal = refuse_joint_rescue(self.verdict, rescue.passes_collectives)
            rescuer, refusal = (None, f"{refusal} {rescue.last_checkpoint()}") if refusal else (0, "")
        elif rescue is not None and rescue.is_wanted():
            rescuer, refusal = choose_rescuer(self.verdict, rescue.passes_collectives)
        stamped = publishing.stamp(dataclasses.replace(self.verdict, rescue=refusal), self._node.run)
        self.verdict = publishing.with_source(stamped)
        is_joint, at_gates = self.is_joint and rescuer is not None, are_all_at_gates(self.verdict)
        self._claim = Stop(abridged(self.verdict), self._node.me.rank, rescuer, is_joint, at_gates)
        if exchange := self._exchange():
            exchange.post(Topic.STOP, self._claim)

    def _halt(self) -> None:
        if self._stop is None:
            self._stop = self._claim
            self._post(Topic.STOP, self._stop)
        self._node.me.memory.watchdog.halting = True
        self._node.wake_gates()
        self._timer.arm()
        if self._config.on_halt is not None and self._halt_task is None:
            with tolerating(NoThread, when="leaving this rank's state"):
                self._halt_task = Task(self._config.on_halt, "halt")
        torchrun.write_error_file(self._known_incident())

    def _collect_stacks(self) -> None:
        self.verdict = stacks.with_silent_stacks(self._known_incident(), self._node, self._config.callsites)

    def _print(self) -> None:
        if not self._node.notice(Topic.PRINTED, bool):
            self._emit(show=True, announce=self._reports())
            self._post(Topic.PRINTED, True)

    def _emit(self, *, show: bool, announce: bool) -> None:
        """It comes before the rescue, which a launcher may cut short. Nodes that have lost the store all report."""
        event = events.of_incident(self._known_incident())
        events.emit(event, self._run_folder, show=show, announce=announce, may_repeat=True)

    def _announce_in_reporters_place(self) -> None:
        """A reporter that got as far as writing the report has announced the incident."""
        if not self._reports() and not self._node.notice(Topic.WRITTEN, bool):
            self._emit(show=False, announce=True)

    def _post_written(self) -> None:
        self._announce_in_reporters_place()
        self._post(Topic.WRITTEN, True)

    def _write_report(self) -> None:
        self.verdict = stacks.with_late_stacks(self._known_incident(), self._node)
        self._folder = publishing.save(self.verdict, self._config.report_dir)

    def _save_checkpoint(self) -> None:
        self.rescue_thread = threading.get_ident()
        try:
            if self._config.rescue is None:
                raise RuntimeError(f"rank {self._node.me.rank} has no rescue")
            assert self._stop is not None
            self._rescue_outcome = self._config.rescue.save(
                self._node.run, are_all_at_gates=self._stop.are_all_at_gates
            )
        except Exception as error:
            log.debug("The rescue failed", exc_info=True)
            self._rescue_outcome = _no_rescue((str(error) or type(error).__name__)[:300])

    def _post_rescued(self) -> None:
        """In a joint rescue the first rank to end speaks for all: it has passed the last barrier, or has failed."""
        if not self._node.notice(Topic.RESCUED, str):
            rescue, outcome = self._config.rescue, self._rescue_outcome
            if isinstance(rescue, SupportsJointRescue) and outcome.startswith(_NO_RESCUE):
                outcome += f" {rescue.last_checkpoint()}"
            self._post(Topic.RESCUED, outcome)

    def _finish_report(self) -> None:
        """A rank that stands in for a lost reporter knows less, so it writes only if there is no report."""
        incident, report_dir = self._final_incident(), self._config.report_dir
        self._announce_in_reporters_place()
        if self._reports():
            if self._folder and incident != self.verdict:
                self._folder = publishing.save(incident, report_dir)
        elif os.path.exists(os.path.join(self._run_folder, INCIDENT_FILE)):
            self._folder = publishing.shown(self._run_folder)
        else:
            self._folder = publishing.save(incident, report_dir)
        events.flush()

    def _print_ending(self) -> None:
        end = self._node.notice(Topic.END, End) or End(None)
        say(render_ending(self._final_incident(), self._folder or end.folder))

    def _kill_silent(self) -> None:
        for peer in self._node.peers:
            if peer.has_watchdog and self._liveness.is_silent(peer) and not self._liveness.is_gone(peer):
                say(f"ddp-guard: killing rank {peer.rank}, which is frozen and cannot exit by itself.")
                processes.kill_rank(peer.pid, self._node.pids)

    def _exit(self) -> None:
        self._await_halt_task()
        line = f"ddp-guard: ending rank {self._node.me.rank}, whose main thread is stuck and cannot raise GuardError."
        processes.exit_now(self._node.pids, line)

    # The incident

    def _reports(self) -> bool:
        return self._stop is not None and self._stop.reporter == self._node.me.rank

    def _known_incident(self) -> Incident:
        """In full on the reporter, and abridged elsewhere."""
        assert self._stop is not None
        return self.verdict if self.verdict and self._reports() else self._stop.incident

    def _final_incident(self) -> Incident:
        """With what became of the rescue."""
        assert self._stop is not None
        if self._stop.rescuer is None:
            return self._known_incident()
        outcome = self._node.notice(Topic.RESCUED, str) or _no_rescue(f"rank {self._stop.rescuer} did not answer")
        return dataclasses.replace(self._known_incident(), rescue=outcome)


def _no_rescue(reason: str) -> str:
    return f"{_NO_RESCUE}: {reason}."
