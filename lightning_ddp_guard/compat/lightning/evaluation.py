"""The private side of Lightning's evaluation and training loops, as far as ValSyncCheck needs it.

Lightning's hooks are too few for the job: a rank without batches runs none of them, and none runs after an error. So
ValSyncCheck intercepts methods of the loops, at the ``Point``s below.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.features import Feature, names_in
from lightning_ddp_guard.compat.lightning import results
from lightning_ddp_guard.compat.lightning.trees import lightning_module
from lightning_ddp_guard.compat.torch import metrics
from lightning_ddp_guard.records import Name


class Point(Name):
    """Where ValSyncCheck steps in. Each value is the path of a method or property from the Trainer."""

    PASS = "_evaluation_loop.run"
    LOAD = "_evaluation_loop.setup_data"
    SKIP = "_evaluation_loop.skip"
    START = "_evaluation_loop.on_run_start"
    STEP = "_evaluation_loop._evaluation_step"
    STEP_ROW = "_logger_connector.update_eval_step_metrics"
    LOADER_END = "_evaluation_loop._store_dataloader_outputs"
    BATCHES_END = "_evaluation_loop.on_run_end"
    RESULTS_END = "_logger_connector.on_epoch_end"
    PROGRESS_BAR = "_logger_connector.progress_bar_metrics"
    EPOCH_END = "fit_loop.on_advance_end"
    VALIDATION_DUE = "fit_loop.epoch_loop._should_check_val_fx"


AUDIT = Feature(
    "ValSyncCheck does nothing",
    names_in("Trainer", "_run_stage", Point.PASS, Point.LOAD, Point.RESULTS_END, Point.EPOCH_END, Point.VALIDATION_DUE)
    + names_in("Trainer._evaluation_loop", "_combined_loader", "max_batches", "restarting")
    + names_in("Trainer.fit_loop", "_data_fetcher", "epoch_loop._should_check_val_epoch", "epoch_loop.batch_progress")
    + ("{tree}.utilities.combined_loader:CombinedLoader._mode", *results.AUDIT, *metrics.AUDIT),
)
REPAIR = Feature(
    "ValSyncCheck audits without repairing",
    names_in("Trainer", *Point)
    + names_in("Trainer._evaluation_loop", "_has_run", "_logged_outputs", "_seen_batches_per_dataloader")
    + names_in("Trainer._logger_connector", "_first_loop_iter", "epoch_end_reached", "log_metrics", "metrics")
    + names_in("torch.nn.parallel:DistributedDataParallel", "_sync_buffers", "will_sync_module_buffers")
    + ("torch.nn.parallel:DistributedDataParallel.require_forward_param_sync",)
    + ("{tree}.trainer.call:_call_callback_hooks", "{tree}.loops.evaluation_loop:has_len_all_ranks")
    + (*results.REPAIR, *metrics.REPAIR),
)
_DROPPING_ADVICE = Feature(
    "Lightning may still advise testing on one device", ("{tree}.trainer.connectors.data_connector:rank_zero_warn",)
)


def around_loops(patches: Patches, trainer: Any, handler: Callable[[Any, Proceed], Any]) -> None:
    """Turn the part of a Trainer call that runs the loops into ``handler(trainer, proceed)``."""
    # Not wrapt: this stays on the Trainer while hooks such as on_fit_start run, and they may pickle or copy it.
    patches.set(trainer, "_run_stage", functools.partial(handler, trainer, trainer._run_stage))


class Loops:
    """The evaluation and training loops of the Trainer call in progress."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._loop = trainer._evaluation_loop
        self._connector = trainer._logger_connector
        # Neither is in a Feature: where the name is absent, so is what it stands for.
        self.validates_by_clock = getattr(trainer, "_val_check_time_interval", None) is not None
        self.averages_models = getattr(trainer.strategy, "_model_averager", None) is not None  # as in post-local SGD

    def intercept(self, patches: Patches, point: Point, handler: Callable[..., Any]) -> None:
        """Turn Lightning's calls at ``point`` into ``handler(proceed, ...)``."""
        owner, _, name = point.rpartition(".")
        patches.intercept(operator.attrgetter(owner)(self.trainer), name, handler)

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

    def on_batch(self, patches: Patches, count: Callable[[int, Any], None]) -> None:
        """Call ``count(loader's index, batch)`` for each batch as it is fetched, before it is moved to a device."""
        combined, sequential = self.combined_loader, self.mode == "sequential"

        def fetch(proceed: Proceed) -> Any:
            batch, _, index = fetched = proceed()
            parts: Iterable[tuple[int, Any]] = ((index, batch),)
            if not sequential:
                parts = enumerate(_split(batch, combined.iterables, combined.flattened))
            for index, part in parts:
                if part is not None:
                    count(index, part)
            return fetched

        patches.intercept(combined, "__next__", fetch)

    def allow_empty_shards(self, patches: Patches) -> None:
        """Lightning refuses a rank whose loader has length 0, because that rank would skip the pass alone."""
        module = lightning_module(self.trainer, "loops.evaluation_loop")
        patches.wrap(module, "has_len_all_ranks", lambda wrapped, _, args, kwargs: wrapped(*args[:2], True))

    def drop_one_device_advice(self, patches: Patches) -> None:
        """Lightning advises testing on one device because of the padding, which ValSyncCheck withholds or reports."""

        def warn(wrapped: Proceed, _: None, args: Any, kwargs: Any) -> None:
            if not str(args[0]).startswith("Using `DistributedSampler` with the dataloaders"):
                wrapped(*args, **{"stacklevel": 5, **kwargs})

        if _DROPPING_ADVICE.is_available(self.trainer, warn=self.trainer.is_global_zero):
            patches.wrap(lightning_module(self.trainer, "trainer.connectors.data_connector"), "rank_zero_warn", warn)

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
            rebuild()  # due once after the first backward, in the next step that has gradients on
        if model.will_sync_module_buffers():
            model._sync_buffers()
            model.require_forward_param_sync = False

    # Training

    def in_training_batch(self) -> bool:
        return bool(self.trainer.training) and self._connector._first_loop_iter is not None

    def training_batches(self) -> int:
        """How many this epoch has taken."""
        return int(self.trainer.fit_loop.epoch_loop.batch_progress.current.ready)

    def epoch_owed_validation(self) -> bool:
        """Whether the epoch that is ending was one to validate, and ran until its data ended."""
        trainer, fit = self.trainer, self.trainer.fit_loop
        by_epochs = trainer.check_val_every_n_epoch is not None and not self.validates_by_clock
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        return bool(by_epochs and fit.epoch_loop._should_check_val_epoch() and fit._data_fetcher.done and not stopped)

    def end_training_batches(self) -> None:
        """From here on, Lightning reads the epoch's values and not the last step's."""
        self._connector.epoch_end_reached()

    def before_monitoring_callbacks(self, patches: Patches, action: Callable[[], object]) -> None:
        """Run ``action`` between the module's ``on_train_epoch_end`` and that of checkpoints and early stopping."""

        def call_hooks(wrapped: Proceed, _: None, args: Any, kwargs: Any) -> None:
            if kwargs.get("monitoring_callbacks") and args[0] is self.trainer:
                action()
            wrapped(*args, **kwargs)

        patches.wrap(lightning_module(self.trainer, "trainer.call"), "_call_callback_hooks", call_hooks)


def _split(batch: Any, node: Any, loaders: list[Any]) -> Iterator[Any]:
    """Each loader's part of a combined batch, which is nested as the loaders are in ``node``."""
    if any(node is loader for loader in loaders):
        yield batch
        return
    for place in node if isinstance(node, Mapping) else range(len(node)):
        yield from _split(batch[place], node[place], loaders)
