"""``Guard``: one rank's protection for one Trainer call or ``guard()`` block.

It owns the threads, patches and files of that call, and takes them all away in ``close``. The strategies' adapter,
``guard()`` and the tests talk to it, and to nothing behind it::

    guard = Guard.start(config)                        # None where no guard can run
    try:
        guard.enter(Stage.TRAIN)
        guard.move(Stage.TRAIN, "training_step")       # progress
    except BaseException as error:
        guard.close(error)
        raise
    guard.close()
"""

import contextlib
import dataclasses
import functools
import math
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from lightning_ddp_guard._deadlines import TIMING, polling
from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.torch import c10d, groups
from lightning_ddp_guard.monitor import process
from lightning_ddp_guard.monitor.backstop import Backstop
from lightning_ddp_guard.monitor.collectives.callsites import Callsites
from lightning_ddp_guard.monitor.collectives.intercept import Interceptor
from lightning_ddp_guard.monitor.collectives.plain_loop import PlainLoop
from lightning_ddp_guard.monitor.collectives.recorder import Recorder
from lightning_ddp_guard.monitor.config import Config
from lightning_ddp_guard.monitor.limits import Limits
from lightning_ddp_guard.monitor.node import GENERATION_SHIFT, UNSET, CallState, Node, Topic, fence, index_of
from lightning_ddp_guard.monitor.node.dumps import dumping_to
from lightning_ddp_guard.monitor.node.failures import failure_of
from lightning_ddp_guard.monitor.node.notices import Failure
from lightning_ddp_guard.monitor.node.sigterm import SigtermTrap
from lightning_ddp_guard.monitor.node.wakeup import wakeups_sent
from lightning_ddp_guard.monitor.position import Position, Section
from lightning_ddp_guard.monitor.shutdown.timer import ExitTimer
from lightning_ddp_guard.monitor.shutdown.vocabulary import StopEvent, StopPhase
from lightning_ddp_guard.monitor.watchdog.thread import Watchdog, stand_down
from lightning_ddp_guard.records import Call, Facts, Incident, Stage

__all__ = ["UNSET", "Callsites", "Config", "ExitTimer", "Guard", "Section", "wakeups_sent"]


class Guard:
    """The thread that makes it is the rank's *main thread*, and only that one may use it, signal handlers included.
    ``is_halted``, ``has_busy_device``, ``hold`` and ``await_verdict`` are for any thread.

    ``counter`` reads the backend's count of operations.
    """

    running: "Guard | None" = None  # the one that `start` has given this process

    def __init__(self, node: Node, counter: Callable[[], int], config: Config) -> None:
        node.generation += 1
        limits = Limits(config.settings, config.default_limit)
        self.thread: int | None = threading.get_ident()  # None once closed, and in a forked child
        self.backstop = Backstop(limits.backstop)
        self.main_devices: frozenset[str] | None = None  # their types, if the world group has a second backend
        self.patches = Patches()  # undone by `close`
        self.counts = node.me.memory.counts  # for the caller to keep up to date
        self.run_folder = os.path.join(config.report_dir, node.run)
        self.facts = Facts()  # changed by `note`
        self._node, self._main, self._callsites = node, node.me.memory.main, config.callsites
        self._failure = ""  # to start the watchdog, without which the rest still serves its callers
        self._has_rescue = config.rescue is not None
        self._cleanup, self._dumps, self._trap = contextlib.ExitStack(), contextlib.ExitStack(), SigtermTrap()
        self._position = Position(node.me.memory, limits)
        hold = functools.partial(Guard.hold, weakref.proxy(self))  # a bound method would make a cycle
        self._recorder = Recorder(node, self._position, config.callsites, counter, hold)
        self._watchdog = Watchdog(node, self._recorder, config, self._trap)
        # These run in every training step, so they are bound here, and cost no further call.
        self.move, self.is_halted = self._position.move, node.is_halted
        self.start_hot_loop = functools.partial(self._position.set_hot, True)
        self.has_busy_device, self.is_preempted = node.has_busy_device, node.is_preempted
        self.start_backward, self.end_backward = self._recorder.start_backward, self._recorder.end_backward
        self.collective = self._recorder.collective  # for a backend that is no ProcessGroup, as in a simulation
        self._open()

    @classmethod
    def start(cls, config: Config) -> "Guard | None":
        """Guard the default process group. Returns None where a guard runs already, or none can: the job goes on."""
        if cls.running is not None:
            return None
        patience = config.settings.limit(Stage.STARTUP) or config.default_limit
        found = process.find_node(patience, config.report_dir, config.device)
        if found is None:
            return None
        node, backend = found
        guard = None
        try:
            cls.running = guard = cls(node, backend.counter, config)
            guard._install(backend)
            failure = guard._failure
        except Exception as error:
            failure = failure_of(node.me.rank, error)
        if node.generation > 1:  # the others do not wait here, and go on with guards that have stood down
            if failure:
                stand_down(node, failure)
            return guard
        with contextlib.ExitStack() as undo:
            if guard is not None:
                undo.callback(guard.close)
            failure = process.confirm(node, failure, patience)
            if not failure:
                undo.pop_all()
                return guard
        process.go_unguarded(failure)
        return None

    @classmethod
    def current(cls) -> "Guard | None":
        """The running guard, if the caller is on its thread."""
        guard = cls.running
        return guard if guard is not None and guard.thread == threading.get_ident() else None

    # Where the rank is

    @property
    def run(self) -> str:
        """The name of the run's folder."""
        return self._node.run

    @property
    def at_gate(self) -> bool:
        """It can be true only for a signal handler, which has interrupted the wait."""
        return self._main.at_gate

    def enter(self, stage: str, hook: str = "") -> None:
        """Like ``move``, for a stage that lasts: the other nodes learn its limit at once."""
        self.move(stage, hook)
        self._note_limit()
        self._watchdog.announce()

    def follow_plain_loop(self, *, unasked: bool) -> None:
        """No Trainer will say where the rank is. A script that has not asked for a guard marks no hot loop either."""
        PlainLoop(self._node, self._recorder, self._position).install(self.patches)
        self._recorder.guesses_hot_loops = unasked
        self.note(unasked=unasked)

    def follow_timeouts(self) -> None:
        """Scripts keep a group with a long timeout for their long waits, and the default limit must not cut those."""

        def note(timeout: timedelta, of_world: bool) -> None:
            (world, longest), seconds = self.facts.timeouts or (0.0, 0.0), timeout.total_seconds()
            timeouts = max(world, seconds * of_world), max(longest, seconds)
            if timeouts != self.facts.timeouts and self.thread == threading.get_ident():
                self.note(timeouts=timeouts)

        note(max(self.backstop.own_timeouts.values(), default=timedelta()), False)
        groups.on_timeout(self.patches, note)

    def end_hot_loop(self) -> None:
        """Every rank has been through this training batch, so none is still in an earlier stage with no limit."""
        self._position.set_hot(False)
        if self.backstop.is_lifted:
            self.backstop.lift(False)
            self._note_limit()

    def _note_limit(self) -> None:
        if math.isinf(self._node.me.memory.place().limit):
            self.backstop.lift(True)

    def note_progress(self) -> None:
        self._main.progress += 1

    def note(self, **facts: Any) -> None:
        """Set some of the rank's ``Facts``. It is too slow for every step."""
        self.facts = dataclasses.replace(self.facts, **facts)
        self._node.me.memory.write_notice(Topic.FACTS, self.facts)

    @property
    def sections(self) -> tuple[Section, ...]:
        return self._position.sections

    def enter_section(self, section: Section) -> None:
        self._position.enter(section)
        self._note_limit()
        if self._position.gated:
            self._watchdog.announce()

    def leave_section(self, section: Section) -> None:
        """It may have been entered under an earlier guard, or under none."""
        if not any(each is section for each in self.sections):
            return
        self._position.leave()
        if section.gated is False and self.backstop.is_lifted:  # the user's own training step
            self.backstop.lift(False)
        self._note_limit()

    # Its collectives

    @property
    def reached(self) -> int:
        """How many of the world group's it has entered."""
        return index_of(self._recorder.numbering.next())

    @contextlib.contextmanager
    def named(self, name: str) -> Iterator[None]:
        """Give the collectives in the block a name that the gate compares."""
        before, self._recorder.name = self._recorder.name, name
        try:
            yield
        finally:
            self._recorder.name = before

    def observe(self, patches: Patches, observer: Callable[[Call], None]) -> None:
        """Until ``patches`` are undone, tell ``observer`` of the main thread's collectives outside ``named``."""
        patches.set(self._recorder, "observer", observer)

    # Stopping

    @property
    def incident(self) -> Incident | None:
        """The incident on which the job has been stopped, if any."""
        return self._watchdog.shutdown.incident

    def hold(self) -> None:
        """The job is halted: stay until the report and the rescue are done, then raise GuardError."""
        if threading.get_ident() == self._watchdog.shutdown.rescue_thread:
            if self._watchdog.shutdown.is_joint:
                return
            raise RuntimeError("saving it needs the other ranks, as a sharded optimizer does")
        self._watchdog.shutdown.is_holding = True
        self._watchdog.wake()
        self._await_done(math.inf)
        if incident := self.incident:
            raise GuardError(incident) from None

    def stop(self, incident: Incident) -> NoReturn:
        """Stop the job on an incident that every rank has arrived at by itself."""
        self._watchdog.shutdown.is_holding = True
        if self._node.index == 0:
            self._watchdog.proposal = incident
        self.await_verdict(TIMING.report)
        raise GuardError(self.incident or incident) from None

    def await_verdict(self, seconds: float) -> bool:
        """Wait that long for the job to be halted and, if it is, for its report and rescue. Returns whether it is."""
        if self._main.state != CallState.INTERRUPTED and not self._await_done(seconds) and self.is_halted():
            self._await_done(math.inf)
        return self.is_halted() and self._main.state != CallState.INTERRUPTED

    def _await_done(self, seconds: float) -> bool:
        return any(self._watchdog.done for _ in polling(seconds))

    def preempt(self) -> bool:
        """A signal asks the job to save and end, and all ranks are told. Returns False if it may answer a fault."""
        node = self._node
        is_well = not (node.is_halted() or node.has_lost_a_peer() or node.has_stood_down())
        if self.thread is None or self._main.state != CallState.OPEN or not is_well:
            return False
        node.me.memory.watchdog.preempted = node.generation
        self._watchdog.wake()
        return True

    def interrupt(self) -> bool:
        """A signal asks the job to end. Returns whether the guard stands aside: it does unless a fault came first."""
        self._watchdog.tell(StopEvent.SIGNAL)
        undecided = (StopPhase.WATCHING, StopPhase.DOUBTING, StopPhase.LINGERING, StopPhase.CLAIMING)
        for _ in polling(TIMING.doubt + TIMING.echo):
            if self._watchdog.shutdown.phase not in undecided or self._watchdog.done:
                break
        if self.is_halted():
            # An optimizer step is let finish, for the rescue's sake, and a call that is closing waits by itself.
            if self._main.state == CallState.OPEN and (self.counts.can_rescue or not self._has_rescue):
                self.hold()
            return False
        self._recorder.gating = False
        self._main.state = CallState.INTERRUPTED
        self._node.wake_gates()
        self._watchdog.announce()
        return True

    # Opening and closing

    def _open(self) -> None:
        counts, main = self.counts, self._main
        counts.epoch = counts.batch = UNSET
        counts.batches = counts.train_passes = counts.train_batches = counts.eval_passes = counts.eval_batches = 0
        counts.backwards, counts.can_rescue = 0, False
        self.note()
        main.thread, main.native_thread = threading.get_ident(), threading.get_native_id()
        self.enter(Stage.OTHER)
        main.state = CallState.OPEN
        fence()  # or a peer might see this generation as closed, and take the rank to have left it
        main.generation = self._node.generation
        self._node.me.memory.calls.claimed = self._node.generation << GENERATION_SHIFT
        try:
            self._watchdog.start()
        except Exception as error:
            self._failure = failure_of(self._node.me.rank, error)
        retire = self._recorder.numbering.retire
        self._cleanup.callback(self._callsites.close)
        self._cleanup.callback(self._recorder.device.clear)
        for step in (self._watchdog.stop, retire, self.backstop.restore, self._let_go, self._watchdog.await_end):
            self._cleanup.callback(step)  # they run last first, each even if one before it was interrupted

    def _install(self, backend: groups.MainBackend) -> None:
        self.main_devices = backend.devices
        try:
            self._dumps.enter_context(dumping_to(self._node.me.memory))
            if dist.group.WORLD is not None:
                Interceptor(self._recorder, backend).install(self.patches)
                self.backstop.install(self.patches)
        except Exception:
            self.patches.undo()
            raise

    def stand_down(self, error: Exception) -> None:
        """The caller could not set up its own part. Every gate opens, and every rank's watchdog ends."""
        stand_down(self._node, failure_of(self._node.me.rank, error))

    def close(self, error: BaseException | None = None, *, interrupted: bool = False, is_noted: bool = False) -> None:
        """End the guarded call. Raises GuardError in place of ``error`` where that only echoes another rank's fault.

        ``is_noted`` says that the same error has ended the guarded call before this one.
        """
        if self.thread is None:  # a forked child that unwinds its parent's stack
            return
        # What follows a death need not come from the backend: a launcher signals a rank's DataLoader workers too.
        is_echo = error is not None and (c10d.is_link_error(error) or self._node.has_lost_a_peer())
        with self._cleanup:
            self._note_outcome(error, interrupted or isinstance(error, KeyboardInterrupt), is_echo, is_noted)
        if error is not None or self.incident:
            process.watch_exit()
        if (incident := self.incident) and (error is None or is_echo):
            raise GuardError(incident) from None

    def _let_go(self) -> None:
        """Undo the patches, and have the wrappers that others have kept do nothing. A forked child needs no more."""
        self.thread = None
        self.patches.undo()
        self._dumps.close()
        self._trap.close()
        if Guard.running is self:
            Guard.running = None

    @staticmethod
    def can_start_alone() -> bool:
        """Whether ``start`` needs no rendezvous with the other ranks."""
        return not dist.is_initialized() or process.has_joined()

    def leave(self) -> None:
        """After ``close``, where the process is about to exit with an error and runs no exit handlers."""
        process.leave_node(self._node, uncaught_error=True)

    def _note_outcome(self, error: BaseException | None, interrupted: bool, is_echo: bool, is_noted: bool) -> None:
        node, main = self._node, self._main
        main.left_at = max(self._recorder.numbering.next(), node.generation << GENERATION_SHIFT)
        node.me.memory.calls.claimed = main.left_at
        fence()  # a rank that is seen to have left must be seen to have got that far
        if interrupted or main.state == CallState.INTERRUPTED:
            main.state = CallState.INTERRUPTED
        elif error is None:
            main.state = CallState.CLOSED
        elif self.is_halted() or is_noted:
            main.state = CallState.FAILED
        else:
            failure = Failure.of(error, node.generation, is_echo, self._callsites.of_error(error))
            node.me.memory.write_notice(Topic.FAILURE, failure)
            main.state = CallState.FAILED
            self._watchdog.tell(StopEvent.BACKEND_ERROR if is_echo else StopEvent.RAISED)


# A forked child is no rank. It starts with SIGTERM blocked, so that it has let go before a handler of ours can run.
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM}) if Guard.running else None


def _after_fork() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _let_go_in_child() -> None:
    try:
        if Guard.running is not None:
            Guard.running._let_go()
    finally:
        _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_let_go_in_child)
