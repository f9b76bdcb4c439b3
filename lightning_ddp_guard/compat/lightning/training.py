"""The private side of Lightning's training loop, as far as TrainSyncCheck needs it.

A hook can neither keep a rank in an epoch nor stand in for its step. So TrainSyncCheck intercepts methods of the loop,
at the ``Point``s below.
"""

import operator
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.features import Feature, names_in
from lightning_ddp_guard.compat.lightning import evaluation
from lightning_ddp_guard.compat.lightning.trees import lightning_module
from lightning_ddp_guard.compat.torch import ddp
from lightning_ddp_guard.records import Name

_LOOP = "fit_loop.epoch_loop"
_HOOK_CALLERS = ("_call_callback_hooks", "_call_lightning_module_hook", "_call_strategy_hook")

NO_BATCH = object()  # Lightning would leave out the step and the hooks of a batch that is None


class Point(Name):
    """Where TrainSyncCheck steps in. Each value is the path of a method from the Trainer."""

    EPOCH = f"{_LOOP}.run"
    BATCH = f"{_LOOP}.advance"
    AUTOMATIC = f"{_LOOP}.automatic_optimization.run"
    STEP = f"{_LOOP}.automatic_optimization._training_step"
    MANUAL = f"{_LOOP}.manual_optimization.run"
    BACKWARD = "strategy.backward"


TRAINING = Feature(
    "TrainSyncCheck does nothing",
    names_in("Trainer", *Point, "_logger_connector.on_batch_start")
    + names_in("Trainer._signal_connector", "received_sigterm", "_sigterm_notifier_fn")
    + names_in("Trainer", "lightning_module._on_before_batch_transfer", "fit_loop._combined_loader")
    + names_in(f"Trainer.{_LOOP}", "_should_accumulate", "automatic_optimization.output_result_cls")
    + ("{tree}.loops.fit_loop:sized_len", "{tree}.loops.fit_loop:has_len_all_ranks")
    + ("{tree}.loops.fetchers:_DataLoaderIterDataFetcher",)
    + tuple(f"{{tree}}.trainer.call:{name}" for name in _HOOK_CALLERS)
    + (*evaluation.AUDIT.names, *evaluation.REPAIR.names, *ddp.NAMES),
)


def on_length(patches: Patches, trainer: Any, agree: Callable[[int], int]) -> None:
    """Let ``agree`` turn this rank's number of batches into the epoch's, whenever Lightning loads training data."""
    module = lightning_module(trainer, "loops.fit_loop")

    def sized_len(wrapped: Proceed, _: None, args: Any, kwargs: Any) -> int | None:
        length: int | None = wrapped(*args, **kwargs)
        if length is None or args[0] is not trainer.fit_loop._combined_loader:
            return length
        return agree(length)

    def has_len(wrapped: Proceed, _: None, args: Any, kwargs: Any) -> Any:
        if args[1] is trainer.strategy:
            return wrapped(*args[:2], True)  # an empty shard is allowed
        return wrapped(*args, **kwargs)

    patches.wrap(module, "sized_len", sized_len)
    patches.wrap(module, "has_len_all_ranks", has_len)


def mute_sigterm_handler(patches: Patches, trainer: Any) -> None:
    """Lightning's handler makes a broadcast, to pair with the one before each batch. ``drop_sigterm_broadcast`` takes
    that one away. Call this before Lightning registers its handlers, which then keep the wrapper."""

    def notify(proceed: Proceed, *args: Any) -> None:
        muted = Patches()
        muted.set(torch.distributed, "broadcast", lambda *_, **__: None)
        try:
            proceed(*args)
        finally:
            muted.undo()

    patches.intercept(trainer._signal_connector, "_sigterm_notifier_fn", notify)


class TrainingLoop:
    """The training loop of the ``fit`` in progress."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._loop, self._calls = trainer.fit_loop.epoch_loop, lightning_module(trainer, "trainer.call")
        self._progress = self._loop.batch_progress
        self._result = self._loop.automatic_optimization.output_result_cls

    def intercept(self, patches: Patches, point: Point, handler: Callable[..., Any]) -> None:
        """Turn Lightning's calls at ``point`` into ``handler(proceed, ...)``."""
        owner, _, name = point.rpartition(".")
        patches.intercept(operator.attrgetter(owner)(self.trainer), name, handler)

    # The data

    @property
    def loaders(self) -> list[Any]:
        return list(self.trainer.fit_loop._combined_loader.flattened)

    @property
    def iterators(self) -> list[Any]:
        """This epoch's, one for each loader; or none, if they cannot be found."""
        return list(getattr(getattr(self.trainer.fit_loop._combined_loader, "_iterator", None), "iterators", ()))

    def step_fetches(self, fetcher: Any) -> bool:
        """Whether ``training_step`` takes ``dataloader_iter``."""
        return isinstance(fetcher, lightning_module(self.trainer, "loops.fetchers")._DataLoaderIterDataFetcher)

    @property
    def batches_begun(self) -> int:
        """In this epoch."""
        return int(self._progress.current.ready)

    def set_length(self, batches: int) -> None:
        """Give the epoch another length, and move a validation that is due after a fraction of it."""
        trainer = self.trainer
        trainer.fit_loop.max_batches = batches
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch is not None:
            trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))

    def set_is_last(self, is_last: bool) -> None:
        self._progress.is_last_batch = is_last

    def go_without_batch(self, patches: Patches, hidden: Callable[[], Container[str]]) -> None:
        """Let ``NO_BATCH`` through the loop. Hooks get None for it, and loggers nothing by the ``hidden`` names."""
        trainer, connector = self.trainer, self.trainer._logger_connector

        def call(wrapped: Proceed, _: None, args: Any, kwargs: Any) -> Any:
            if args[1:2] == ("batch_to_device",) and args[2] is NO_BATCH:
                return NO_BATCH
            return wrapped(*(None if each is NO_BATCH else each for each in args), **kwargs)

        def transfer(proceed: Proceed, batch: Any, *args: Any, **kwargs: Any) -> Any:
            return batch if batch is NO_BATCH else proceed(batch, *args, **kwargs)

        def log(proceed: Proceed, metrics: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
            stale = hidden()
            proceed({name: value for name, value in metrics.items() if name not in stale}, *args, **kwargs)

        for name in _HOOK_CALLERS:
            patches.wrap(self._calls, name, call)
        patches.intercept(trainer.precision_plugin, "convert_input", transfer)
        patches.intercept(trainer.lightning_module, "_on_before_batch_transfer", transfer)
        patches.intercept(connector, "on_batch_start", lambda proceed, _: proceed(None))
        patches.intercept(connector, "log_metrics", log)

    # The step

    def run_step(self, kwargs: Mapping[str, Any]) -> Any:
        """What Lightning does at ``Point.STEP``, less its refusal of None. The result has ``closure_loss`` for
        backward, and ``loss`` for the hooks. Both are None if the step returned None."""
        trainer = self.trainer
        output = self._calls._call_strategy_hook(trainer, "training_step", *kwargs.values())
        trainer.strategy.post_training_step()
        return self._result.from_training_step_output(output, trainer.accumulate_grad_batches)

    def result(self, closure_loss: Tensor | None = None, shown: float = 0.0) -> Any:
        """A step's result with this loss for backward, and ``shown`` for the hooks."""
        result = self._result(closure_loss)
        if closure_loss is not None:
            result.loss.fill_(shown)
        return result

    @property
    def starts_accumulating(self) -> bool:
        """Whether this batch is the first since the gradients were zeroed."""
        return bool((self.batches_begun - 1) % self.trainer.accumulate_grad_batches == 0)

    @property
    def is_accumulating(self) -> bool:
        """Whether this batch is followed by no optimizer step."""
        return bool(self._loop._should_accumulate())

    # SIGTERM

    def drop_sigterm_broadcast(self, patches: Patches) -> None:
        """The caller then sends ``has_sigterm`` by itself."""
        if hasattr(self._loop, "_broadcast_sigterm_tensor"):  # from Lightning 2.5.2
            patches.intercept(self._loop, "_broadcast_sigterm_tensor", lambda _: None)

    @property
    def has_sigterm(self) -> bool:
        return bool(self.trainer.received_sigterm)

    def take_sigterm(self) -> None:
        """Lightning then ends the job after this batch."""
        self.trainer._signal_connector.received_sigterm = True
