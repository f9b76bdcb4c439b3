"""Read the user's code without running it: which dotted names do some methods use, directly or through others?

It is a heuristic over bytecode. It follows ``self.helper``, submodules, and functions and modules in the globals, but
not ``getattr`` or a function kept in a local variable. It tells whether a metric's ``compute`` gathers for itself, and
whether a script relies on the sampler's padding.
"""

import contextlib
import dis
import functools
import inspect
import sys
import traceback
from collections import deque
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from msgspec import Struct
from torch import nn

from lightning_ddp_guard.records import Location

_LIBRARIES = frozenset(
    {"torch", "torchmetrics", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "numpy"}
    | {"lightning_ddp_guard", "ray", "wrapt", "pytest", "_pytest", "pluggy"}
    | sys.stdlib_module_names
) - {"__main__"}
_ENTRIES = ("forward", "__call__", "update", "compute")  # how an object is used when it is passed on or called
_MOST_FUNCTIONS = 300

GATHERS_OF_EQUAL_SHAPES = ("all_gather", "all_gather_into_tensor", "all_gather_single")
_CARRYING_DATA = (
    *("all_gather_object", "gather_object", "gather_all_tensors", "all_reduce", "all_to_all", "all_to_all_single"),
    *("reduce_scatter", "reduce_scatter_tensor", "sync_dist_group=", *GATHERS_OF_EQUAL_SHAPES),
)
_CARRYING_DATA_IF_DISTRIBUTED = ("gather", "reduce", "scatter", "send", "recv", "isend", "irecv")


class Use(Struct, frozen=True):
    """One dotted name, such as ``self.trainer.strategy.reduce``. A keyword argument is one name that ends in ``=``."""

    names: tuple[str, ...]
    location: Location
    bare_call: bool = False  # called with no argument
    origin: str = ""  # the module that it comes from, where known: "torch.distributed"

    def carries_data(self) -> bool:
        """Whether it names a collective that moves data between the ranks."""
        *path, name = self.names
        by_name = bool(path) and path[-1] in ("strategy", "dist", "distributed")
        distributed = by_name or self.origin.startswith("torch.distributed")
        return name in _CARRYING_DATA or (distributed and name in _CARRYING_DATA_IF_DISTRIBUTED)


def _is_users(namespace: dict[str, Any]) -> bool:
    return str(namespace.get("__name__")).partition(".")[0] not in _LIBRARIES


def users_frames() -> list[FrameType]:
    """The frames of the user's code on this thread's stack, innermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1)) if _is_users(frame.f_globals)]


def uses_in_callers() -> list[Use]:
    """The uses in the user's code on the stack. A script's top level holds the code of all its classes: not those."""
    uses: list[Use] = []
    for frame in users_frames():
        constants = tuple(None if isinstance(each, CodeType) else each for each in frame.f_code.co_consts)
        uses += uses_in(frame.f_code.replace(co_consts=constants))
    return uses


@functools.lru_cache(maxsize=64)
def gathers_in_compute(metric_class: type) -> bool:
    """Whether a metric's ``compute`` makes a gather of its own."""
    uses = reachable_uses([(metric_class, "compute")])
    return any(use.carries_data() or use.names[-1] == "gather_all" for use in uses)


@functools.lru_cache(maxsize=1024)
def uses_in(code: CodeType) -> tuple[Use, ...]:
    """The names in a code object and in those nested in it. A name on the result of a call starts with ``""``."""
    uses: list[Use] = []
    names: list[str] = []
    lines, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            names = [*(names or [""]), argument]
        elif operation not in ("EXTENDED_ARG", "PUSH_NULL", "PRECALL"):
            if names:
                bare = operation.startswith("CALL") and instruction.arg == 0
                uses.append(Use(tuple(names), Location(code.co_filename, line), bare))
            named = any(kind in operation for kind in ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"))
            names = []
            if named or operation in ("IMPORT_FROM", "LOAD_SUPER_ATTR"):
                names = [argument[-1] if isinstance(argument, tuple) else argument]  # Python 3.13 loads two at once
        line = lines.get(instruction.offset) or line
    start = Location(code.co_filename, code.co_firstlineno)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            uses += uses_in(constant)
        elif isinstance(constant, tuple):
            uses += [Use((f"{word}=",), start) for word in constant if isinstance(word, str)]
    return tuple(uses)


def reachable_uses(methods: Iterable[tuple[object, str]], module: object = None) -> list[Use]:
    """The uses in these methods and in the user's code that they reach. ``module`` is a callback's ``pl_module``."""
    queue = deque(found for owner, name in methods for found in _methods(owner, name))
    seen: set[tuple[CodeType, int]] = set()
    uses = []
    while queue and len(seen) < _MOST_FUNCTIONS:
        function, owner = queue.popleft()
        if (function.__code__, id(owner)) in seen:
            continue
        seen.add((function.__code__, id(owner)))
        scope = _scope(function)
        for use in uses_in(function.__code__):
            root, *rest = use.names
            if root in scope:
                end = _follow(scope[root], rest, queue)
                if isinstance(end, FunctionType):  # under its own name, whatever it was imported as
                    use = Use((*use.names[:-1], end.__name__), use.location, use.bare_call, end.__module__ or "")
            elif root == "self":
                _follow(owner, rest or ["forward"], queue)
            else:
                if len(rest) < 2:  # super().method
                    queue.extend(_methods(owner, use.names[-1]))
                if "lightning_module" in rest:
                    _follow(module, rest[-1:], queue)
                elif root in ("pl_module", "module", "model"):
                    _follow(module, rest or ["forward"], queue)
            uses.append(use)
    return uses


def _scope(function: FunctionType) -> dict[str, Any]:
    """The globals and the closure of a function."""
    scope = {name: value for name, value in function.__globals__.items() if name not in function.__code__.co_varnames}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a cell that is not assigned yet, which is no error
            scope[name] = cell.cell_contents
    return scope


def _follow(start: Any, names: Iterable[str], queue: deque[tuple[FunctionType, object]]) -> Any:
    """Walk along the names from ``start`` without running any code, queue the functions met, and return the end."""
    here, methods = start, []
    for name in names:
        if here is None:
            break
        methods = _methods(here, name)
        if isinstance(here, type) and name == "apply":  # an autograd Function
            methods = _methods(here, "forward")
        queue.extend(methods)
        if isinstance(here, nn.Module) and name in dict(here.named_children()):
            here = dict(here.named_children())[name]
        else:
            here = inspect.getattr_static(here, name, None)
    if isinstance(here, FunctionType | MethodType | functools.partial):
        if not methods:
            queue.extend((function, getattr(here, "__self__", None)) for function in _functions(here))
    elif here is not None and not isinstance(here, ModuleType):
        for part in here.modules() if isinstance(here, nn.Module) else [here]:
            queue.extend(found for entry in _ENTRIES for found in _methods(part, entry))
    return here


def _methods(owner: object, name: str) -> list[tuple[FunctionType, object]]:
    """Every definition of the method that is the user's, so that ``super()`` is covered."""
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    return [(function, owner) for cls in classes if name in vars(cls) for function in _functions(vars(cls)[name])]


def _functions(value: Any) -> list[FunctionType]:
    """The user's plain functions behind decorators, properties and partials."""
    found = []
    for _ in range(8):
        if isinstance(value, FunctionType):
            if _is_users(value.__globals__):
                found.append(value)
            value = vars(value).get("__wrapped__")
        elif isinstance(value, MethodType | staticmethod | classmethod):
            value = value.__func__
        elif isinstance(value, property):
            value = value.fget
        elif isinstance(value, functools.partial):
            value = value.func
    return found
