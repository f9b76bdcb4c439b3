"""Does the script appear to need the sampler's padding? Scripts that gather for themselves do, some silently."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torchmetrics import Metric

from lightning_ddp_guard.compat.torch import metrics as eval_metrics
from lightning_ddp_guard.evaluation.code_scan import Use, reachable_uses, users_frames, uses_in
from lightning_ddp_guard.records.incident import Location
from lightning_ddp_guard.records.state import Call

_OF_EQUAL_SHAPES = ("all_gather", "all_gather_into_tensor", "all_gather_single")
_CARRYING_DATA = (
    *_OF_EQUAL_SHAPES,
    *("all_gather_object", "gather_object", "gather_all_tensors", "all_reduce", "all_to_all", "all_to_all_single"),
    *("reduce_scatter", "reduce_scatter_tensor", "sync_dist_group="),
)
_CARRYING_DATA_IF_DISTRIBUTED = ("gather", "reduce", "scatter", "send", "recv", "isend", "irecv")
_MEETING = ("barrier", "monitored_barrier", "broadcast", "broadcast_object_list", "reduce_boolean_decision")
_SYNCING = ("gather_all", "compute", "save_checkpoint")
_COUNTING = ("num_val_batches", "num_test_batches", "is_last_batch")  # to do something in the last step
_READING_FILES = ("load", "loads", "loadtxt", "load_file", "read", "readlines", "read_text", "read_csv", "read_parquet")
_PADDED_SIZES = (("sampler", "num_samples"), ("sampler", "total_size"))
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_AFTER_THE_LOOPS = ("on_fit_end", "teardown")


@dataclass(frozen=True)
class Need:
    reason: str  # completes "the padding stayed because ..."
    location: Location | None = None


@dataclass(frozen=True)
class Needs:
    equal_batches: Need | None = None  # every rank's batches must be the same size
    equal_steps: Need | None = None  # only their number must be the same
    no_single: Need | None = None  # a batch of one sample would break

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(
            self.equal_batches or other.equal_batches,
            self.equal_steps or other.equal_steps,
            self.no_single or other.no_single,
        )


def needs_of_call(call: Call, in_step: bool) -> Needs:
    """What a collective that was seen during a pass says of the script."""
    location = Location(call.site.file, call.site.line) if call.site else None
    need = Need(f"the script calls {call.via or call.op} during evaluation", location)
    users = call.via in ("", "self.log") or call.via.startswith(("self.", "strategy."))
    if users and not any(kind in call.op for kind in ("barrier", "broadcast")):
        return Needs(equal_batches=need)
    return Needs(equal_steps=need if in_step else None)


def needs_of_code(module: Any, callbacks: Sequence[object], stage: str) -> Needs:
    """What the code of this stage's hooks says. ``stage`` is ``validation`` or ``test``."""

    def uses(hooks: Iterable[str]) -> list[Use]:
        return reachable_uses(itertools.product((module, *callbacks), hooks), module)

    in_steps = uses((f"{stage}_step", f"on_{stage}_batch_start", f"on_{stage}_batch_end", *_TRANSFER_HOOKS))
    in_pass = in_steps + uses(f"on_{stage}_{when}" for when in ("start", "epoch_start", "epoch_end", "end"))
    outside = uses(_AFTER_THE_LOOPS) + [use for frame in users_frames() for use in _own_uses(frame)]
    later = outside + uses(("on_train_epoch_end", "on_train_end"))
    metrics = eval_metrics.metrics_in(module)
    return Needs(
        equal_batches=_need(filter(_carries_data, in_pass))
        or _need(use for use in in_pass if use.names[-2:] in _PADDED_SIZES)
        or _gathers_through_files(in_pass)
        or _gathers_later(in_pass, later)
        or _metric_need(metrics, eval_metrics.syncs_its_own_way, "has a sync of its own")
        or _computes_later(in_pass, outside, metrics),
        equal_steps=_need(use for use in in_steps if use.names[-1] in _MEETING + _SYNCING + _COUNTING)
        or _metric_need(metrics, lambda metric: metric.dist_sync_on_step, "syncs in every step"),
        no_single=_need(use for use in in_pass if use.names[-1] == "squeeze" and use.bare_call),
    )


def gathers_in_compute(metric: Metric) -> bool:
    return _class_gathers_in_compute(type(metric))


@functools.lru_cache(maxsize=64)
def _class_gathers_in_compute(cls: type) -> bool:
    return any(_carries_data(use) or use.names[-1] == "gather_all" for use in reachable_uses([(cls, "compute")]))


def _own_uses(frame: Any) -> list[Use]:
    """The uses in a caller of the Trainer. A script's top level contains the code of all its classes: not those."""
    constants = tuple(None if hasattr(constant, "co_code") else constant for constant in frame.f_code.co_consts)
    return list(uses_in(frame.f_code.replace(co_consts=constants)))


def _need(uses: Iterable[Use]) -> Need | None:
    use = next(iter(uses), None)
    return Need(f"the script uses {use.names[-1].rstrip('=')}", use.location) if use else None


def _carries_data(use: Use) -> bool:
    *path, name = use.names
    distributed = use.origin.startswith("torch.distributed") or path[-1:] in (["strategy"], ["dist"], ["distributed"])
    return name in _CARRYING_DATA or (distributed and name in _CARRYING_DATA_IF_DISTRIBUTED)


def _names(uses: Iterable[Use], names: Sequence[str]) -> list[Use]:
    return [use for use in uses if use.names[-1] in names]


def _gathers_through_files(in_pass: list[Use]) -> Need | None:
    """Each rank writes a file, all meet, and one reads them."""
    return _need(_names(in_pass, ["barrier"])) if _names(in_pass, _READING_FILES) else None


def _gathers_later(in_pass: list[Use], later: list[Use]) -> Need | None:
    """The pass fills a list, and code that runs after it gathers and mentions that list."""
    lists = {use.names[-2] for use in _names(in_pass, ["append", "extend"]) if len(use.names) > 2}
    mentioned = any(lists.intersection(use.names[1:]) for use in later)
    return _need(_names(later, _OF_EQUAL_SHAPES)) if mentioned else None


def _computes_later(in_pass: list[Use], outside: list[Use], metrics: dict[str, Metric]) -> Need | None:
    """Once the loops have ended torchmetrics syncs by itself, and gathers such a list one element at a time."""
    if _names(outside, ["compute"]) and not _names(in_pass, ["compute"]):
        return _metric_need(metrics, eval_metrics.has_unreduced_list, "is computed after the Trainer call")
    return None


def _metric_need(metrics: dict[str, Metric], test: Callable[[Metric], bool], what: str) -> Need | None:
    return next((Need(f"the metric {name!r} {what}") for name, metric in metrics.items() if test(metric)), None)
