"""The private side of Lightning's loops, as far as ValSyncCheck needs it."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.interception import intercept
from lightning_ddp_guard.compat.lightning.trees import lightning_module

# Where ValSyncCheck steps in, as paths from the Trainer.
_POINTS = {
    "pass": "_evaluation_loop.run",
    "load": "_evaluation_loop.setup_data",
    "skip": "_evaluation_loop.skip",
    "start": "_evaluation_loop.on_run_start",
    "step": "_evaluation_loop._evaluation_step",
    "loader_end": "_evaluation_loop._store_dataloader_outputs",
    "batches_end": "_evaluation_loop.on_run_end",
    "step_row": "_logger_connector.update_eval_step_metrics",
    "results_end": "_logger_connector.on_epoch_end",
    "bar": "_logger_connector.progress_bar_metrics",
    "epoch_end": "fit_loop.on_advance_end",
    "due": "fit_loop.epoch_loop._should_check_val_fx",
}
_AUDIT_NAMES = (
    "_run_stage",
    *(_POINTS[point] for point in ("pass", "load", "results_end", "epoch_end", "due")),
    "_evaluation_loop._combined_loader",
    "_evaluation_loop._results.update_metrics",
    "fit_loop._data_fetcher",
    "fit_loop.epoch_loop._should_check_val_epoch",
)
_REPAIR_NAMES = (
    *_POINTS.values(),
    "_evaluation_loop._has_run",
    "_evaluation_loop._logged_outputs",
    "_evaluation_loop._seen_batches_per_dataloader",
    "_logger_connector._callback_metrics",
    "_logger_connector._first_loop_iter",
    "_logger_connector._logged_metrics",
    "_logger_connector._progress_bar_metrics",
    "_logger_connector.epoch_end_reached",
    "_logger_connector.log_metrics",
)


def missing_for_audit(trainer: Any) -> list[str]:
    return [f"Trainer.{path}" for path in _AUDIT_NAMES if not _has(trainer, path)]


def missing_for_repair(trainer: Any) -> list[str]:
    functions = (
        (lightning_module(trainer, "trainer.call"), "_call_callback_hooks"),
        (lightning_module(trainer, "loops.evaluation_loop"), "has_len_all_ranks"),
        (DistributedDataParallel, "_sync_buffers"),
        (DistributedDataParallel, "will_sync_module_buffers"),
    )
    missing = [f"Trainer.{path}" for path in _REPAIR_NAMES if not _has(trainer, path)]
    return missing + [f"{owner.__name__}.{name}" for owner, name in functions if not hasattr(owner, name)]


def _locate(trainer: Any, path: str) -> tuple[Any, str]:
    owner, _, name = path.rpartition(".")
    return operator.attrgetter(owner)(trainer) if owner else trainer, name


def _has(trainer: Any, path: str) -> bool:
    try:
        owner, name = _locate(trainer, path)
    except AttributeError:
        return False
    return hasattr(type(owner), name) or name in vars(owner)


def around_stage(patches: Patches, trainer: Any, wrapper: Callable[[Callable[[], Any]], Callable[[], Any]]) -> None:
    """Wrap the part of a Trainer call that runs the loops. What ``wrapper`` returns is kept on the Trainer."""
    patches.replace(trainer, "_run_stage", wrapper)


class Loops:
    """The evaluation and training loops of the Trainer call in progress."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._loop = trainer._evaluation_loop
        self._connector = trainer._logger_connector

    def intercept(self, patches: Patches, point: str, handler: Callable[..., Any]) -> None:
        intercept(patches, *_locate(self.trainer, _POINTS[point]), handler)

    # Evaluation

    @property
    def combined_loader(self) -> Any:
        return self._loop._combined_loader

    @property
    def mode(self) -> str:
        return str(self.combined_loader._mode)

    @property
    def limits(self) -> list[float]:
        """The most batches that this pass may take from each loader."""
        return list(self._loop.max_batches)

    @property
    def resuming(self) -> bool:
        return bool(self._loop.restarting)

    def parts_of_batch(self) -> Callable[[Any], Iterator[tuple[int, Any]]]:
        """A function from what the combined loader yields to each loader's index and batch."""
        if self.mode == "sequential":
            return lambda fetched: iter(((fetched[2], fetched[0]),))
        loaders = self.combined_loader.flattened

        def parts(node: Any, batch: Any) -> Iterator[Any]:
            if any(node is loader for loader in loaders):
                yield batch
            else:
                for place in node if isinstance(node, Mapping) else range(len(node)):
                    yield from parts(node[place], batch[place])

        return lambda fetched: enumerate(parts(self.combined_loader.iterables, fetched[0]))

    def allow_empty_shards(self, patches: Patches) -> None:
        """Lightning refuses a rank whose loader has length 0, because that rank would skip the pass alone."""

        def lenient(original: Callable[..., bool]) -> Callable[..., bool]:
            return lambda loader, strategy, *_, **__: original(loader, strategy, True)

        patches.replace(lightning_module(self.trainer, "loops.evaluation_loop"), "has_len_all_ranks", lenient)

    def drop_one_device_advice(self, patches: Patches) -> None:
        """Lightning advises testing on one device because of the padding, which is now withheld or reported."""

        def selective(original: Callable[..., None]) -> Callable[..., None]:
            def warn(message: Any, *args: Any, **kwargs: Any) -> None:
                if not str(message).startswith("Using `DistributedSampler` with the dataloaders"):
                    original(message, *args, **{"stacklevel": 5, **kwargs})

            return warn

        connector = lightning_module(self.trainer, "trainer.connectors.data_connector")
        if hasattr(connector, "rank_zero_warn"):
            patches.replace(connector, "rank_zero_warn", selective)

    def mark_as_run(self) -> None:
        self._loop._has_run = True

    @property
    def step_numbers(self) -> dict[int, int]:
        """Per loader, the step number that the logger will get next."""
        return self._loop._seen_batches_per_dataloader  # type: ignore[no-any-return]

    @property
    def outputs(self) -> list[dict[str, Any]]:
        """What the pass will return: one dict for each loader that has ended."""
        return self._loop._logged_outputs  # type: ignore[no-any-return]

    def end_loader(self) -> None:
        self._loop._store_dataloader_outputs()

    def step_row(self) -> dict[str, Any]:
        return self._connector.metrics["log"]  # type: ignore[no-any-return]

    def log_row(self, row: dict[str, Any], step: int) -> None:
        self._connector.log_metrics(row, step=step)
        self._connector._logged_metrics.update(row)
        bar = self._connector._progress_bar_metrics
        bar.update({name: float(value) for name, value in row.items() if name in bar})

    def publish(self, metrics: Mapping[str, Any]) -> None:
        """Make values visible on a rank that logged nothing, where Lightning would not look for any."""
        self._connector._callback_metrics.update(metrics["callback"])
        self._connector._logged_metrics.update(metrics["log"])
        self._connector._progress_bar_metrics.update(metrics["pbar"])

    # DDP

    @property
    def replica(self) -> DistributedDataParallel | None:
        model = self.trainer.strategy.model
        return model if isinstance(model, DistributedDataParallel) else None

    def sync_buffers(self) -> None:
        """Make the broadcasts that DDP would make in the steps, which a rank without batches never takes."""
        if (replica := self.replica) is None:
            return
        if rebuild := getattr(getattr(replica, "reducer", None), "_rebuild_buckets", None):
            rebuild()  # due once after the first backward, in the next step that has gradients on
        if replica.will_sync_module_buffers():
            replica._sync_buffers()
            replica.require_forward_param_sync = False

    @property
    def averages_models(self) -> bool:
        """Whether the replicas are meant to drift, as under post-local SGD."""
        return getattr(self.trainer.strategy, "_model_averager", None) is not None

    # Training

    @property
    def in_training_batch(self) -> bool:
        return bool(self.trainer.training) and self._connector._first_loop_iter is not None

    @property
    def validates_by_clock(self) -> bool:
        return getattr(self.trainer, "_val_check_time_interval", None) is not None

    @property
    def training_batches(self) -> int:
        """How many this epoch has taken."""
        return int(self.trainer.fit_loop.epoch_loop.batch_progress.current.ready)

    def epoch_owed_validation(self) -> bool:
        """Whether the epoch that is ending was one to validate, and ran until its data ended."""
        fit = self.trainer.fit_loop
        return bool(
            self.trainer.check_val_every_n_epoch is not None
            and not self.validates_by_clock
            and fit.epoch_loop._should_check_val_epoch()
            and fit._data_fetcher.done
            and not self.trainer.should_stop
            and not 0 <= self.trainer.max_steps <= self.trainer.global_step
        )

    def end_training_batches(self) -> None:
        self._connector.epoch_end_reached()

    def before_monitoring_callbacks(self, patches: Patches, action: Callable[[], object]) -> None:
        """Run ``action`` between the module's ``on_train_epoch_end`` and that of checkpoints and early stopping."""

        def preceded(original: Callable[..., None]) -> Callable[..., None]:
            def call_hooks(trainer: Any, *args: Any, **kwargs: Any) -> None:
                if trainer is self.trainer and kwargs.get("monitoring_callbacks"):
                    action()
                original(trainer, *args, **kwargs)

            return call_hooks

        patches.replace(lightning_module(self.trainer, "trainer.call"), "_call_callback_hooks", preceded)
