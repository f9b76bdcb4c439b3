"""The private side of ``self.log``: Lightning's result collections and their entries."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.interception import intercept
from lightning_ddp_guard.compat.lightning.trees import lightning_module

_NAMES = {
    "_ResultCollection": ("metrics", "valid_items", "_get_cache", "_forked_name"),
    "_ResultMetric": ("to",),
    "_Metadata": ("forked_name", "sync"),
    "_Sync": ("_generate_sync_fn", "no_op"),
}


def _module(trainer: Any) -> ModuleType:
    return lightning_module(trainer, "trainer.connectors.logger_connector.result")


def missing_for_repair(trainer: Any) -> list[str]:
    module = _module(trainer)
    return [f"{cls}.{name}" for cls in _NAMES for name in _NAMES[cls] if not hasattr(getattr(module, cls, None), name)]


def skip_needless_moves(patches: Patches, trainer: Any) -> None:
    """Each ``self.log`` walks all attributes of its entry to move them to where they are, which is most of its cost."""

    def lazy(original: Callable[..., Any]) -> Callable[..., Any]:
        def to(entry: Any, *args: Any, **kwargs: Any) -> Any:
            if entry.is_tensor and not kwargs and args == (entry.value.device,):
                return entry
            return original(entry, *args, **kwargs)

        return to

    patches.replace(_module(trainer)._ResultMetric, "to", lazy)


@dataclass(frozen=True)
class Logged:
    """The arguments of a ``self.log`` call."""

    hook: str
    name: str
    loader: int | None
    suffixed: bool  # add_dataloader_idx
    on_step: bool
    on_epoch: bool
    prog_bar: bool
    logger: bool
    reduction: str  # mean, sum, min or max
    sync_dist: bool
    own_group: bool
    rank_zero_only: bool
    attribute: str | None  # of the module, if a torchmetrics object was logged

    def label(self, on_step: bool | None = None) -> str:
        """The name that loggers and callbacks see: without ``on_step``, the one that has no ``_step`` or ``_epoch``."""
        fork = ("_step" if on_step else "_epoch") if on_step is not None and self.on_step and self.on_epoch else ""
        suffix = f"/dataloader_idx_{self.loader}" if self.suffixed and self.loader is not None else ""
        return f"{self.name}{fork}{suffix}"


class Results:
    """What one loop has logged on this rank, by Lightning's own keys."""

    def __init__(self, trainer: Any, *, training: bool) -> None:
        self.training = training
        self._module = _module(trainer)
        self._entries = (trainer.fit_loop.epoch_loop if training else trainer._evaluation_loop)._results

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        yield from self._entries

    @property
    def loader(self) -> int | None:
        """The loader whose values a read returns; None for those that belong to no loader."""
        return self._entries.dataloader_idx  # type: ignore[no-any-return]

    @loader.setter
    def loader(self, index: int | None) -> None:
        self._entries.dataloader_idx = index

    def on_log(self, patches: Patches, note: Callable[[str], bool]) -> None:
        """Call ``note(key)`` for each logged value. Where it returns true, the step's value is not synced."""
        entries, no_op = self._entries, self._module._Sync.no_op

        def update(proceed: Callable[..., None], key: str, *args: Any, **kwargs: Any) -> None:
            if not note(key):
                proceed(key, *args, **kwargs)
                return
            sync = entries[key].meta.sync
            stock, sync._fn = sync._fn, no_op  # `sync_dist` itself must stay: Lightning compares it between calls
            try:
                proceed(key, *args, **kwargs)
            finally:
                sync._fn = stock

        intercept(patches, entries, "update_metrics", update)

    def on_read(self, patches: Patches, read: Callable[[], Mapping[str, Any]]) -> None:
        """Let ``read`` answer every request for the epoch's values."""
        intercept(patches, self._entries, "metrics", lambda proceed, on_step: proceed(True) if on_step else read())

    def logged(self, key: str) -> Logged:
        entry = self._entries[key]
        meta = entry.meta
        return Logged(
            hook=meta.fx.partition(".")[0],
            name=meta.name,
            loader=meta.dataloader_idx,
            suffixed=meta.add_dataloader_idx,
            on_step=meta.on_step,
            on_epoch=meta.on_epoch,
            prog_bar=meta.prog_bar,
            logger=meta.logger,
            reduction=meta.reduce_fx.__name__,
            sync_dist=meta.sync.should,
            own_group=meta.sync.group is not None,
            rank_zero_only=meta.sync.rank_zero_only,
            attribute=None if entry.is_tensor else meta.metric_attribute or "",
        )

    def holds(self, key: str) -> bool:
        return key in self._entries and not self._entries[key].has_reset

    def metric(self, key: str) -> Any:
        """The torchmetrics object that this rank logged under ``key``, in this epoch or before."""
        return self._entries[key].value if key in self._entries else None

    def total(self, key: str) -> tuple[Tensor, Tensor | None]:
        """The accumulated value and, for a mean, the weight by which it is still to be divided."""
        entry = self._entries[key]
        return entry.value, getattr(entry, "cumulated_batch_size", None)

    def last(self, key: str) -> Tensor:
        """The value of the latest step."""
        return self._entries[key]._forward_cache  # type: ignore[no-any-return]

    def settle(self, key: str, value: object) -> None:
        """Give the entry its epoch value, which lasts until it is logged again."""
        self._entries[key]._computed = value

    def stand_in(self, logged: Logged, value: object) -> object:
        """An entry for a value that this rank did not log. It never enters Lightning's own collection."""
        meta = self._module._Metadata(
            fx=logged.hook,
            name=logged.name,
            prog_bar=logged.prog_bar,
            logger=logged.logger,
            on_step=logged.on_step,
            on_epoch=True,
            reduce_fx=getattr(torch, logged.reduction),
            add_dataloader_idx=logged.suffixed,
            dataloader_idx=logged.loader,
        )
        return SimpleNamespace(meta=meta, _computed=value, has_reset=False, is_tensor=True)

    def read(self, hidden: Container[str], stand_ins: Mapping[str, Any]) -> Mapping[str, Any]:
        """The epoch's values as Lightning gives them, for the callbacks, the logger and the progress bar."""
        # Of two values with one name the later wins, and that is the one from the epoch's end.
        early = {key: entry for key, entry in stand_ins.items() if not entry.meta.fx.endswith("_epoch_end")}
        entries = {**early, **self._entries, **stand_ins}
        return self._read((key, entry) for key, entry in entries.items() if key not in hidden)

    def compute(self, keys: Container[str]) -> None:
        """Have Lightning compute these entries, with its own collectives and in its own order."""
        self._read((key, entry) for key, entry in self._entries.items() if key in keys)

    def _read(self, entries: Iterable[tuple[str, object]]) -> Mapping[str, Any]:
        view = type(self._entries)(self.training)
        view.dataloader_idx = self.loader
        view.update(entries)
        return view.metrics(False)  # type: ignore[no-any-return]
