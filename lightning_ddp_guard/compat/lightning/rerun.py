"""What an evaluation step changes in Lightning and in torchmetrics, saved so that the step can be taken back."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.utils._pytree import tree_unflatten
from torchmetrics import Metric

from lightning_ddp_guard.compat.features import names_in
from lightning_ddp_guard.compat.torch.metrics import reduction, states

if TYPE_CHECKING:
    import lightning.pytorch as pl

NAMES = (
    *names_in("Trainer._evaluation_loop", "batch_progress", "_seen_batches_per_dataloader", "_has_run"),
    *names_in("Trainer._logger_connector", "_first_loop_iter", "_current_fx"),
    "Trainer.lightning_module._current_fx_name",
    "{tree}.utilities.combined_loader:CombinedLoader._spec",
)
MODULE_BOOKKEEPING = ("_trainer", "_current_fx_name", "_metric_attributes", "forward")  # Lightning sets them in a step
REMADE_BY_LOG = ("_device", "_dtype", "_defaults")  # of a metric, which `self.log` moves to the device it is on
_METRIC_BOOKKEEPING = ("_update_count", "_computed", "_forward_cache")

Restore = Callable[[], None]


def changed_by_update(metric: Metric) -> list[str]:
    """The attributes that torchmetrics changes when the metric is fed. A wrapper may show its inner metric's too."""
    return [name for name in (*metric._defaults, *_METRIC_BOOKKEEPING) if name in vars(metric)]


def save_metrics(metrics: Sequence[Metric], *, copy: bool) -> Restore:
    """Without ``copy``, the states must be replaced before the next update. Shared states stay shared."""
    copies: dict[int, object] = {}

    def saved(state: object) -> object:
        if not copy or not isinstance(state, Tensor | list):
            return state
        if id(state) not in copies:
            copies[id(state)] = state.clone() if isinstance(state, Tensor) else list(state)
        return copies[id(state)]

    values = [{name: saved(vars(metric)[name]) for name in changed_by_update(metric)} for metric in metrics]
    return functools.partial(_restore, list(zip(metrics, values, strict=True)))


def unreduced_lists(metric: Metric) -> dict[str, list[Any]]:
    """The states that torchmetrics gathers item by item, so that they must be equally long on all ranks."""
    lists = {name: state for name, state in states(metric).items() if isinstance(state, list)}
    return {name: state for name, state in lists.items() if name in vars(metric) and reduction(metric, name) is None}


def totals_of(metric: Metric) -> list[float]:
    """For each state that grows with the samples: its sum, or the number of elements in its list."""
    totals = []
    for name, state in states(metric).items():
        if isinstance(state, list):
            totals.append(float(sum(item.numel() if isinstance(item, Tensor) else 1 for item in state)))
        elif isinstance(state, Tensor) and reduction(metric, name) == "sum":
            totals.append(state.abs().sum().item())
    return totals


def save_loop(trainer: "pl.Trainer") -> Restore:
    """The logged values and the loop's counters. Lightning replaces an entry's tensors, and never changes one."""
    loop, connector, module = trainer._evaluation_loop, trainer._logger_connector, trainer.lightning_module
    entries, progress = dict(loop._results), loop.batch_progress.state_dict()
    step_numbers = dict(loop._seen_batches_per_dataloader)
    attributes = [(entry, dict(vars(entry))) for entry in entries.values()]
    attributes.append((connector, {name: getattr(connector, name) for name in ("_first_loop_iter", "_current_fx")}))
    attributes.append((module, {"_current_fx_name": module._current_fx_name}))

    def restore() -> None:
        for now, before in ((loop._results, entries), (loop._seen_batches_per_dataloader, step_numbers)):
            now.clear()
            now.update(before)
        loop.batch_progress.load_state_dict(progress)
        _restore(attributes)

    return restore


def count_step(trainer: "pl.Trainer") -> None:
    """Move the loop's progress past a step that was taken back and has no short form."""
    progress = trainer._evaluation_loop.batch_progress
    for moment in ("ready", "started", "processed", "completed"):
        getattr(progress, f"increment_{moment}")()


def combine(combined_loader: Any, parts: list[Any]) -> Any:
    """One step's batch, from that of each loader which takes part in it."""
    return parts[0] if combined_loader._mode == "sequential" else tree_unflatten(parts, combined_loader._spec)


def _restore(attributes: Sequence[tuple[Any, dict[str, Any]]]) -> None:
    for owner, values in attributes:
        vars(owner).update(values)
