"""torch's functional collectives, which DTensor and compiled code use, and which call the backend from C++.

They are operators, so the guard steps in as their kernel for real devices, and calls the stock kernel in turn. That is
below everything that ``torch.compile`` traces: it sees no change, and its graphs come through here when they run.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import distributed_c10d

from lightning_ddp_guard.compat.features import Feature
from lightning_ddp_guard.compat.torch.c10d import Arguments
from lightning_ddp_guard.compat.torch.execution import uncompiled

FUNCTIONAL = Feature(
    "DTensor's collectives are counted, but not compared",
    ("torch.distributed.distributed_c10d:_resolve_process_group", "torch.library:Library._destroy"),
)

Listener = Callable[[Any, str, Arguments, str, Callable[[], Any]], Any]  # group, op, arguments, device type, the call


class _Operator(NamedTuple):
    op: str  # as messages name it
    gathers: bool = False  # the ranks agree on the size of the output, as they do in ProcessGroup's own method
    sized: bool = True


_OPERATORS = {
    **dict.fromkeys(
        ("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_"), _Operator("all_reduce")
    ),
    **{f"all_gather_into_tensor{end}": _Operator("all_gather", gathers=True) for end in ("", "_out", "_coalesced")},
    **{f"reduce_scatter_tensor{end}": _Operator("reduce_scatter") for end in ("", "_out", "_coalesced")},
    **dict.fromkeys(("broadcast", "broadcast_"), _Operator("broadcast")),
    "all_to_all_single": _Operator("all_to_all", sized=False),
}


def intercept(listener: Listener) -> Callable[[], None]:
    """Turn each functional collective into a call of ``listener``, and return the function that undoes it."""
    library: Any = torch.library.Library("_c10d_functional", "IMPL")
    listeners = [listener]  # torch keeps the last kernel of each operator for good, and the listener must not stay
    for name, operator in _OPERATORS.items():
        stock = getattr(getattr(torch.ops._c10d_functional, name, None), "default", None)
        if stock is None or not stock.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeExplicitAutograd):
            continue
        for key in ("CPU", "CUDA"):
            if not stock.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)):  # somebody else's stays
                library.impl(name, uncompiled(_kernel(stock, operator, listeners)), key)

    def undo() -> None:
        library._destroy()
        listeners.clear()

    return undo


def _kernel(stock: Any, operator: _Operator, listeners: list[Listener]) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        run = functools.partial(stock._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        tensors: Sequence[torch.Tensor] = args[0] if isinstance(args[0], list) else args[:1]
        group = args[-1]
        if isinstance(group, str):
            group = distributed_c10d._resolve_process_group(group)  # type: ignore[attr-defined, arg-type]
        if not listeners or not isinstance(group, distributed_c10d.ProcessGroup):  # a form that is not known here
            return run()
        count = sum(tensor.numel() for tensor in tensors) * (args[1] if operator.gathers else 1)
        own = tensors[0]
        arguments = Arguments(own.dtype, count if operator.sized else None, shape=own.shape, device=own.device)
        return listeners[0](group, operator.op, arguments, own.device.type, run)

    return kernel
