"""Keeps a non-finite step from the weights, and says where it came from.

The gradients are judged last of all, after the script's hooks and the clipping, so that a script which mends its own is
left alone. If they are not finite, a fused optimizer leaves out the step on the device, and for any other the device
zeroes them. The host asks whether it did only if a loss was not finite either, which it knows from the step exchange,
and then has the optimizer pass over the step. Otherwise the answer travels in the next step exchange.
"""

import contextlib
import socket
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.lightning.strategy import StrategyKind, kind_of
from lightning_ddp_guard.compat.torch import gradients
from lightning_ddp_guard.compat.torch.data import RecentIndices
from lightning_ddp_guard.compat.torch.weights import first_unsound, is_dense_float
from lightning_ddp_guard.loop import Order, Proceed, Scope, Span, Subscriber, points_of
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.records import Finding, Stage
from lightning_ddp_guard.syncing.exchange import exchange
from lightning_ddp_guard.syncing.reporter import Reporter
from lightning_ddp_guard.training import rules
from lightning_ddp_guard.training.rules import BadLosses, Fate
from lightning_ddp_guard.training.step_exchange import StepColumn, StepOutcome, Table
from lightning_ddp_guard.training.steps import Steps

MOST_IN_A_ROW = 10


class NonFiniteSteps(Subscriber):
    """Follows the optimizer steps of one ``fit``. Its owner calls ``after_batch`` with each step's exchange."""

    order = Order.TRAINING

    def __init__(self, scope: Scope, steps: Steps, indices: RecentIndices, reporter: Reporter) -> None:
        trainer, kind = scope.trainer, kind_of(type(scope.trainer.strategy))
        self.unreported: list[Finding] = []
        self._in_a_row = 0  # how many of the latest optimizer steps were not finite
        self._trainer, self._position, self._steps, self._reporter = trainer, scope.position, steps, reporter
        self._device, self._indices = trainer.strategy.root_device, indices
        self._skipping = scope.enter_context(gradients.StepSkipping())
        self._has_shards = kind in (StrategyKind.FSDP, StrategyKind.MODEL_PARALLEL)
        self._is_deepspeed = kind is StrategyKind.DEEPSPEED
        self._has_scaler = getattr(trainer.precision_plugin, "scaler", None) is not None
        self._has_scaler |= self._is_deepspeed and trainer.precision.startswith("16")
        self._are_finite: Tensor | None = None  # the gradients of this batch's optimizer steps, if it has had any
        self._awaited: tuple[int, int] | None = None  # the epoch and batch of which the next exchange will say that
        self._bad: BadLosses | None = None  # the first since the last optimizer step
        self._first_of_row: BadLosses | None = None
        self._is_following = False

    def follow(self, scope: Scope) -> None:
        trainer, self._is_following = self._trainer, True
        if self._has_scaler:
            return
        if self._reporter.strict and trainer.lightning_module.automatic_optimization:
            scope.patches.set(self._steps, "before_backward", self._stop_at_bad_loss)
        if _SCREENING.is_available(trainer, warn=trainer.is_global_zero):
            scope.subscribe(self)

    def fitting(self) -> Span:
        """No exchange follows the last step."""
        yield None
        if self._awaited and not self._steps.were_gradients_finite:
            self._note_bad_gradients(*self._awaited)
            self.report()

    def finish_gradients(self, proceed: Proceed, module: Any, optimizer: Any) -> None:
        proceed(module, optimizer)
        if isinstance(optimizer, torch.optim.LBFGS):  # its line search may try any point
            return
        if not self._is_deepspeed:
            with torch.no_grad():
                found = gradients.Gradients(optimizer)
                are_finite = found.are_finite(self._device)
                if self._has_shards:
                    _agree(are_finite)
                if not self._skipping.on_device(optimizer, are_finite):
                    found.zero_unless(are_finite)
            self._are_finite = are_finite if self._are_finite is None else are_finite & self._are_finite

        # The step has this wait anyway. Under manual optimization there is no exchange yet.
        step_exchange = self._steps.step_exchange
        if not self._bad and (step_exchange is None or step_exchange.read().is_finite(StepColumn.LOSS)):
            return
        if self._is_deepspeed:
            self._skipping.in_deepspeed(optimizer)
        elif not are_finite:
            self._skipping.on_host(optimizer)

    def after_batch(self, table: Table) -> None:
        """A collective if some rank's loss was not finite."""
        if not self._is_following:
            return
        trainer, are_finite, awaited = self._trainer, self._are_finite, self._awaited
        self._are_finite = self._awaited = None
        self._skipping.undo()
        if awaited and table.least[StepColumn.FINITE]:
            self._in_a_row, self._first_of_row = 0, None
        elif awaited:
            self._note_bad_gradients(*awaited)
        if self._is_deepspeed and not self._position.is_accumulating:
            are_finite = torch.full((), not getattr(trainer.optimizers[0], "overflow", False), device=self._device)

        if not self._bad and not table.is_finite(StepColumn.LOSS):
            self._bad = self._bad_losses(table)
        if self._bad and not self._position.is_accumulating:
            self._conclude(self._bad, was_left_out=are_finite is not None and not are_finite)
            self._bad = None
        elif are_finite is not None and not self._has_scaler:
            self._steps.were_gradients_finite = are_finite.float()
            self._awaited = trainer.current_epoch, trainer.fit_loop.batch_idx

    def report(self) -> None:
        """It may stop the job, so call it between two batches, where a rescue can save the training state."""
        findings, self.unreported = self.unreported, []
        self._reporter.findings(Stage.TRAIN, findings)
        if self._in_a_row >= MOST_IN_A_ROW:
            self._reporter.stop(rules.never_finite(self._in_a_row, self._first_of_row, self._trainer.world_size))

    def _note_bad_gradients(self, epoch: int, batch: int) -> None:
        self._in_a_row += 1
        self.unreported.append(rules.non_finite_gradients(epoch, batch, self._reporter.strict))

    def _bad_losses(self, table: Table) -> BadLosses | None:
        """A collective, if there are any. A loss with no weight is often 0 / 0, and does not count."""
        is_bad = ~np.isfinite(table.rows[:, StepColumn.LOSS]) & (table.rows[:, StepColumn.WEIGHT] != 0)
        if not is_bad.any():
            return None
        rank, mine = self._trainer.global_rank, None
        if is_bad[rank]:
            loss = float(table.rows[rank, StepColumn.LOSS])
            iterators, ahead = self._position.iterators, self._position.batches_read_ahead
            order = int(self._steps.first_bad_loss or 0)
            indices = self._indices.of_last_batch(iterators[0], ahead) if len(iterators) == 1 else []
            mine = rules.BadLoss(rank, loss, socket.gethostname(), list(map(str, indices)), order)
        losses = list(filter(None, exchange("the non-finite loss", mine)))
        trained = int((table.rows[:, StepColumn.PART] == StepOutcome.TRAINED).sum())
        return BadLosses(losses, trained, self._trainer.current_epoch, self._position.batches_done)

    def _stop_at_bad_loss(self, table: Table) -> None:
        if bad := self._bad_losses(table):
            self._reporter.findings(Stage.TRAIN, [rules.non_finite_loss(bad, Fate.STOPPED, strict=True)])

    def _conclude(self, bad: BadLosses, *, was_left_out: bool) -> None:
        """A collective: see what became of the optimizer step that followed these losses."""
        module, fate, spoilt = self._trainer.lightning_module, Fate.SCALER, None
        if not self._has_scaler:
            mine = was_left_out, first_unsound(dict(module.named_parameters()))
            were_left_out, unsound = zip(*exchange("the non-finite step", mine), strict=True)
            fate, spoilt = Fate.TAKEN, next(filter(None, unsound), None)
            if any(were_left_out):
                fate = Fate.SKIPPED if module.automatic_optimization or self._is_deepspeed else Fate.ZEROED
                spoilt = spoilt or _mend_buffers(module)
        if spoilt or fate in (Fate.SKIPPED, Fate.ZEROED):
            self._in_a_row, self._first_of_row = self._in_a_row + 1, self._first_of_row or bad
        elif module.automatic_optimization:  # under manual optimization the step may be yet to come
            self._in_a_row, self._first_of_row = 0, None
        self.unreported.append(rules.non_finite_loss(bad, fate, spoilt, strict=self._reporter.strict))


_SCREENING = Feature("non-finite gradients reach the weights", (*points_of(NonFiniteSteps), *gradients.NAMES))


def _agree(are_finite: Tensor) -> None:
    """Each rank holds only a shard of the gradients."""
    guard = Guard.current()
    with guard.named("whether the gradients are finite") if guard else contextlib.nullcontext():
        dist.all_reduce(are_finite.view(torch.uint8), dist.ReduceOp.MIN)


def _mend_buffers(module: torch.nn.Module) -> str | None:
    """A collective. A forward that met a NaN has left it in its rank's running statistics, so take another rank's.

    Returns the name of a buffer that is NaN on every rank.
    """
    buffers = {name: buffer for name, buffer in module.named_buffers() if is_dense_float(buffer)}
    mine = {name: bool(each.isnan().any()) for name, each in buffers.items() if not each.isfinite().all()}
    everyone = exchange("the non-finite buffers", mine)
    names = dict.fromkeys(name for theirs in everyone for name in theirs)
    sources = {name: next((rank for rank, theirs in enumerate(everyone) if name not in theirs), None) for name in names}
    sound = {name: buffers[name] for name in buffers if sources.get(name) == dist.get_rank()}
    for theirs in exchange("the sound buffers", sound):
        for name in theirs.keys() & mine.keys():
            if buffers[name].shape == theirs[name].shape:
                buffers[name].detach().copy_(theirs[name])
    return next((name for name in names if all(theirs.get(name) for theirs in everyone)), None)
