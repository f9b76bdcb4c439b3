"""Does the script appear to rely on the sampler's padding? Scripts that gather for themselves do, some silently.

There are two sources: the collectives that were seen in earlier passes, and the names that the script's code uses.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct, structs
from torchmetrics import Metric

from lightning_ddp_guard.compat.torch.metrics import has_unreduced_list, metrics_in, syncs_its_own_way
from lightning_ddp_guard.records import STRATEGY_CALLERS, Call, Caller, Location
from lightning_ddp_guard.syncing.code_scan import reachable_uses, uses_in_callers
from lightning_ddp_guard.syncing.uses import GATHERS_OF_EQUAL_SHAPES, Use

if TYPE_CHECKING:
    import lightning.pytorch as pl

_SCRIPTS_OWN = (Caller.DIRECT, Caller.LOG, Caller.MODULE_ALL_GATHER, *STRATEGY_CALLERS)
_WAITING = ("barrier", "monitored_barrier", "broadcast", "broadcast_object_list", "reduce_boolean_decision")
_SYNCING = ("gather_all", "compute", "save_checkpoint")
_COUNTING = ("num_val_batches", "num_test_batches", "is_last_batch")  # to do something in the last step
_READING_FILES = ("load", "loads", "loadtxt", "load_file", "read", "readlines", "read_text", "read_csv", "read_parquet")
_PADDED_SIZES = (("sampler", "num_samples"), ("sampler", "total_size"))
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class Reason(Struct, frozen=True):
    """Why the ranks must keep equal batches or steps, so that the padding stays or no rank goes on alone."""

    text: str  # completes "... because"
    location: Location | None = None


class Requirements(Struct, frozen=True):
    """What a script requires of its batches, each with the first reason that was found."""

    equal_batches: Reason | None = None  # every rank's batches must be the same size
    equal_steps: Reason | None = None  # only their number must be the same
    no_single: Reason | None = None  # a batch of one sample would break

    def __or__(self, other: "Requirements") -> "Requirements":
        return Requirements(**{name: mine or getattr(other, name) for name, mine in structs.asdict(self).items()})


def requirements_of_call(call: Call, in_step: bool) -> Requirements:
    """What a collective that was seen during a pass says of the script."""
    location = Location(call.site.file, call.site.line) if call.site else None
    reason = Reason(f"the script calls {call.via or call.op} during evaluation", location)
    if call.via in _SCRIPTS_OWN and "barrier" not in call.op and "broadcast" not in call.op:
        return Requirements(equal_batches=reason)
    return Requirements(equal_steps=reason if in_step else None)


def requirements_of_code(module: "pl.LightningModule", callbacks: Sequence[object], stage: str) -> Requirements:
    """What the code of this stage's hooks says. ``stage`` is ``validation`` or ``test``."""

    def uses(*hooks: str, later: bool = True) -> list[Use]:
        return reachable_uses(itertools.product((module, *callbacks), hooks), module, later=later)

    def metrics(test: Callable[[Metric], bool], what: str) -> list[Reason]:
        return [Reason(f"the metric {name!r} {what}") for name, metric in metrics_in(module).items() if test(metric)]

    steps = f"{stage}_step", f"on_{stage}_batch_start", f"on_{stage}_batch_end", *_TRANSFER_HOOKS
    in_steps = uses(*steps, later=False)
    in_pass = uses(*steps) + uses(*(f"on_{stage}_{when}" for when in ("start", "epoch_start", "epoch_end", "end")))
    after_loops = uses("on_fit_end", "teardown") + uses_in_callers()
    after_pass = after_loops + uses("on_train_epoch_end", "on_train_end")

    equal_batches = _reasons(_need_equal_batches(in_pass, after_pass))
    equal_batches += metrics(syncs_its_own_way, "has a sync of its own")
    if _named(after_loops, "compute") and not _named(in_pass, "compute"):
        # Once the loops have ended torchmetrics syncs by itself, and gathers such a list one element at a time.
        equal_batches += metrics(has_unreduced_list, "is computed after the Trainer call")
    equal_steps = _reasons(_named(in_steps, *_WAITING, *_SYNCING, *_COUNTING))
    equal_steps += metrics(lambda metric: metric.dist_sync_on_step, "syncs in every step")
    no_single = _reasons(use for use in _named(in_pass, "squeeze") if use.bare_call)
    return Requirements(*(next(iter(reasons), None) for reasons in (equal_batches, equal_steps, no_single)))


def _need_equal_batches(in_pass: list[Use], after_pass: list[Use]) -> Iterator[Use]:
    """The uses that point to a gather of the script's own, the plainest first."""
    yield from (use for use in in_pass if use.carries_data())
    yield from (use for use in in_pass if use.names[-2:] in _PADDED_SIZES)
    yield from gathers_through_files(in_pass)
    filled = {use.names[-2] for use in _named(in_pass, "append", "extend") if len(use.names) > 2}
    if any(filled.intersection(use.names[1:]) for use in after_pass):  # later code mentions a list that the pass fills
        yield from _named(after_pass, *GATHERS_OF_EQUAL_SHAPES)


def gathers_through_files(uses: list[Use]) -> list[Use]:
    """The barriers of a script in which each rank may write a file, all wait, and one reads them."""
    return _named(uses, "barrier") if _named(uses, *_READING_FILES) else []


def _named(uses: Iterable[Use], *names: str) -> list[Use]:
    return [use for use in uses if use.names[-1] in names]


def _reasons(uses: Iterable[Use]) -> list[Reason]:
    return [Reason(f"the script uses {use.names[-1].rstrip('=')}", use.location) for use in uses]
