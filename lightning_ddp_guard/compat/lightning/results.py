"""The private side of ``self.log``: Lightning's result collections and their entries.

Each loop has one collection. It holds an entry for every logged value, under a key such as ``validation_step.loss.0``.
An entry accumulates this rank's value, and Lightning syncs it when somebody first reads the epoch's values.
"""

import inspect
import sys
import traceback
from collections.abc import Callable, Container, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from msgspec import Struct
from torch import Tensor

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.features import names_in
from lightning_ddp_guard.compat.lightning.trees import lightning_module
from lightning_ddp_guard.records import Location

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MODULE = "trainer.connectors.logger_connector.result"
_IN = f"{{tree}}.{_MODULE}:"
_OTHERS = "other_ranks"  # in place of a hook's name
_LIBRARIES = ("lightning", "pytorch_lightning", "torch", "torchmetrics", "wrapt", "contextlib", "lightning_ddp_guard")
_UNSAID = 0.0  # a default for sync_dist that equals False, and yet can be told from it
# The fields of a LogCall that say how a value is shown. Lightning's _Metadata has them under the same names.
_SHOWING = ("name", "dataloader_idx", "add_dataloader_idx", "on_step", "prog_bar", "logger")

# The names that ValSyncCheck needs to audit and to repair. They are checked together with those of the loops.
AUDIT = (
    names_in("Trainer.fit_loop.epoch_loop._results", "update_metrics", "metrics")
    + names_in(
        f"{_IN}_ResultMetric", "meta", "is_tensor", "has_reset", "_forward_cache", "cumulated_batch_size", "value"
    )
    + names_in(f"{_IN}_Metadata", *_SHOWING, "fx", "on_epoch", "reduce_fx", "metric_attribute", "sync")
    + names_in(f"{_IN}_Sync", "should", "group", "rank_zero_only")
)
REPAIR = (
    names_in(f"{_IN}_ResultCollection", "dataloader_idx")
    + names_in("Trainer._logger_connector", "_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
    + names_in(f"{_IN}_Sync", "no_op", "_fn")
)
TOTALS = (*AUDIT, f"{_IN}_ResultCollection.dataloader_idx")  # what `resume=True` needs


class LogCall(Struct, frozen=True):
    """The arguments of a ``self.log`` call."""

    hook: str
    name: str
    dataloader_idx: int | None
    add_dataloader_idx: bool
    on_step: bool
    on_epoch: bool
    prog_bar: bool
    logger: bool
    reduction: str  # mean, sum, min or max
    sync_dist: bool
    own_group: bool
    rank_zero_only: bool
    attribute: str | None  # of the module, if a torchmetrics object was logged
    declines_sync: bool = False  # the user wrote sync_dist=False

    @property
    def is_plainly_synced(self) -> bool:
        """Whether it is a number that Lightning reduces over all ranks."""
        return self.sync_dist and not (self.rank_zero_only or self.own_group) and self.attribute is None

    def label(self, fork: str = "") -> str:
        """The name that loggers and callbacks see. ``fork`` is ``_step`` or ``_epoch``, for a value logged as both."""
        label = self.name
        if self.on_step and self.on_epoch:
            label += fork
        if self.add_dataloader_idx and self.dataloader_idx is not None:
            label += f"/dataloader_idx_{self.dataloader_idx}"
        return label


def users_line() -> Location | None:
    """The innermost on the stack, such as the one that is calling ``self.log``."""
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            return Location(frame.f_code.co_filename, line)
    return None


class Results:
    """What one loop has logged on this rank, by Lightning's own keys."""

    def __init__(self, trainer: "pl.Trainer", *, training: bool) -> None:
        self.training, self._trainer = training, trainer
        self._module, self._connector = lightning_module(trainer, _MODULE), trainer._logger_connector
        base = lightning_module(trainer, "core.module").LightningModule
        self._log, self._log_dict = inspect.unwrap(base.log), inspect.unwrap(base.log_dict)
        loop = trainer.fit_loop.epoch_loop if training else trainer._evaluation_loop
        self.collection = loop._results
        self.keys = self.collection.keys()  # a live view, in the order in which Lightning syncs

    def without_sync(self, key: str, update: Callable[[], None]) -> None:
        """Let Lightning ``update`` the entry with this rank's own value."""
        sync = self.collection[key].meta.sync  # its `sync_dist` must stay: Lightning compares it between calls
        stock, sync._fn = sync._fn, self._module._Sync.no_op
        try:
            update()
        finally:
            sync._fn = stock

    def log_call(self, key: str) -> LogCall:
        entry = self.collection[key]
        meta, attribute = entry.meta, None
        if not entry.is_tensor:
            attribute = meta.metric_attribute or ""
        return LogCall(
            **{field: getattr(meta, field) for field in _SHOWING},
            hook=meta.fx.partition(".")[0],
            on_epoch=meta.on_epoch,
            reduction=meta.reduce_fx.__name__,
            sync_dist=bool(meta.sync.should),
            own_group=meta.sync.group is not None,
            rank_zero_only=meta.sync.rank_zero_only,
            attribute=attribute,
            declines_sync=not meta.sync.should and not isinstance(meta.sync.should, type(_UNSAID)),
        )

    def mark_defaults(self, patches: Patches) -> None:
        """Let ``log_call`` tell an explicit ``sync_dist=False`` from the default, with no wrapper around each call."""
        for function in self._log, self._log_dict:
            defaults, code = function.__defaults__ or (), function.__code__
            names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
            patches.callback(setattr, function, "__defaults__", defaults)
            pairs = zip(names, defaults, strict=True)
            function.__defaults__ = tuple(_UNSAID if name == "sync_dist" else value for name, value in pairs)

    def is_given_batch_size(self) -> bool:
        """Whether the ``self.log`` in progress has a ``batch_size``. Further down, Lightning has put 1 for none."""
        calls = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if frame.f_code is self._log.__code__)
        return next((frame.f_locals.get("batch_size") is not None for frame in calls), False)

    def holds(self, key: str) -> bool:
        """Whether the entry has been logged since Lightning last reset it."""
        return key in self.collection and not self.collection[key].has_reset

    def metric(self, key: str) -> Any:
        """The torchmetrics object that this rank logged under ``key``, in this epoch or before; or None."""
        return getattr(self.collection.get(key), "value", None)

    def total(self, key: str, *, last_step: bool) -> list[Tensor]:
        """The accumulated value, followed for a mean by the weight that is still to divide it; or the last step's."""
        entry = self.collection[key]
        if last_step:
            return [self.step_value(key)]
        if hasattr(entry, "cumulated_batch_size"):
            return [entry.value, entry.cumulated_batch_size]
        return [entry.value]

    def running_totals(self) -> dict[str, list[Tensor]]:
        """Of the entries with an epoch value. Lightning replaces their tensors in each step, and never changes one."""
        totals = {}
        for key, entry in self.collection.items():
            if entry.meta.on_epoch and not entry.has_reset and entry.meta.sync.group is None:
                totals[key] = self.total(key, last_step=False) if entry.is_tensor else []
        return totals

    def set_running_total(self, key: str, total: list[Tensor]) -> None:
        entry = self.collection[key]
        if entry.is_tensor and len(total) == len(self.total(key, last_step=False)):
            vars(entry).update(zip(("value", "cumulated_batch_size"), total, strict=False))

    def add_entry(self, key: str, call: LogCall) -> None:
        """As ``self.log`` would have made it."""
        showing, model = {field: getattr(call, field) for field in _SHOWING}, self._trainer.lightning_module
        reduce = getattr(torch, call.reduction)
        meta = self._module._Metadata(call.hook, reduce_fx=reduce, metric_attribute=call.attribute, **showing)
        should = call.sync_dist or (False if call.declines_sync else _UNSAID)
        meta.sync = self._module._Sync(self._trainer.strategy.reduce, should, call.rank_zero_only)
        self.collection[key] = entry = self._module._ResultMetric(meta, is_tensor=call.attribute is None)
        if call.attribute is not None:
            entry.value = model.get_submodule(call.attribute)

    def step_value(self, key: str) -> Tensor:
        """The entry's own copy of what was logged last, which loggers and callbacks will get."""
        value: Tensor = self.collection[key]._forward_cache
        return value

    def show_step_value(self, key: str, call: LogCall, value: Tensor) -> None:
        """Show a step's value that this rank has not logged, in entries that come after its own and so win."""
        for fork in ("", "_step"):  # callbacks know a value by both names, and loggers by the second
            logger, prog_bar = bool(fork) and call.logger, bool(fork) and call.prog_bar
            meta = self._module._Metadata(_OTHERS, call.label(fork), prog_bar, logger, on_step=True, on_epoch=False)
            meta.sync = self._module._Sync()
            self.collection[f"{_OTHERS}{fork}.{key}"] = entry = self._module._ResultMetric(meta, is_tensor=True)
            entry._forward_cache = value

    def hide_step_value(self, key: str) -> None:
        """Undo ``show_step_value``."""
        for fork in ("", "_step"):
            del self.collection[f"{_OTHERS}{fork}.{key}"]

    def set_epoch_value(self, key: str, value: object) -> None:
        """Give the entry its epoch value, which lasts until it is logged again."""
        self.collection[key]._computed = value

    def extra_entry(self, call: LogCall, value: object) -> object:
        """An entry for an epoch value that Lightning does not hold on this rank. It stays out of the collection."""
        showing = {field: getattr(call, field) for field in _SHOWING}
        meta = self._module._Metadata(fx=call.hook, reduce_fx=getattr(torch, call.reduction), **showing)
        return SimpleNamespace(meta=meta, _computed=value, has_reset=False, is_tensor=True)

    def read(self, hidden: Container[str], extra: Mapping[str, Any]) -> Mapping[str, Any]:
        """The epoch's values as Lightning gives them, for the callbacks, the logger and the progress bar.

        Lightning computes each entry that has no value yet, with its own collectives and in its own order.
        """
        # Of two values with one name the later wins, and that is the one from the epoch's end.
        early = {key: entry for key, entry in extra.items() if not entry.meta.fx.endswith("_epoch_end")}
        view = type(self.collection)(self.training)
        view.dataloader_idx = self.collection.dataloader_idx
        view.update((key, entry) for key, entry in {**early, **self.collection, **extra}.items() if key not in hidden)
        return view.metrics(False)

    def publish_if_empty(self, read: Callable[[], Mapping[str, Any]]) -> None:
        """Make values visible on a rank that logged nothing, where Lightning would not look for any."""
        if not self.collection:
            metrics = read()
            self._connector._callback_metrics.update(metrics["callback"])
            self._connector._logged_metrics.update(metrics["log"])
            self._connector._progress_bar_metrics.update(metrics["pbar"])
