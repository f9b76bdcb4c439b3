"""``resume=True`` in one ``fit``: which checkpoint it loads, and whether that stays right as the run is set up.

Lightning loads the weights before it makes the optimizers and the loaders, and a later load would come after hooks
that copy them. So the checkpoint is chosen by what is known then, and confirmed as each further part becomes known.
"""

import contextlib
import secrets
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

from msgspec import Struct, structs

from lightning_ddp_guard._deadlines import TIMING, polling
from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.lightning import checkpoint as private
from lightning_ddp_guard.compat.lightning import results
from lightning_ddp_guard.compat.lightning.hooks import restores_own_state
from lightning_ddp_guard.compat.torch import pruning, streams
from lightning_ddp_guard.compat.torch.data import have_states
from lightning_ddp_guard.compat.torch.loading import StandIns
from lightning_ddp_guard.compat.torch.reducer import GradientOrder
from lightning_ddp_guard.loop import Instead, Order, Scope, Span, Subscriber, points_of
from lightning_ddp_guard.loop.position import MOVING
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import group_by, name_ranks
from lightning_ddp_guard.reporting import events
from lightning_ddp_guard.reporting.publishing import shown
from lightning_ddp_guard.reporting.terminal import say
from lightning_ddp_guard.resuming import blocked_shards, choice, job, lease, loaders, stock_callbacks
from lightning_ddp_guard.resuming.ending import TrainedRun
from lightning_ddp_guard.resuming.finding import CheckpointFinder, Found
from lightning_ddp_guard.resuming.index import CheckpointIndex, IndexEntry
from lightning_ddp_guard.resuming.initial import InitialState
from lightning_ddp_guard.resuming.launches import IndexLocation, locate_index
from lightning_ddp_guard.resuming.points import BatchPhase, ResumePointRecorder
from lightning_ddp_guard.resuming.preemption import Preemption
from lightning_ddp_guard.resuming.restoring import AlreadyValidated, Restorer, ResumeTarget
from lightning_ddp_guard.resuming.saved import ResumeState, target_in_stock, target_of
from lightning_ddp_guard.resuming.saving import Saver
from lightning_ddp_guard.resuming.writer import CheckpointWriter
from lightning_ddp_guard.syncing.exchange import exchange


class Loaded(Struct):
    """What a ``fit`` has read from its checkpoint."""

    saved: ResumeState | None = None
    target: ResumeTarget | None = None
    differences: list[str] = []  # from an unbroken run


class Resumer(Subscriber):
    """Chooses the checkpoint of one ``fit`` and has it restored.

    ``root`` is the function that entered Lightning, and ``arguments`` are those of ``fit``.
    """

    order = Order.RESUMING

    def __init__(
        self,
        guard: Guard,
        scope: Scope,
        report_dir: str,
        root: CodeType,
        arguments: Mapping[str, Any],
        earlier_fits: int,
    ) -> None:
        trainer, path = scope.trainer, arguments.get("ckpt_path")
        self._guard, self._trainer, self._position, self._arguments = guard, trainer, scope.position, arguments
        self._finds = path == "last" or (path is None and not private.has_own_path(trainer))  # else the user has chosen
        traits, attempt, self._job_anywhere, self._location = self._identify(report_dir, earlier_fits)
        index = CheckpointIndex(self._location.report_dir, self._location.job)
        self._entry = IndexEntry(guard.run, traits, attempt=attempt, origin=attempt, report_dir=report_dir)
        self._finder = CheckpointFinder(guard, trainer, index, self._entry)
        self.saver = Saver(scope, index, self._entry, root)
        self.writer = CheckpointWriter(scope, self.saver)
        self.preemption = Preemption(guard, scope, self.saver, self.writer)
        self._found, self._loaded = Found(), Loaded()
        self._lightnings: str | None = None  # the path that Lightning would load
        self._initial: InitialState | None = None
        self._data: job.EarlyData | None = None
        self._awaits_load, self._has_own_disk = True, False

        stock_callbacks.allow_same_config(trainer, index)
        if trainer.is_global_zero:
            scope.enter_context(lease.held(index, attempt))
            self.saver.write_entry()
        scope.subscribe(self, self.saver, self.saver.recorder)
        if blocked_shards.is_raw(trainer):
            scope.subscribe(blocked_shards.RawLoader(trainer))
        if restores_own_state(trainer):
            scope.subscribe(self.saver.recorder.opening)
        if stock_callbacks.SEARCHES.is_available(trainer, warn=trainer.is_global_zero):
            scope.subscribe(self.saver.searches)

    def _identify(self, report_dir: str, earlier_fits: int) -> tuple[dict[str, str], str, str, IndexLocation]:
        """Rank 0 speaks for all: the job's traits, this attempt, the job in any folder, and its index."""
        mine = None
        if self._trainer.global_rank == 0:
            traits, anywhere = job.describe(self._trainer, earlier_fits)
            own = IndexLocation(report_dir, job.digest(sorted(traits.items())))
            mine = traits, secrets.token_hex(4), anywhere, locate_index(anywhere, own)
        return next(filter(None, exchange("the job", mine)))

    def trained_run(self) -> TrainedRun | None:
        """``fit`` has returned. What this process is to remove if the script ends well, if anything."""
        leads, saver = self._trainer.is_global_zero, self.saver
        if saver.is_cut_by_signal or not (leads or self._has_own_disk):
            return None
        attempts = [each.attempt for each in (*saver.earlier, self._entry)]
        return TrainedRun(self._location, self._job_anywhere, attempts, saver.rescues, leads)

    def on_halt(self) -> None:
        """A step that is under way may yet finish."""
        for _ in polling(TIMING.tidy / 2):
            if self._guard.counts.can_rescue:
                break
        streams.use_in_thread(self._trainer.strategy.root_device)
        self.saver.rows.upload()
        self.saver.leave_states()

    # Choosing and confirming

    def setting_up_strategy(self) -> Span:
        self._learn_first_parts()
        yield None
        if self._initial is not None:
            self._initial.add_training_state()
        if self._learn(job.settings_of(self._trainer)):
            self._choose_again(has_fit_started=False)

    def loading_checkpoint(self, path: Any) -> Span:
        if not self._awaits_load:  # a callback that tunes the learning rate restores a checkpoint of its own
            yield None
            return
        self._awaits_load, self._lightnings, self._loaded = False, path, Loaded()
        self._learn_first_parts()
        if self._finds:
            path = self._choose()
        stand_ins = StandIns()
        with stand_ins.ready() if self._finds else contextlib.nullcontext():
            yield Instead(path)
        if checkpoint := private.loaded_checkpoint(self._trainer):
            if stand_ins.made:
                private.use_own_hyperparameters(self._trainer, checkpoint)
                stand_ins.refuse_any_in(checkpoint, str(path))
            self._aim_at(checkpoint)

    def restoring_script(self) -> Span:
        owners = [*filter(None, [self._trainer.datamodule]), self._trainer.lightning_module]  # type: ignore[attr-defined]
        before = [dict(vars(owner)) for owner in owners]
        yield None
        if self._loaded.target is not None and not self._position.hook:
            for owner, values in zip(owners, before, strict=True):
                changed = (name for name, value in vars(owner).items() if value is not values.get(name))
                self._loaded.target.attributes += [(owner, name) for name in changed]

    def _learn_first_parts(self) -> None:
        if self._data is None:
            self._data = job.EarlyData(self._trainer)
            self._learn(job.shapes_of(self._trainer.lightning_module) | self._data.parts)

    def _learn(self, parts: Mapping[str, object]) -> list[str]:
        """A collective. Returns the parts of the set-up in which the chosen checkpoint's run differs."""
        if not job.given_name():
            self._entry.setup.update(job.agree_on(parts))
        return choice.differences(self._entry.setup, self._found.writer.setup) if self._found.writer else []

    def _choose(self) -> str | None:
        found = self._found = self._finder.find(
            self._lightnings, is_asked_for=self._arguments.get("ckpt_path") == "last"
        )
        self.saver.earlier = found.earlier
        self._entry.origin = found.writer.origin if found.writer else self._entry.attempt
        if found.writer and self._initial is None and not self.writer.is_sharded:
            with tolerating(Exception, when="keeping the initial state"):
                self._initial = InitialState(self._trainer)
        if self._trainer.is_global_zero:
            self.saver.write_entry()
        return found.path

    def _choose_again(self, *, has_fit_started: bool) -> None:
        """The loaded checkpoint is another run's. Go back to the initial state, or else stop."""
        mine = self._initial.obstacle(has_fit_started=has_fit_started) if self._initial else "the strategy"
        if obstacle := next(filter(None, exchange("the way back", mine)), None):
            differences = choice.name_differences(self._learn({}))
            summary = f"{shown(self._found.source)} is of another run, which differs in {differences}"
            advice = (
                f"That showed only after {obstacle} had been given its state. Name each run of its own with "
                "DDP_GUARD_JOB, or give it its own default_root_dir. The other run can still be resumed."
            )
            self._finder.stop(summary, advice)
        assert self._initial is not None
        self._initial.put_back()
        self._position.forget_restart()
        self._awaits_load = True
        private.load_again(self._trainer, self._lightnings, self._arguments, with_training_state=has_fit_started)

    def _aim_at(self, checkpoint: dict[str, Any]) -> None:
        trainer, saved = self._trainer, ResumeState.of(checkpoint)
        is_restart = self._found.writer is not None
        self.saver.searches.are_over = self._finds or bool(saved and saved.searches)
        if saved is None:
            target = target_in_stock(checkpoint, trainer.accumulate_grad_batches)
            self._loaded = Loaded(
                None, target, ["the random generators, which a checkpoint holds only with resume=True"]
            )
            return
        index = (
            self.saver.index
            if saved.job == self.saver.index.job
            else CheckpointIndex(self._entry.report_dir, saved.job)
        )
        rank = trainer.global_rank
        target, lost = target_of(saved, rank, trainer.world_size, lambda: index.read_states(saved.attempt, rank))
        self._loaded, target.is_restart = Loaded(saved, target, lost), is_restart
        self.saver.searches.found = saved.searches
        checkpoint.setdefault("callbacks", {}).update(saved.callbacks)
        private.take_loader_states(checkpoint)
        pruning.unprune(checkpoint.get("state_dict", {}), saved.masks, trainer.lightning_module)
        if is_restart:
            stock_callbacks.keep_best_checkpoints(trainer, checkpoint["callbacks"])
        elif not self._finds and index is self.saver.index and trainer.local_rank == 0:
            self.saver.earlier = _run_of(saved.attempt, index.entries()[0])

    # Restoring

    def fitting(self) -> Span:
        if self._position.hook:  # the same callback
            yield None
            return
        trainer, saver = self._trainer, self.saver
        with Scope(trainer) as scope:
            restorer = self._make_loaders(scope)
            if self._learn_data():
                self._choose_again(has_fit_started=True)
                restorer = self._make_loaders(scope)
            self._begin(scope)
            with self._ordering_gradients():
                if restorer is not None:
                    restorer.begin()
                else:
                    saver.recorder.is_paused = False
                    if trainer.ckpt_path:
                        scope.subscribe(loaders.OwnOrder(self._position))
                        self._tell_differences()
                yield None

    def _make_loaders(self, scope: Scope) -> Restorer | None:
        restorer = None
        if self._loaded.target is not None:
            restorer = Restorer(self._trainer, self.saver.recorder, self._loaded.target, self._tell_differences)
            scope.enter_context(restorer.scope)
            restorer.move_to_epoch()
        self._trainer.fit_loop.setup_data()
        return restorer

    def _learn_data(self) -> list[str]:
        assert self._data is not None
        self._entry.setup = self._data.without_unused(self._entry.setup, self._position.loaders)
        return self._learn(self._data.further_parts(self._position.loaders))

    def _begin(self, scope: Scope) -> None:
        """The checkpoint is confirmed."""
        trainer, saver, found, saved = self._trainer, self.saver, self._found, self._loaded.saved
        self._initial = None
        self._has_own_disk = trainer.local_rank == 0 and not lease.is_on_this_disk(saver.index, self._entry.attempt)
        if trainer.is_global_zero:
            saver.write_entry()
            if found.path:
                earlier = (f"{each.report_dir or saver.index.report_dir}/{each.run}" for each in found.earlier)
                event = events.of_resume(found.source, f"resuming from {shown(found.source)} {found.how}.", earlier)
                events.emit(event, self._guard.run_folder)
        if have_states(self._position.loaders):
            saver.recorder.loaders_have_states = True
            scope.subscribe(saver.recorder.loaders)
        if saved is None:
            saver.rows.follow(scope, "", ())
            return
        progress = (*saved.progress[1:3], BatchPhase.EPOCH_ENDED if saved.has_stopped else saved.phase)
        saver.rows.follow(scope, saved.attempt if found.writer else "", progress)
        stock_callbacks.prune_again(trainer, saved.masks)
        trainer.should_stop |= saved.should_stop and found.writer is not None

    @contextlib.contextmanager
    def _ordering_gradients(self) -> Iterator[None]:
        order = self.saver.gradient_order = GradientOrder(self._trainer.strategy.model)
        try:
            if self._loaded.saved is not None:
                order.replay(self._loaded.saved.gradient_order)
            yield
        finally:
            order.stop()

    def _tell_differences(self, *of_data: str) -> None:
        everyone = exchange("what the resume could not restore", [*self._loaded.differences, *of_data])
        told = [(rank, text) for rank, texts in enumerate(everyone) for text in texts if text]
        alike = group_by(told, lambda each: each[1]).items()
        texts = [text.replace("{}", name_ranks(rank for rank, _ in ranks)) for text, ranks in alike]
        if texts and self._trainer.is_global_zero:
            say(f"ddp-guard: this may differ from an unbroken run: {'; '.join(texts)}.")


def _run_of(attempt: str, entries: list[IndexEntry]) -> list[IndexEntry]:
    """The run of a checkpoint that the user has named. It finishes with this one, but keeps its rescues."""
    origins = {each.origin for each in entries if each.attempt == attempt}
    return [structs.replace(each, entries=[]) for each in entries if each.origin in origins]


_SUBSCRIBERS = (Resumer, Saver, ResumePointRecorder, Restorer, AlreadyValidated, Preemption, CheckpointWriter)
RESUMING = Feature(
    "resume=True does nothing",
    (
        *points_of(*_SUBSCRIBERS, loaders.LoaderStates, loaders.EpochOpening, blocked_shards.RawLoader),
        *(*MOVING, *private.LOADING, *private.DUMPING, *results.TOTALS),
        "Trainer.fit_loop.epoch_loop.update_lr_schedulers",
    ),
)
