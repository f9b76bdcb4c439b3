"""Tells the hooks of a training step that nobody has implemented. Calling those costs Lightning more than the guard
costs in all, so the guard leaves them out."""

from collections.abc import Callable
from typing import Any

from lightning_ddp_guard.compat.lightning.trees import lightning_module

_IN_EVERY_STEP = (
    *("on_train_batch_start", "on_before_zero_grad", "on_before_backward"),
    *("on_after_backward", "on_before_optimizer_step", "on_train_batch_end"),
)


class EmptyHooks:
    """It finds none if a profiler records the hooks, or if somebody else has wrapped Lightning's calls of them."""

    def __init__(self, trainer: Any) -> None:
        self._owners: dict[object, Callable[[], Any]] = {}  # by the function with which Lightning calls them
        calls, hooks = lightning_module(trainer, "trainer.call"), lightning_module(trainer, "core.hooks").ModelHooks
        bases = hooks, lightning_module(trainer, "callbacks.callback").Callback
        functions = (getattr(base, name) for base in bases for name in _IN_EVERY_STEP)
        self._empty = {function for function in functions if _does_nothing(function)}
        if type(trainer.profiler).__name__ == "PassThroughProfiler":
            self._add(calls, calls._call_callback_hooks, lambda: trainer.callbacks)
            self._add(calls, calls._call_lightning_module_hook, lambda: (trainer.lightning_module,))

    def is_empty(self, caller: object, hook: str) -> bool:
        """It looks afresh each time, since a script may add a hook or a callback at any moment."""
        if hook not in _IN_EVERY_STEP or (owners := self._owners.get(caller)) is None:
            return False
        return all(getattr(getattr(owner, hook), "__func__", None) in self._empty for owner in owners())

    def _add(self, calls: Any, caller: Any, owners: Callable[[], Any]) -> None:
        if getattr(caller, "__globals__", None) is vars(calls) and not hasattr(caller, "__wrapped__"):
            self._owners[caller] = owners


def _does_nothing(function: Any) -> bool:
    """Whether it uses no name, and so can have no effect."""
    code = getattr(function, "__code__", None)
    return code is not None and not code.co_names and not code.co_freevars
