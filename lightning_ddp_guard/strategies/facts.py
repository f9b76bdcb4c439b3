"""Notes the facts of a ``fit`` that can explain a later fault: where it began, and what became of its gradients.

It decides nothing, and adds no collective. The rules in ``diagnosis.rules.training`` weigh what it has noted.
"""

import sys
from threading import get_ident
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.lightning.evaluation import is_users
from lightning_ddp_guard.compat.torch import reducer
from lightning_ddp_guard.compat.torch.execution import in_backward, uncompiled
from lightning_ddp_guard.loop import Order, Proceed, Span, Subscriber, points_of
from lightning_ddp_guard.monitor.guard import Callsites, Guard
from lightning_ddp_guard.records import Frame

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MOST_NAMES, _LONGEST_TEXT = 8, 500


class GradientRecorder(Subscriber):
    """Records which parameters got no gradient in a backward, and a backward that failed or bypassed DDP."""

    order = Order.MONITOR

    def __init__(self, guard: Guard, trainer: "pl.Trainer", callsites: Callsites) -> None:
        self._guard, self._trainer, self._callsites = guard, trainer, callsites
        self._ddp: DistributedDataParallel | None = None  # if its reducer can be asked
        self._in_lightnings_backward = False

    def start_backward(self, loss: torch.Tensor) -> None:
        self._guard.start_backward(loss)
        self._in_lightnings_backward = True
        self._guard.counts.backwards += 1

    def end_backward(self) -> None:
        self._guard.end_backward()
        self._in_lightnings_backward = False
        if self._ddp is not None and (names := reducer.awaited_parameters(self._ddp)):
            moment = self._guard.counts.backwards, self._guard.reached
            self._guard.note(no_gradient=tuple(names[:_MOST_NAMES]), no_gradient_at=moment)

    def setting_up_strategy(self) -> Span:
        yield None
        model = self._trainer.strategy.model
        if not isinstance(model, DistributedDataParallel):
            return
        reducer.note_wrapped(model)
        # With a static graph, or when it looks for unused parameters, DDP sees to them itself.
        needs_all = not model.static_graph and not model.find_unused_parameters
        if needs_all and hasattr(model, "reducer") and reducer.REDUCER.is_available(warn=self._trainer.is_global_zero):
            self._ddp = model
        if not self._trainer.lightning_module.automatic_optimization or _can_catch_backward(self._trainer):
            self._guard.patches.wrap(torch.autograd, "backward", uncompiled(self._run_backward))

    def _run_backward(self, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        guard = self._guard
        is_plain = get_ident() == guard.thread and not self._in_lightnings_backward and not in_backward()
        is_plain = is_plain and not self._trainer.lightning_module.automatic_optimization
        if is_plain and guard.facts.plain_backward is None and (site := self._callsites.origin(sys._getframe()).site):
            guard.note(plain_backward=Frame(*site, user=True))
        if get_ident() != guard.thread or not self._in_lightnings_backward or in_backward():
            return wrapped(*args, **kwargs)
        if guard.facts.backward_error:
            guard.note(backward_error="", no_gradient_at=None)
        try:
            return wrapped(*args, **kwargs)
        except Exception as error:
            if getattr(self._trainer.strategy.model, "require_backward_grad_sync", False):
                moment = guard.counts.backwards, guard.reached
                guard.note(backward_error=type(error).__name__, no_gradient_at=moment)
            raise


def _can_catch_backward(trainer: "pl.Trainer") -> bool:
    """Whether a method of the user's runs around it, under automatic optimization."""
    module, plugin = trainer.lightning_module, trainer.precision_plugin
    return any(map(is_users, (module.backward, module.optimizer_step, plugin.backward)))


class StartRecorder(Subscriber):
    """Records the checkpoint and the step at which a ``fit`` begins."""

    order = Order.MONITOR

    def __init__(self, guard: Guard, trainer: "pl.Trainer") -> None:
        self._guard, self._trainer = guard, trainer

    def loading_checkpoint(self, path: Any) -> Span:
        self._guard.note(checkpoint=str(path or "")[-_LONGEST_TEXT:])
        yield None

    def ending_load(self) -> Span:
        """Lightning's barrier here is named for the step, so that the gate compares the ranks' steps at no cost."""
        epoch, step = self._trainer.current_epoch, self._trainer.global_step
        if step and not self._guard.facts.checkpoint:  # an earlier fit may have left the ranks at different steps
            yield None
            return
        self._guard.note(start=(epoch, step))
        with self._guard.named(f"the start at epoch {epoch}, step {step}"):
            yield None


STARTING = Feature("ranks that resume from different checkpoints are not named", points_of(StartRecorder))
