"""The private state of Lightning's evaluation loop, and of the DDP wrapper around a pass."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.compat.features import names_in
from lightning_ddp_guard.compat.lightning import results
from lightning_ddp_guard.compat.torch import metrics

if TYPE_CHECKING:
    import lightning.pytorch as pl

# To sync logged values and metrics by name, in training too.
SYNCING = (
    *names_in(
        "Trainer", "_evaluation_loop", "_logger_connector._first_loop_iter", "_logger_connector.epoch_end_reached"
    ),
    *(*results.AUDIT, *results.REPAIR, *metrics.AUDIT, *metrics.REPAIR),
)
AUDIT = (
    *names_in("Trainer._evaluation_loop", "_combined_loader", "_results", "max_batches", "restarting"),
    *names_in("Trainer.fit_loop", "_data_fetcher", "epoch_loop._should_check_val_epoch"),
    "{tree}.loops.fetchers:_DataFetcher.done",
    "{tree}.utilities.combined_loader:CombinedLoader._mode",
    *results.AUDIT,
    *metrics.AUDIT,
)
REPAIR = (
    *names_in("Trainer._evaluation_loop", "_has_run", "_logged_outputs", "_seen_batches_per_dataloader"),
    *names_in("Trainer._logger_connector", "log_metrics", "metrics"),
    *names_in("torch.nn.parallel:DistributedDataParallel", "_sync_buffers", "will_sync_module_buffers"),
    "torch.nn.parallel:DistributedDataParallel.require_forward_param_sync",
    *SYNCING,
)


class Loops:
    """The evaluation and training loops of the Trainer call in progress."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.trainer = trainer
        self._loop = trainer._evaluation_loop
        self._connector = trainer._logger_connector
        # Neither is in a Feature: where the name is absent, so is what it stands for.
        self.validates_by_clock = getattr(trainer, "_val_check_time_interval", None) is not None
        self.averages_models = getattr(trainer.strategy, "_model_averager", None) is not None  # as in post-local SGD

    # Evaluation

    @property
    def combined_loader(self) -> Any:
        """The ``CombinedLoader`` of the pass, or None if there is nothing to evaluate."""
        return self._loop._combined_loader

    @property
    def mode(self) -> str:
        """The combined loader's, such as ``sequential`` or ``min_size``."""
        return str(getattr(self.combined_loader, "_mode", "sequential"))

    @property
    def resuming(self) -> bool:
        return bool(self._loop.restarting)

    def loaders_and_limits(self) -> list[tuple[Any, float]]:
        """Each loader, with the most batches that this pass may take from it."""
        if self.combined_loader is None:
            return []
        loaders, limits = self.combined_loader.flattened, self._loop.max_batches
        if self.mode == "sequential":
            return list(zip(loaders, limits, strict=True))
        together = min if self.mode == "min_size" else max
        return [(loader, together(limits)) for loader in loaders]

    @property
    def step_fetches(self) -> bool:
        """Whether the step takes ``dataloader_iter``."""
        return hasattr(self._loop._data_fetcher, "iterator_wrapper")

    @property
    def writes_in_steps(self) -> bool:
        """Whether Lightning itself may, on rank 0."""
        return bool(self.trainer.loggers) or self.trainer.progress_bar_callback is not None

    def is_own(self, loop: object) -> bool:
        """Whether ``loop`` is this Trainer call's, and not that of a call which a hook has made."""
        return loop is self._loop

    def parts_of(self, fetched: Any) -> Iterable[tuple[int, Any]]:
        """Each loader's index and batch, in what the combined loader has given."""
        batch, _, index = fetched
        if self.mode == "sequential":
            return ((index, batch),)
        return enumerate(_split(batch, self.combined_loader.iterables, self.combined_loader.flattened))

    def mark_as_run(self) -> None:
        self._loop._has_run = True

    @property
    def step_numbers(self) -> Any:
        """Lightning's own ``defaultdict``: for each loader, the step number that the logger will get next."""
        return self._loop._seen_batches_per_dataloader

    def take_output(self) -> dict[int | None, dict[str, Any]]:
        """Take back the values of the loader that has just ended, which the pass would return, under its index."""
        return {self._loop._results.dataloader_idx: self._loop._logged_outputs.pop()}

    def add_output(self, loader: int | None, defaults: dict[str, Any]) -> None:
        """Read a loader's epoch values, for the pass to return. None stands for those that belong to no loader."""
        self._loop._results.dataloader_idx = loader
        self._loop._store_dataloader_outputs()
        self._loop._logged_outputs[-1] = defaults | self._loop._logged_outputs[-1]

    def step_row(self) -> Any:
        """The values of this step that are meant for the logger, by name."""
        return self._connector.metrics["log"]

    def log_row(self, row: dict[str, Any], step: int) -> None:
        """Give the logger the row of an earlier step, and bring ``logged_metrics`` and the progress bar up to date."""
        self._connector.log_metrics(row, step=step)
        self._connector._logged_metrics.update(row)
        bar = self._connector._progress_bar_metrics
        bar.update({name: float(value) for name, value in row.items() if name in bar})

    # DDP

    @property
    def ddp_model(self) -> DistributedDataParallel | None:
        model = self.trainer.strategy.model
        return model if isinstance(model, DistributedDataParallel) else None

    def sync_buffers(self) -> None:
        """Make the broadcasts that DDP would make in the steps, which a rank without batches never takes."""
        if (model := self.ddp_model) is None:
            return
        if rebuild := getattr(getattr(model, "reducer", None), "_rebuild_buckets", None):
            try:
                rebuild()  # due once after the first backward, in the next step that has gradients on
            except RuntimeError as error:
                # DDP objects to unused parameters in that step. A run of one step, as in fast_dev_run, has none.
                if "Expected to have finished reduction" not in str(error):
                    raise
        if model.will_sync_module_buffers():
            model._sync_buffers()
            model.require_forward_param_sync = False

    # Training

    def in_training_batch(self) -> bool:
        return bool(self.trainer.training) and self._connector._first_loop_iter is not None

    def epoch_owed_validation(self) -> bool:
        """Whether the epoch that is ending was one to validate, and ran until its data ended."""
        trainer, fit = self.trainer, self.trainer.fit_loop
        by_epochs = trainer.check_val_every_n_epoch is not None and not self.validates_by_clock
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        has_ended = fit._data_fetcher is not None and fit._data_fetcher.done
        return bool(by_epochs and fit.epoch_loop._should_check_val_epoch() and has_ended and not stopped)

    def end_training_batches(self) -> None:
        """From here on, Lightning reads the epoch's values and not the last step's."""
        self._connector.epoch_end_reached()


def has_own_hook(trainer: "pl.Trainer", name: str) -> bool:
    """Whether the module or a callback has one of that name that is not Lightning's."""
    hooks = (getattr(owner, name) for owner in (trainer.lightning_module, *trainer.callbacks))  # type: ignore[attr-defined]
    return any(map(is_users, hooks))


def is_users(method: object) -> bool:
    return not str(getattr(method, "__module__", "")).startswith(("lightning.", "pytorch_lightning."))


def _split(batch: Any, node: Any, loaders: list[Any]) -> Iterator[Any]:
    """Each loader's part of a combined batch, which is nested as the loaders are in ``node``."""
    if any(node is loader for loader in loaders):
        yield batch
        return
    for place in node if isinstance(node, Mapping) else range(len(node)):
        yield from _split(batch[place], node[place], loaders)
