"""What happens in Lightning's loops, where it is caught, and in which order the subscribers hear of it.

A *span* is a context manager around a method of Lightning's. Every subscriber's is entered, in ``Order``. A *slot*
replaces the method, and gets the stock one as ``proceed``. It has one occupant: whoever subscribed last.

An event takes the method's first few arguments, and ``owner`` is the object that it was called on. Any further
arguments are passed on unseen. The places are written as the names of a ``Feature`` are.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import Tensor

from lightning_ddp_guard.compat.features import names_in

F = TypeVar("F", bound=Callable[..., Any])


class Order(IntEnum):
    """From the outermost span to the innermost: the first to hear that something begins is the last to hear it end."""

    RESTORING = 0  # takes a resumed run back to its place, before anybody acts on that place
    EVALUATION = 1
    TRAINING = 2
    RESUMING = 3  # has noted the resume point after a batch by the time a strict finding stops the job
    MONITOR = 4  # has ended the batch by then, so that the others' exchanges pass the gate


class Instead(NamedTuple):
    """What a span yields to give Lightning's method, and the spans within, another first argument."""

    argument: Any


Span = Iterator[Instead | None]  # the result of an event's function, which yields once, as a context manager's does
Proceed = Callable[..., Any]


class Point(NamedTuple):
    """Where an event is caught."""

    paths: tuple[str, ...]
    is_slot: bool
    takes_owner: bool
    arguments: int


POINTS: dict[str, Point] = {}  # by the event's name


def _at(*paths: str) -> Callable[[F], F]:
    def note(event: F) -> F:
        names = list(inspect.signature(event).parameters)
        arguments = [name for name in names if name not in ("self", "proceed", "owner")]
        POINTS[event.__name__] = Point(paths, "proceed" in names, "owner" in names, len(arguments))
        return event

    return note


_FIT = "Trainer.fit_loop"
_EPOCH = f"{_FIT}.epoch_loop"
_EVALUATION = "Trainer._evaluation_loop"  # that of this Trainer call: in `fit`, the validation loop
_LOGGING = "Trainer._logger_connector"
_FETCHERS = "{tree}.loops.fetchers"
SIGNAL_HANDLERS = names_in("Trainer._signal_connector", "_sigterm_notifier_fn", "_slurm_sigusr_handler_fn")
SIGNAL_FLAG = "{tree}.trainer.connectors.signal_connector:_SignalFlag.__call__"  # in their place after 2.6


class Subscriber:
    """Overrides the events that it wants. They stand here in the order in which they begin."""

    order: ClassVar[Order]

    # The start of a Trainer call

    @_at("Trainer.strategy.setup")
    def setting_up_strategy(self) -> Span:
        """The model is wrapped in it, and no hook of the user's runs after that."""
        yield None

    @_at("Trainer._checkpoint_connector.resume_start")
    def loading_checkpoint(self, path: Any) -> Span:
        """It happens whether or not there is a path."""
        yield None

    @_at("Trainer.strategy.load_checkpoint")
    def read_checkpoint(self, proceed: Proceed, path: Any) -> Any:
        """A sharded strategy also puts the weights and the optimizers' states in place."""

    @_at(*names_in("Trainer._checkpoint_connector", "restore_model", "restore_datamodule"))
    def restoring_script(self) -> Span:
        """The module, or the datamodule, is handed its part of the checkpoint."""
        yield None

    @_at("Trainer._checkpoint_connector.resume_end")
    def ending_load(self) -> Span:
        """It makes a barrier."""
        yield None

    @_at("{tree}.callbacks.lr_finder:LearningRateFinder.lr_find")
    def find_learning_rate(self, proceed: Proceed, owner: Any) -> Any:
        """It runs the fit loop, from a hook."""

    @_at("Trainer._run_stage")
    def running_loops(self) -> Span:
        yield None

    # Training

    @_at(f"{_FIT}.run")
    def fitting(self) -> Span:
        yield None

    @_at("{tree}.loops.fit_loop:sized_len")
    def count_batches(self, proceed: Proceed, loader: Any) -> Any: ...

    @_at("{tree}.loops.fit_loop:has_len_all_ranks")
    def check_training_length(self, proceed: Proceed, loader: Any, strategy: Any, may_be_empty: bool) -> Any: ...

    @_at(f"{_FIT}.skip")
    def skips_fit(self, proceed: Proceed) -> Any: ...

    @_at(f"{_FIT}.done")
    def is_fit_done(self, proceed: Proceed) -> Any: ...

    @_at(f"{_FIT}.on_run_start")
    def starting_training(self) -> Span:
        yield None

    @_at(f"{_FIT}.on_advance_start")
    def starting_epoch(self) -> Span:
        """It calls ``on_train_epoch_start``."""
        yield None

    @_at(f"{_EPOCH}.run")
    def training_epoch(self, fetcher: Any) -> Span:
        """The epoch's batches, with their validations."""
        yield None

    @_at(f"{_EPOCH}.on_run_start")
    def start_batches(self, proceed: Proceed, fetcher: Any) -> Any:
        """It makes the loaders' iterators, in every epoch but the first."""

    @_at(f"{_EPOCH}.advance")
    def training_batch(self, fetcher: Any) -> Span:
        """From the SIGTERM broadcast to the logging of the step."""
        yield None

    @_at(f"{_EPOCH}._broadcast_sigterm_tensor")
    def broadcast_sigterm(self, proceed: Proceed) -> Any:
        """Lightning has it from 2.5.2."""

    @_at("Trainer.precision_plugin.convert_input")
    def receiving_batch(self, batch: Any) -> Span:
        """In any loop, as the loader gave it."""
        yield None

    @_at("Trainer.precision_plugin.convert_input", "Trainer.lightning_module._on_before_batch_transfer")
    def prepare_batch(self, proceed: Proceed, batch: Any) -> Any: ...

    @_at(f"{_LOGGING}.on_batch_start")
    def starting_to_log(self, batch: Any) -> Span:
        yield None

    @_at("Trainer.is_last_batch")
    def read_is_last_batch(self, proceed: Proceed) -> Any: ...

    @_at(f"{_EPOCH}.automatic_optimization.run")
    def optimizing(self) -> Span:
        """The step, its backward and the optimizer's step."""
        yield None

    @_at(f"{_EPOCH}.automatic_optimization._training_step")
    def training_step(self, proceed: Proceed, kwargs: Mapping[str, Any]) -> Any: ...

    @_at(f"{_EPOCH}.manual_optimization.run")
    def optimizing_manually(self) -> Span:
        yield None

    @_at("Trainer.strategy.backward")
    def backward(self, loss: Tensor) -> Span:
        yield None

    def backward_ends(self) -> None:
        """Before the callbacks' ``on_after_backward``, from which on the rank cannot write a rescue."""

    @_at("Trainer.precision_plugin._after_closure")
    def finish_gradients(self, proceed: Proceed, module: Any, optimizer: Any) -> Any:
        """``on_before_optimizer_step`` and the clipping. Next, the optimizer applies the gradients."""

    @_at(f"{_LOGGING}.log_metrics")
    def logging_row(self, row: Mapping[str, Any]) -> Span:
        yield None

    @_at(f"{_EPOCH}.on_advance_end")
    def following_batch(self) -> Span:
        """The validation that may be due, and the plateau schedulers."""
        yield None

    @_at(f"{_EPOCH}._should_check_val_fx")
    def is_validation_due(self, proceed: Proceed) -> Any: ...

    @_at(f"{_FIT}.on_advance_end")
    def ending_epoch(self) -> Span:
        yield None

    @_at("Trainer.lightning_module.on_train_epoch_end")
    def end_epoch_in_module(self, proceed: Proceed) -> Any: ...

    def before_monitoring_callbacks(self) -> None:
        """Between the module's ``on_train_epoch_end`` and that of checkpoints and early stopping."""

    @_at(f"{_FIT}.on_run_end")
    def ending_training(self) -> Span:
        """It calls ``on_train_end``."""
        yield None

    # Evaluation

    @_at(f"{_EPOCH}.val_loop.run", *(f"Trainer.{stage}_loop.run" for stage in ("validate", "test", "predict")))
    def evaluating(self, owner: Any) -> Span:
        """One pass of sanity check, validation, test or predict."""
        yield None

    @_at(f"{_EVALUATION}.setup_data")
    def making_loaders(self) -> Span:
        yield None

    @_at("{tree}.trainer.connectors.data_connector:rank_zero_warn")
    def warn_about_loader(self, proceed: Proceed, message: Any) -> Any: ...

    @_at("{tree}.loops.evaluation_loop:has_len_all_ranks")
    def check_evaluation_length(self, proceed: Proceed, loader: Any, strategy: Any, may_be_empty: bool) -> Any: ...

    @_at(f"{_EVALUATION}.skip")
    def skips_pass(self, proceed: Proceed) -> Any: ...

    @_at(f"{_EVALUATION}.on_run_start")
    def starting_pass(self) -> Span:
        """It calls the hooks that start the pass."""
        yield None

    @_at(f"{_EVALUATION}._evaluation_step")
    def evaluation_batch(self, batch: Any, index: int, loader: int) -> Span:
        yield None

    @_at(f"{_EVALUATION}._evaluation_step")
    def run_evaluation_step(self, proceed: Proceed, batch: Any, index: int, loader: int) -> Any:
        """With the batch's hooks, and the logging of the step."""

    @_at(f"{_LOGGING}.update_eval_step_metrics")
    def log_evaluation_step(self, proceed: Proceed, step: int) -> Any: ...

    @_at(f"{_EVALUATION}._store_dataloader_outputs")
    def ending_loader(self) -> Span:
        yield None

    @_at(f"{_EVALUATION}.on_run_end")
    def ending_pass(self) -> Span:
        """It calls the hooks that end the pass."""
        yield None

    # Prediction

    @_at("{tree}.loops.prediction_loop:has_len_all_ranks")
    def check_prediction_length(self, proceed: Proceed, loader: Any, strategy: Any, may_be_empty: bool) -> Any: ...

    @_at("Trainer.predict_loop.skip")
    def skips_prediction(self, proceed: Proceed) -> Any: ...

    @_at("Trainer.predict_loop._predict_step")
    def prediction_batch(self, batch: Any, index: int, loader: int) -> Span:
        yield None

    @_at("Trainer.predict_loop.on_run_end")
    def ending_prediction(self) -> Span:
        yield None

    # In any loop

    @_at(f"{_FETCHERS}:_PrefetchDataFetcher.__iter__")
    def starting_to_fetch(self) -> Span:
        yield None

    @_at(f"{_FETCHERS}:_PrefetchDataFetcher.__next__", f"{_FETCHERS}:_DataFetcherWrapper.__next__")
    def fetching(self) -> Span:
        """A batch for the loop, or for a step that takes ``dataloader_iter``."""
        yield None

    @_at(f"{_FETCHERS}:_DataFetcher.__iter__")
    def starting_loaders(self, owner: Any) -> Span:
        yield None

    @_at(f"{_FETCHERS}:_DataFetcher.__next__")
    def reading_loaders(self, owner: Any) -> Span:
        """Below the fetcher's read-ahead, where each call is one of the loaders'."""
        yield None

    @_at("{tree}.utilities.combined_loader:CombinedLoader.__next__")
    def next_batch(self, proceed: Proceed, owner: Any) -> Any: ...

    @_at(f"{_LOGGING}.progress_bar_metrics")
    def read_for_progress_bar(self, proceed: Proceed) -> Any: ...

    @_at("Trainer.logged_metrics")
    def read_logged_values(self, proceed: Proceed) -> Any: ...

    @_at(f"{_LOGGING}.on_epoch_end")
    def reading_epoch_values(self) -> Span:
        """Lightning syncs the values of a pass or an epoch as it reads them."""
        yield None

    @_at("Trainer._checkpoint_connector.dump_checkpoint")
    def dump_checkpoint(self, proceed: Proceed) -> Any: ...

    @_at("Trainer.strategy.save_checkpoint")
    def writing_checkpoint(self, checkpoint: dict[str, Any], path: Any) -> Span:
        yield None

    @_at("Trainer.strategy.remove_checkpoint")
    def removing_checkpoint(self, path: Any) -> Span:
        yield None

    # Signals. Lightning keeps the handlers that it finds, so these must be subscribed to before the loops run.

    @_at("Trainer._signal_connector._sigterm_notifier_fn")
    def noting_sigterm(self) -> Span:
        """It makes a broadcast, to pair with the one before a batch."""
        yield None

    @_at(*SIGNAL_HANDLERS, SIGNAL_FLAG)
    def handle_signal(self, proceed: Proceed, number: int) -> Any: ...


NOTICES = ("backward_ends", "before_monitoring_callbacks")  # the events that are neither spans nor slots


def events_of(kind: type[Subscriber]) -> list[str]:
    """The names of those that it overrides."""
    return [name for name in (*POINTS, *NOTICES) if getattr(kind, name) is not getattr(Subscriber, name)]


def points_of(*kinds: type[Subscriber]) -> tuple[str, ...]:
    """The names in Lightning that they need, for a ``Feature``."""
    points = (POINTS[name] for kind in kinds for name in events_of(kind) if name in POINTS)
    return tuple(dict.fromkeys(path for point in points for path in point.paths))
