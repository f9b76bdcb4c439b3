"""Without ``sync_grads=True``, ``self.all_gather`` cuts a tensor off from its graph. Does the loss depend on it?

Many scripts gather such a tensor only to log it. So for one batch, the result and the constants that are computed from
it are *marked*, by their class. Where one of them meets a tensor that has a graph, a hook waits for a backward. Every
operation still runs as it would, on plain tensors.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.lightning.gathers import leaves, on_all_gather
from lightning_ddp_guard.compat.lightning.results import users_line
from lightning_ddp_guard.loop import Order, Scope, Span, Subscriber
from lightning_ddp_guard.records import Location, Stage
from lightning_ddp_guard.syncing.reporter import Reporter
from lightning_ddp_guard.training import rules

_JOINS = ("cat", "concat", "concatenate", "stack", "vstack", "__setitem__", "copy_")  # may put the rank's own part back
_CUTS = ("detach", "data")
_marks: dict[int, tuple[Callable[[], Tensor | None], Callable[[Tensor], None]]] = {}  # by id: it, and the hook


class _Marked(Tensor):
    """A constant that would have a gradient on one device."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [leaf for _, leaf in leaves([args, kwargs]) if isinstance(leaf, Tensor)]
        marked: list[Tensor] = [tensor for tensor in inputs if type(tensor) is cls]
        if torch.compiler.is_compiling() or not marked:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        for tensor in marked:
            tensor.__class__ = Tensor
        try:
            result = function(*args, **kwargs or {})
            with tolerating(Exception, when="following a gathered tensor"):
                _pass_on(function, inputs, marked, result)
        finally:
            for tensor in marked:
                tensor.__class__ = cls
        return result


def _pass_on(function: Any, inputs: list[Tensor], marked: list[Tensor], result: Any) -> None:
    name = getattr(function, "__name__", "")
    if name == "__get__":  # of a property
        name = getattr(function.__self__, "__name__", "")
    takes_only_form = name.endswith("_like") or name.startswith("new_")
    takes_only_form |= (name == "to" or name.endswith("_as")) and inputs[0] is not marked[0]
    # One that the script has given its own part back has a graph by now.
    if name in _CUTS or takes_only_form or not torch.is_grad_enabled() or marked[0].requires_grad:
        return
    for _, output in leaves(result) if id(marked[0]) in _marks else ():
        if type(output) is Tensor and output.is_floating_point():
            if not output.requires_grad:
                _mark(output, _marks[id(marked[0])][1])
            elif name not in _JOINS:
                output.register_hook(_marks[id(marked[0])][1])


def _mark(tensor: Tensor, hook: Callable[[Tensor], None]) -> None:
    _marks[id(tensor)], tensor.__class__ = (weakref.ref(tensor), hook), _Marked


def _unmark_all() -> None:
    while _marks:
        if (tensor := _marks.popitem()[1][0]()) is not None:
            tensor.__class__ = Tensor


class LostGradients(Subscriber):
    """Follows what each line gathers in the second batch in which it does: the first may set something up."""

    order = Order.TRAINING

    def __init__(self, scope: Scope, reporter: Reporter) -> None:
        self._trainer, self._reporter = scope.trainer, reporter
        self._batches: dict[Location | None, set[int]] = {}  # the first few in which each line has cut a graph
        self._in_loss: list[Location | None] = []
        self._marking: Scope | None = None

    def follow(self, scope: Scope) -> None:
        on_all_gather(scope.patches, self._trainer, self._observe)
        scope.callback(self._stop_marking)

    def _observe(self, data: Any, result: Any) -> None:
        if not (torch.is_grad_enabled() and self._trainer.training):
            return
        for (_, given), (_, gathered) in zip(leaves(data), leaves(result), strict=True):
            if getattr(given, "requires_grad", False) and type(gathered) is Tensor and not gathered.requires_grad:
                batches = self._batches.setdefault(line := users_line(), set())
                if len(batches) < 3:
                    batches.add(self._trainer.fit_loop.total_batch_idx)
                if len(batches) == 2 and not self._in_loss:
                    self._start_marking()
                    _mark(gathered, functools.partial(_note, self._in_loss, line))

    def _start_marking(self) -> None:
        if self._marking is None:
            self._marking = Scope(self._trainer)
            self._marking.callback(_unmark_all)
            self._marking.subscribe(self)

    def _stop_marking(self) -> None:
        marking, self._marking = self._marking, None
        if marking is not None:
            marking.close()

    def following_batch(self) -> Span:
        self._stop_marking()
        self._reporter.findings(Stage.TRAIN, map(rules.lost_gradients, self._in_loss[:1]))
        yield None


def _note(lines: list[Location | None], line: Location | None, _: Tensor) -> None:
    lines.append(line)
