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
import os
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch.distributed as dist

from lightning_ddp_guard._deadlines import TIMING, polling
from lightning_ddp_guard._errors import GuardError
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.torch import c10d
from lightning_ddp_guard.monitor import process
from lightning_ddp_guard.monitor.collectives.callsites import Callsites
from lightning_ddp_guard.monitor.collectives.intercept import Interceptor
from lightning_ddp_guard.monitor.collectives.recorder import Recorder
from lightning_ddp_guard.monitor.config import Config
from lightning_ddp_guard.monitor.limits import Limits
from lightning_ddp_guard.monitor.node import GENERATION_SHIFT, UNSET, CallState, Node, Topic, fence
from lightning_ddp_guard.monitor.node.dumps import dumping_to
from lightning_ddp_guard.monitor.node.notices import Failure
from lightning_ddp_guard.monitor.position import Position, Section
from lightning_ddp_guard.monitor.shutdown.leaving import leave
from lightning_ddp_guard.monitor.shutdown.vocabulary import Event, Phase
from lightning_ddp_guard.monitor.watchdog.thread import Watchdog
from lightning_ddp_guard.records import Call, Incident, Stage

__all__ = ["UNSET", "Callsites", "Config", "Guard", "Section"]


class Guard:
    """The thread that makes it is the rank's *main thread*, and only that one may use it, signal handlers included.
    ``is_halted``, ``hold`` and ``await_verdict`` are for any thread.

    ``counter`` reads the backend's count of operations.
    """

    running: "Guard | None" = None  # the one that `start` has given this process

    def __init__(self, node: Node, counter: Callable[[], int], config: Config) -> None:
        node.generation += 1
        limits = Limits(config.settings, config.default_limit)
        self.thread: int | None = threading.get_ident()  # None once closed, and in a forked child
        self.backstop = limits.backstop
        self.patches = Patches()  # undone by `close`
        self.counts = node.me.memory.counts  # for the caller to keep up to date
        self._node, self._main, self._callsites = node, node.me.memory.main, config.callsites
        self._cleanup = contextlib.ExitStack()
        self._position = Position(node.me.memory, limits)
        self._recorder = Recorder(node, self._position, config.callsites, counter, self.hold)
        self._watchdog = Watchdog(node, self._recorder, config)
        # These run in every training step, so they are bound here, and cost no further call.
        self.move, self.set_hot, self.is_halted = self._position.move, self._position.set_hot, node.is_halted
        self.start_backward, self.end_backward = self._recorder.start_backward, self._recorder.end_backward
        self.collective = self._recorder.collective  # for a backend that is no ProcessGroup, as in a simulation
        self._open()

    @classmethod
    def start(cls, config: Config) -> "Guard | None":
        """Guard the default process group. Returns None where a guard runs already, or none can: the job goes on."""
        if cls.running is not None:
            return None
        found = process.find_node(config.settings.limit(Stage.STARTUP) or config.default_limit, config.report_dir)
        if found is None:
            return None
        cls.running = guard = cls(*found, config)
        guard._cleanup.enter_context(dumping_to(guard._node.me.memory))
        if dist.group.WORLD is not None:
            Interceptor(guard._recorder).install(guard.patches)
        return guard

    @classmethod
    def current(cls) -> "Guard | None":
        """The running guard, if the caller is on its thread."""
        guard = cls.running
        return guard if guard is not None and guard.thread == threading.get_ident() else None

    # Where the rank is

    @property
    def hook(self) -> str:
        return self._position.place[1]

    @property
    def at_gate(self) -> bool:
        """It can be true only for a signal handler, which has interrupted the wait."""
        return self._main.at_gate

    def enter(self, stage: str, hook: str = "") -> None:
        """Like ``move``, for a stage that lasts: the other nodes learn its limit at once."""
        self.move(stage, hook)
        self._watchdog.announce()

    def note_progress(self) -> None:
        self._main.progress += 1

    @contextlib.contextmanager
    def section(self, section: Section) -> Iterator[None]:
        self._position.enter(section)
        if self._position.gated:
            self._watchdog.announce()
        try:
            yield
        finally:
            self._position.leave()

    # Its collectives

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
            raise RuntimeError("saving it needs the other ranks, as a sharded optimizer does")
        self._watchdog.shutdown.is_holding = True
        self._watchdog.wake()
        self._watchdog.done.wait()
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
        if self._main.state != CallState.INTERRUPTED and not self._watchdog.done.wait(seconds) and self.is_halted():
            self._watchdog.done.wait()
        return self.is_halted() and self._main.state != CallState.INTERRUPTED

    def interrupt(self) -> None:
        """A signal asks the job to end. From here on the guard stands aside, unless a fault came first."""
        self._watchdog.tell(Event.SIGNAL)
        undecided = (Phase.WATCHING, Phase.DOUBTING, Phase.CLAIMING)
        for _ in polling(TIMING.doubt + TIMING.echo):
            if self._watchdog.shutdown.phase not in undecided or self._watchdog.done.is_set():
                break
        if self.is_halted():
            self.hold()
        self._recorder.gating = False
        self._main.state = CallState.INTERRUPTED
        self._node.wake_gates()
        self._watchdog.announce()

    # Opening and closing

    def _open(self) -> None:
        counts, main = self.counts, self._main
        counts.epoch = counts.batch = UNSET
        counts.batches = counts.train_passes = counts.train_batches = counts.eval_passes = counts.eval_batches = 0
        counts.can_rescue = False
        main.thread, main.native_thread = threading.get_ident(), threading.get_native_id()
        self.move(Stage.OTHER)
        main.state = CallState.OPEN
        fence()  # or a peer might see this generation as closed, and take the rank to have left it
        main.generation = self._node.generation
        self._node.me.memory.calls.claimed = self._node.generation << GENERATION_SHIFT
        self._watchdog.start()
        for step in (self._watchdog.stop, self._recorder.retire, self._let_go, self._watchdog.await_end):
            self._cleanup.callback(step)  # they run last first, each even if one before it was interrupted

    def close(self, error: BaseException | None = None, interrupted: bool = False) -> None:
        """End the guarded call. Raises GuardError in place of ``error`` where that only echoes another rank's fault."""
        if self.thread is None:  # a forked child that unwinds its parent's stack
            return
        with self._cleanup:
            self._note_outcome(error, interrupted or isinstance(error, KeyboardInterrupt))
        if (incident := self.incident) and (error is None or c10d.is_link_error(error)):
            raise GuardError(incident) from None

    def _let_go(self) -> None:
        """Undo the patches, and have the wrappers that others have kept do nothing. A forked child needs no more."""
        self.thread = None
        self.patches.undo()
        if Guard.running is self:
            Guard.running = None

    def leave(self) -> None:
        """After ``close``, where the process is about to exit with an error and runs no exit handlers."""
        leave(self._node, uncaught_error=True)

    def _note_outcome(self, error: BaseException | None, interrupted: bool) -> None:
        node, main = self._node, self._main
        main.left_at = max(self._recorder.next_seq(), node.generation << GENERATION_SHIFT)
        node.me.memory.calls.claimed = main.left_at
        fence()  # a rank that is seen to have left must be seen to have got that far
        if interrupted or main.state == CallState.INTERRUPTED:
            main.state = CallState.INTERRUPTED
        elif error is None:
            main.state = CallState.CLOSED
        elif self.is_halted():
            main.state = CallState.FAILED
        else:
            failure = Failure.of(error, node.generation, self._callsites.of_error(error))
            node.me.memory.write_notice(Topic.FAILURE, failure)
            main.state = CallState.FAILED
            self._watchdog.tell(Event.BACKEND_ERROR if failure.from_backend else Event.RAISED)


def _let_go_in_child() -> None:
    if Guard.running is not None:
        Guard.running._let_go()


os.register_at_fork(after_in_child=_let_go_in_child)
