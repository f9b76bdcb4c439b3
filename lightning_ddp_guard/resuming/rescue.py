"""The rescue checkpoint. A rank writes it on a thread of its own, while its main thread is held or blocked.

When a peer is lost in a training step, a GPU's stream waits for good in that step's collective. Under ``resume=True``
the host waits there too, before the optimizer's step. So the host and the device are both still at the last resume
point, and a side stream can copy the state from behind the blocked one.
"""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from lightning_ddp_guard._deadlines import TIMING, now, polling, within
from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.lightning import checkpoint
from lightning_ddp_guard.compat.torch import streams
from lightning_ddp_guard.compat.torch.devices import Blocked, DeviceWatch, on_host
from lightning_ddp_guard.loop import LoopPosition, Order, Scope, Span, Subscriber, points_of
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.reporting.folder import RESCUE_FILE
from lightning_ddp_guard.resuming import blocked_shards
from lightning_ddp_guard.resuming.files import PARTIAL
from lightning_ddp_guard.resuming.points import ResumePointRecorder
from lightning_ddp_guard.resuming.resumer import Resumer
from lightning_ddp_guard.resuming.writer import AllRanks, CheckpointWriter, SideGroup, Team

if TYPE_CHECKING:
    import lightning.pytorch as pl


class Rescue(Subscriber):
    """Saves the training state of a halted ``fit`` from one rank.

    The watchdog calls ``is_wanted``, and a thread of the shutdown ``save``, which may take ``limit`` seconds.
    """

    order = Order.RESUMING
    _guard: Guard
    _writer: CheckpointWriter
    _recorder: ResumePointRecorder | None = None  # under resume=True

    def __init__(self, trainer: "pl.Trainer", report_dir: str, limit: float) -> None:
        self.passes_collectives = False  # whether it can save from behind one that never ends
        self._trainer, self._report_dir, self._limit = trainer, report_dir, limit
        self._device = trainer.strategy.root_device

    def follow(self, guard: Guard, scope: Scope, resumer: Resumer | None) -> None:
        """As soon as the guard has started."""
        scope.patches.set(self, "_guard", guard)
        scope.patches.set(self, "_writer", resumer.writer if resumer else CheckpointWriter(scope, None))
        scope.subscribe(self)
        if resumer is not None:
            scope.patches.set(self, "_recorder", resumer.saver.recorder)
            self.passes_collectives = self._can_pass_collectives()
        if self.passes_collectives and streams.record_event(self._device) is not None:
            scope.subscribe(_WaitForGradients(scope.position, self._device))

    def _can_pass_collectives(self) -> bool:
        return True

    def is_wanted(self) -> bool:
        return bool(self._trainer.global_step > 0)

    def save(self, run: str, *, are_all_at_gates: bool) -> str:
        deadline = now() + 0.9 * self._limit  # so that there is time to say where the local copy is
        streams.use_in_thread(self._device)
        try:
            team, state = self._take_state(are_all_at_gates)
        except Blocked as error:
            raise RuntimeError(
                f"rank {self._trainer.global_rank} was the best placed to write one, but {error}"
            ) from None
        where = self._writer.store(state, team, self._report_dir, os.path.join(run, RESCUE_FILE), deadline)
        return f"Training state saved: {where}"

    def _take_state(self, are_all_at_gates: bool) -> tuple[Team, dict[str, Any]]:
        team, watch = Team(), self._await_main_thread()
        point = self._recorder and self._recorder.settled_point()
        if point and point.reached is not None:
            with self._behind_stream(watch):
                return team, self._writer.take_state(team, on_host)
        watch.await_idle()
        # The main thread may yet reach backward, and enqueue an all_reduce in front of the copies.
        return team, self._writer.take_state(
            team, lambda state: within(math.inf, lambda: on_host(state), meanwhile=watch.count_in_flight)
        )

    def _await_main_thread(self) -> DeviceWatch:
        """The job is halted: a step that is under way may finish, and no other can begin."""
        trainer = self._trainer
        if not any(self._guard.counts.can_rescue for _ in polling(TIMING.optimizer_step)):
            raise RuntimeError(f"rank {trainer.global_rank} is in the middle of an optimizer step")
        if self._recorder is not None and self._recorder.is_paused:
            raise RuntimeError(f"the run had not got beyond {trainer.ckpt_path or 'its start'}")
        return DeviceWatch(self._device, self._guard.has_busy_device)

    @contextlib.contextmanager
    def _behind_stream(self, watch: DeviceWatch) -> Iterator[None]:
        """In the block, copies do not wait for the device. It is shown to be at one step before them and after."""
        assert self._recorder is not None
        point = self._recorder.settled_point()
        if point is None:
            watch.await_idle()
        else:
            watch.await_event(point.reached)
        step = self._trainer.global_step
        with streams.side_stream(self._device):
            yield
        if self._trainer.global_step != step:
            raise RuntimeError(f"rank {self._trainer.global_rank} took a step while its state was copied")


class JointRescue(Rescue):
    """For the sharded strategies: all ranks write the strategy's own checkpoint, as ``save_checkpoint`` would."""

    _last_saved: object = None

    def writing_checkpoint(self, checkpoint: dict[str, Any], path: Any) -> Span:
        yield None
        if not str(path).endswith(PARTIAL):
            self._last_saved = path

    def last_checkpoint(self) -> str:
        last = self._last_saved or self._trainer.ckpt_path
        return f"The last checkpoint is {last}" if last else "This run has saved no checkpoint."

    def _can_pass_collectives(self) -> bool:
        return blocked_shards.is_possible(self._trainer)

    def _take_state(self, are_all_at_gates: bool) -> tuple[Team, dict[str, Any]]:
        if are_all_at_gates:
            self._await_main_thread().await_idle()
            return (team := AllRanks()), self._writer.take_state(team, None)
        team = SideGroup()
        with contextlib.ExitStack() as stack:
            team.each(lambda: stack.enter_context(self._behind_stream(self._await_main_thread())))
            team.each(lambda: stack.enter_context(blocked_shards.dumping(self._trainer)))
            if len(steps := set(team.gather(self._trainer.global_step))) > 1:
                raise RuntimeError(f"the ranks are at different steps, from {min(steps)} to {max(steps)}")
            return team, self._writer.take_state(team, on_host)


class _WaitForGradients(Subscriber):
    """Keeps the host from an optimizer step that a device, blocked in the gradients' collective, will never take."""

    order = Order.RESUMING

    def __init__(self, position: LoopPosition, device: Any) -> None:
        self._position, self._device = position, device

    def backward_ends(self) -> None:
        is_due = not (self._position.is_stepping or self._position.is_accumulating)
        if is_due and (event := streams.record_event(self._device)):
            event.synchronize()


RESCUE = Feature("no rescue checkpoint is written", (*points_of(JointRescue, CheckpointWriter), *checkpoint.DUMPING))
