"""The checkpoints that the ranks save together of their own accord: on SIGTERM, and when training ends.

A healthy step makes no collective for it. Once a rank has heard from the guard that some rank got a SIGTERM, it *parks*
between two batches for a moment. When all ranks are parked at once they are at the same step, and they save and exit.
A rank that has waited in vain goes on, since another may be waiting for it in a collective.
"""

import itertools
import os
import signal
from typing import Any, NoReturn

from lightning_ddp_guard._deadlines import TIMING, now, polling
from lightning_ddp_guard.compat.lightning import trainer as private
from lightning_ddp_guard.compat.torch import c10d
from lightning_ddp_guard.loop import Order, Scope, Span, Subscriber
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.reporting import events
from lightning_ddp_guard.reporting.folder import RESCUE_FILE
from lightning_ddp_guard.reporting.terminal import say
from lightning_ddp_guard.resuming import job
from lightning_ddp_guard.resuming.index import FOLDER
from lightning_ddp_guard.resuming.saving import Saver
from lightning_ddp_guard.resuming.writer import AllRanks, CheckpointWriter, NotSaved
from lightning_ddp_guard.store.client import StoreClient

EXIT_STATUS = 128 + signal.SIGTERM
# The store keeps a letter each time that a rank parks for the first time, parks again, or goes on.
_FIRST, _AGAIN, _GONE = "F", "A", "G"


def were_all_parked(letters: str, ranks: int) -> bool:
    """At any one time. That never becomes false, so every rank comes to the same answer."""
    return ranks in itertools.accumulate(-1 if letter == _GONE else 1 for letter in letters)


class Preemption(Subscriber):
    """Ends one ``fit`` on SIGTERM, with no step lost."""

    order = Order.RESTORING

    def __init__(self, guard: Guard, scope: Scope, saver: Saver, writer: CheckpointWriter) -> None:
        self._guard, self._trainer, self._position, self._hooks = guard, scope.trainer, scope.position, scope.hooks
        self._saver, self._writer, self._team = saver, writer, AllRanks()
        self._have_met = False
        self._left_at: float | None = None  # when this rank last went on
        scope.patches.set(saver.recorder, "is_interrupted", guard.is_preempted)
        scope.patches.set(saver.recorder, "interrupt", self._park)
        scope.subscribe(self)

    def take_signal(self, number: int) -> bool:
        """In Lightning's handler. Returns whether the signal is a pre-emption, and so no longer Lightning's affair."""
        if number != signal.SIGTERM or private.requeues_on(self._trainer, number) or not self._guard.preempt():
            return False
        # Launchers signal a loader's workers too, and torch's handler would raise wherever the rank then is.
        if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        return True

    # The events

    def fitting(self) -> Span:
        """The loops have been left by the time of the save, and whatever they had put in place is gone."""
        try:
            yield None
        except SystemExit:
            if self._have_met:
                self._save_and_tell()
            raise

    def evaluation_batch(self, batch: Any, index: int, loader: int) -> Span:
        return self.ending_loader()

    def ending_loader(self) -> Span:
        if self._position.owes_validation and self._guard.is_preempted():
            self._park()
        yield None

    def ending_training(self) -> Span:
        """What follows, such as ``test``, may fail. The restart then has nothing to train again."""
        if not self._position.hook:
            if any(self._team.gather(self._guard.is_preempted())):
                self._exit()
            if not job.is_hosted():
                self._save_last_step()
        yield None

    # Meeting and saving

    def _park(self) -> None:
        if self._saver.recorder.is_paused:
            return
        store, ranks = (
            StoreClient(f"ddp-guard/{self._saver.entry.attempt}", c10d.default_store()),
            self._trainer.world_size,
        )
        is_first = self._left_at is None
        patience = max(TIMING.meeting, 0 if self._left_at is None else now() - self._left_at)
        with store.briefly(patience + TIMING.store_lost):
            store.append("parked", _FIRST if is_first else _AGAIN)
            for _ in polling(patience):
                letters = store.get("parked").decode()
                is_in_vain = self._guard.is_halted() or (not is_first and letters.count(_FIRST) < ranks)
                if is_in_vain or were_all_parked(letters, ranks):
                    break
            store.append("parked", _GONE)
            self._have_met = were_all_parked(store.get("parked").decode(), ranks)
        if self._have_met:
            self._exit()
        self._left_at = now()

    def _exit(self) -> NoReturn:
        self._have_met = True
        self._position.end_on_sigterm()
        raise private.sigterm_exit(self._trainer, EXIT_STATUS)

    def _save_last_step(self) -> None:
        index = self._saver.index
        _, failure = self._save(index.report_dir, os.path.join(FOLDER, index.job, f"{self._saver.entry.attempt}.ckpt"))
        if failure and self._trainer.is_global_zero:
            say(f"ddp-guard: warning: a restart would train again what no checkpoint holds: {failure}.")

    def _save_and_tell(self) -> None:
        began = now()
        where, failure = self._save(self._saver.entry.report_dir, os.path.join(self._guard.run, RESCUE_FILE))
        if self._trainer.is_global_zero:
            event = events.of_preemption(self._trainer.global_step, where, failure, now() - began)
            events.emit(event, self._guard.run_folder)
            events.flush()
        private.stop_watching_children(self._trainer)
        self._team.gather(None)  # a launcher kills every rank once one has exited

    def _save(self, report_dir: str, name: str) -> tuple[str, str]:
        """Returns where it is and, on all ranks alike, what went wrong. Both are empty if there was no need."""
        trainer, team = self._trainer, self._team
        is_needed = trainer.is_global_zero and trainer.global_step > 0 and not self._saver.has_saved_this_step()
        if not any(team.gather(is_needed)):
            return "", ""
        assert self._hooks.tracker is not None
        with self._hooks.tracker.saving():
            try:
                state = self._writer.take_state(team, None)
                return self._writer.store(state, team, report_dir, name, now() + TIMING.rescue), ""
            except NotSaved as error:
                return "", str(error)[:300]
