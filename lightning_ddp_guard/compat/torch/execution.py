"""Where torch runs the user's code other than plainly: on autograd's threads, and under ``torch.compile``."""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch._compile import _disable_dynamo

P = ParamSpec("P")
T = TypeVar("T")
Line = tuple[str, int, str]  # file, line, function

_BACKWARD_FILES = ("torch/autograd/graph.py", "torch/autograd/__init__.py")


def in_backward() -> bool:
    """Whether this thread works for autograd. For a GPU that is a thread of autograd's, while the caller waits."""
    return bool(getattr(torch._C, "_current_graph_task_id", lambda: -1)() != -1)


def with_autograd(stack: Sequence[Line], others: Iterable[Sequence[Line]]) -> list[Line]:
    """Continue a stack that ends in backward with that of autograd's thread. Stacks are outermost first.

    Python did not start that thread, so its stack begins neither in ``threading`` nor in a module.
    """
    if stack and stack[-1][0].endswith(_BACKWARD_FILES):
        foreign = [each for each in others if each and each[0][0] != threading.__file__ and each[0][2] != "<module>"]
        return [*stack, *max(foreign, key=len, default=())]
    return list(stack)


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """After a graph break, torch.compile would go on to compile the guard's own frames."""
    if "torch._dynamo" not in sys.modules:  # the script may import it later. A bound method takes no attribute
        return breaks_graph(lambda *args, **kwargs: function(*args, **kwargs))
    disabled: Callable[P, T] = torch.compiler.disable(function)
    return disabled


def breaks_graph(function: Callable[P, T]) -> Callable[P, T]:
    """``uncompiled`` for a function that is defined before anybody imports the compiler, which takes a second."""
    lazily_disabled: Callable[P, T] = _disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:
            return lazily_disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def forbids_graph_break() -> bool:
    """Whether the caller is being traced with ``fullgraph=True``."""
    return torch.compiler.is_compiling() and _traces_one_graph()


def _traces_one_graph() -> bool:
    """The compiler calls this itself as it traces, and takes the result as a constant."""
    try:
        tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
        return bool(tracer.one_graph or getattr(tracer, "error_on_graph_break", False))
    except (AttributeError, KeyError):  # torch.export, which has no such tracer and allows no break
        return True


vars(_traces_one_graph)["_dynamo_marked_constant"] = True  # what assume_constant_result does, without the import
