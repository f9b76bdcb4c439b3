"""Where a Trainer is in its loops, and how to move it elsewhere. The counters are Lightning's own, and private."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_ddp_guard.compat.features import names_in
from lightning_ddp_guard.records import Stage

if TYPE_CHECKING:
    import lightning.pytorch as pl
    from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop

_EPOCH_LOOP = "Trainer.fit_loop.epoch_loop"
_FETCHERS = "{tree}.loops.fetchers:"
COUNTING = names_in(f"{_EPOCH_LOOP}.batch_progress", "is_last_batch", "current.ready", "current.completed")
_FETCHING = (
    *names_in("Trainer.fit_loop", "_combined_loader", "_data_fetcher"),
    f"{_FETCHERS}_DataFetcher.fetched",
    f"{_FETCHERS}_DataLoaderIterDataFetcher.iterator_wrapper",
)
MOVING = (
    *COUNTING,
    *_FETCHING,
    *names_in("Trainer.fit_loop", "epoch_progress.total", "epoch_progress.current", "_restarting"),
    *names_in(_EPOCH_LOOP, "batch_progress.total", "_batches_that_stepped", "_num_ready_batches_reached"),
    f"{_FETCHERS}_PrefetchDataFetcher.batches",
)
STEPPING = (
    *COUNTING,
    *_FETCHING,
    *names_in(f"{_FETCHERS}_DataFetcher", "done", "length"),
    *names_in("Trainer", "_signal_connector.received_sigterm", "fit_loop.max_batches"),
    f"{_EPOCH_LOOP}._should_accumulate",
)

NO_BATCH = object()  # what an idle rank's loop gets: Lightning would leave out the step and the hooks for None


class Counters(NamedTuple):
    """A position in training, as a checkpoint stores it."""

    step: int
    epoch: int
    batches: int  # begun in this epoch
    fetched: int  # handed out by the loader in this epoch: more than `batches` where a step takes `dataloader_iter`
    total: int  # batches begun in all epochs
    stepped: int  # the step under which loggers file their values
    is_last: bool  # the epoch has no further batch


class LoopPosition:
    """The one record of a Trainer's place. The main thread changes it, and a rescue reads it once that is held."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.has_no_batch = False  # in this step, while other ranks have one
        self.has_had_batch = False  # in training, since its reader last cleared it
        # These are kept while a guard follows the loops.
        self.stage, self.hook = Stage.STARTUP, ""
        self.is_stepping = False  # from the end of a backward to the end of the optimizer's step
        self.in_new_epoch = False  # no batch of this epoch has been counted yet
        self.owes_validation = False  # the training batch is over, and its validation is not
        self.is_data_restored = False  # `resume=True` has taken the loaders back to a checkpoint's place
        self._trainer, self._fit_loop = trainer, trainer.fit_loop

    @functools.cached_property
    def _epoch_loop(self) -> "_TrainingEpochLoop":
        return self._fit_loop.epoch_loop  # not before a feature has found it

    # Reading

    @property
    def batches_begun(self) -> int:
        """In this training epoch."""
        return self._epoch_loop.batch_progress.current.ready

    @property
    def batches_done(self) -> int:
        return self._epoch_loop.batch_progress.current.completed

    @property
    def is_last_batch(self) -> bool:
        return self._epoch_loop.batch_progress.is_last_batch

    @is_last_batch.setter
    def is_last_batch(self, is_last: bool) -> None:
        self._epoch_loop.batch_progress.is_last_batch = is_last

    @property
    def is_epoch_over(self) -> bool:
        return self._epoch_loop._num_ready_batches_reached()

    @property
    def is_accumulating(self) -> bool:
        """Whether this batch is followed by no optimizer step."""
        return self._epoch_loop._should_accumulate()

    @property
    def fetcher(self) -> Any:
        return self._fit_loop._data_fetcher

    @property
    def step_fetches(self) -> bool:
        """Whether ``training_step`` takes ``dataloader_iter``."""
        return hasattr(self.fetcher, "iterator_wrapper")

    @property
    def loaders(self) -> list[Any]:
        """Those of training."""
        combined = self._fit_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    @property
    def iterators(self) -> list[Any]:
        """This epoch's, one for each loader; or none, if they cannot be found."""
        return list(getattr(getattr(self._fit_loop._combined_loader, "_iterator", None), "iterators", ()))

    def is_training_data(self, loader: object) -> bool:
        return loader is self._fit_loop._combined_loader

    @property
    def batches_fetched(self) -> int:
        """By this rank in this epoch, less the one that is read ahead where the length is unknown."""
        fetcher: Any = self._fit_loop._data_fetcher
        return int(fetcher.fetched - len(getattr(fetcher, "batches", ())))

    @property
    def batches_read_ahead(self) -> int:
        return int(self.fetcher.fetched - self.batches_fetched)

    @property
    def has_sigterm(self) -> bool:
        """After 2.6, Lightning's handler sets a flag, and ``received_sigterm`` follows only in the next hook."""
        connector = self._trainer._signal_connector
        return connector.received_sigterm or getattr(getattr(connector, "sigterm_flag", None), "state", False)

    def counters(self, epoch: int) -> Counters:
        loop, progress = self._epoch_loop, self._epoch_loop.batch_progress
        batches, total = progress.current.ready, progress.total.ready
        fetched = max(self.batches_fetched, batches)  # this rank's data may have ended before the others'
        is_last = loop._num_ready_batches_reached()
        return Counters(self._trainer.global_step, epoch, batches, fetched, total, loop._batches_that_stepped, is_last)

    # Moving

    def set_length(self, batches: int) -> None:
        """Give the epoch another length, and move a validation that is due after a fraction of it."""
        trainer = self._trainer
        self._fit_loop.max_batches = batches
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))

    def end_on_sigterm(self) -> None:
        """Another rank has got one. Lightning then ends the job after this batch."""
        self._trainer._signal_connector.received_sigterm = True

    def forget_restart(self) -> None:
        """Each release guesses from the counters where a checkpoint was taken, and each guesses differently."""
        for loop in (self._fit_loop, self._epoch_loop, self._epoch_loop.val_loop):
            for flag in ("_restarting", "_loaded_from_state_dict", "_resuming_from_checkpoint"):
                if hasattr(loop, flag):
                    setattr(loop, flag, False)

    def move_to_epoch(self, epoch: int) -> None:
        """To just before its start."""
        _set(self._fit_loop.epoch_progress.total, epoch)
        _set(self._fit_loop.epoch_progress.current, epoch)

    def move_to_batch(self, counters: Counters) -> None:
        loop = self._epoch_loop
        _set(loop.batch_progress.current, counters.batches)
        _set(loop.batch_progress.total, counters.total)
        loop.batch_progress.is_last_batch, loop._batches_that_stepped = counters.is_last, counters.stepped


def _set(progress: Any, count: int) -> None:
    for field in dataclasses.fields(progress):
        setattr(progress, field.name, count)


def counters_in(checkpoint: dict[str, Any], accumulated: int) -> tuple[Counters, bool] | None:
    """For a mid-epoch checkpoint that has only Lightning's counters: those at its last step, and whether the
    validation after that batch is still owed. None for one that Lightning resumes as well as can be done."""
    loop = checkpoint.get("loops", {}).get("fit_loop", {})
    if "epoch_progress" not in loop or "combined_loader" in loop.get("state_dict", {}):
        return None
    epochs, progress = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    done, validation = progress["current"]["processed"], loop["epoch_loop.val_loop.batch_progress"]["total"]
    if epochs["started"] <= epochs["processed"] or progress["is_last_batch"] or done < accumulated:
        return None
    lost, stepped = done % accumulated, loop["epoch_loop.state_dict"].get("_batches_that_stepped", 0)
    total = progress["total"]["processed"] - lost
    counts = Counters(checkpoint["global_step"], epochs["processed"], done - lost, done - lost, total, stepped, False)
    is_unfinished = progress["current"]["completed"] < done or validation["completed"] < validation["ready"]
    return counts, is_unfinished and not lost
