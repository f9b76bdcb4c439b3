"""Read the user's code without running it: which dotted names do some methods use, directly or through others?

It is a heuristic over bytecode. It follows ``self.helper``, submodules, and functions and modules in the globals, but
not ``getattr`` or a function kept in a local variable. It tells whether a metric's ``compute`` gathers for itself, and
whether a script relies on the sampler's padding.
"""

import contextlib
import functools
import inspect
import itertools
import sys
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from msgspec import structs
from torch import nn

from lightning_ddp_guard.syncing.uses import Use, uses_in

_LIBRARIES = frozenset(
    {"torch", "torchmetrics", "lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "numpy"}
    | {"lightning_ddp_guard", "ray", "wrapt", "pytest", "_pytest", "pluggy"}
    | sys.stdlib_module_names
) - {"__main__"}
_ENTRIES = ("forward", "__call__", "update", "compute")  # how an object is used when it is passed on or called
_MOST_FUNCTIONS, _MOST_ITEMS = 300, 64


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


def reachable_uses(methods: Iterable[tuple[object, str]], module: object = None, *, later: bool = True) -> list[Use]:
    """The uses in these methods and in the user's code that they reach. ``module`` is a callback's ``pl_module``.

    ``later`` includes the ``compute`` of a metric that they only call or log, which runs at the epoch's end.
    """
    scan = _Scan(module, later)
    scan.queue.extend(found for owner, name in methods for found in users_methods(owner, name))
    seen: set[tuple[CodeType, int]] = set()
    uses: list[Use] = []
    while scan.queue and len(seen) < _MOST_FUNCTIONS:
        function, owner = scan.queue.popleft()
        if (function.__code__, id(owner)) not in seen:
            seen.add((function.__code__, id(owner)))
            uses += scan.read(function, owner)
    return uses


class _Scan:
    """``queue`` holds the functions that are still to be read, each with its ``self``."""

    def __init__(self, module: object, later: bool) -> None:
        self.queue: deque[tuple[FunctionType, object]] = deque()
        self._module, self._later = module, later

    def read(self, function: FunctionType, owner: object) -> Iterator[Use]:
        """The function's uses. Those that lead to more code add to the queue."""
        scope, code = scope_of(function), function.__code__
        subject = ""  # in a run of tested names, the root of the first: `self` in isinstance(self.loss, Several)
        for use in uses_in(code):
            root, *rest = use.names
            subject = (subject or root) if use.tested else ""
            if root in scope:
                end = self._follow(scope[root], rest, use)
                if isinstance(end, FunctionType):  # under its own name, whatever it was imported as
                    use = structs.replace(use, names=(*use.names[:-1], end.__name__), origin=end.__module__ or "")
                elif isinstance(end, type) and use.tested and subject != "self":
                    self._enter_instances(end)
            elif root == "self":
                self._follow(owner, rest or ["forward"], use)
            else:
                if len(rest) < 2:  # super().method
                    self.queue.extend(users_methods(owner, use.names[-1]))
                if "lightning_module" in rest:
                    self._follow(self._module, rest[-1:], use)
                elif root in ("pl_module", "module", "model"):
                    self._follow(self._module, rest or ["forward"], use)
            if not (code.co_name == "compute" and _is_super(code, use)):  # that one makes no sync
                yield use

    def _follow(self, start: Any, names: Iterable[str], use: Use) -> Any:
        """Walk along the names from ``start`` without running any code, queue the functions met, and return the end."""
        here, methods = start, []
        for name in names:
            if here is None:
                break
            methods = users_methods(here, name)
            if isinstance(here, type) and name == "apply":  # an autograd Function
                methods = users_methods(here, "forward")
            if not (use.tested and name == "forward"):
                self.queue.extend(methods)
            here = attribute_of(here, name)
        if use.tested:
            return here
        if isinstance(here, FunctionType | MethodType | functools.partial):
            if not methods:
                self.queue.extend((function, getattr(here, "__self__", None)) for function in users_functions(here))
        elif here is not None and not isinstance(here, ModuleType):
            self._enter(here)
        return here

    def _enter(self, target: object) -> None:
        """Queue the methods that may run if an object is called or passed on."""
        for part in target.modules() if isinstance(target, nn.Module) else [target]:
            entries = _ENTRIES if self._later or not _has_own_forward(part) else _ENTRIES[:-1]
            self.queue.extend(found for entry in entries for found in users_methods(part, entry))

    def _enter_instances(self, cls: type) -> None:
        """A class that some local variable is tested for matters only if the module holds an object of it."""
        if any(users_methods(cls, entry) for entry in _ENTRIES):
            for kind, held in self._held.items():
                if cls in kind.__mro__:
                    self._enter(held)

    @functools.cached_property
    def _held(self) -> dict[type, object]:
        """One object of each class among the submodules, their attributes, and the items of those."""
        held: list[object] = []
        for part in self._module.modules() if isinstance(self._module, nn.Module) else []:
            held.append(part)
            for value in vars(part).values():
                held.append(value)
                if type(value) in (list, tuple, dict):
                    held += itertools.islice(value.values() if type(value) is dict else value, _MOST_ITEMS)
        return {type(each): each for each in held}


def _is_super(code: CodeType, use: Use) -> bool:
    """Whether it is the parent's version of the method that ``code`` belongs to."""
    return "super" in code.co_names and use.names in ((code.co_name,), ("", code.co_name))


def _has_own_forward(target: object) -> bool:
    """Whether the user's ``forward`` stands in for that of torchmetrics, which would call ``compute``."""
    codes = [function.__code__ for function, _ in users_methods(target, "forward")]
    return any(not any(_is_super(code, use) for use in uses_in(code)) for code in codes)


def attribute_of(owner: object, name: str) -> Any:
    """What ``owner.name`` holds, or None. It runs no code, so a property comes as it is."""
    if isinstance(owner, nn.Module):
        members = dict(itertools.chain(owner.named_children(), owner.named_buffers(recurse=False)))
        if name in members:
            return members[name]
    return inspect.getattr_static(owner, name, None)


def scope_of(function: FunctionType) -> dict[str, Any]:
    """The globals and the closure of a function."""
    scope = {name: value for name, value in function.__globals__.items() if name not in function.__code__.co_varnames}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a cell that is not assigned yet, which is no error
            scope[name] = cell.cell_contents
    return scope


def users_methods(owner: object, name: str) -> list[tuple[FunctionType, object]]:
    """Every definition of the method that is the user's, so that ``super()`` is covered."""
    classes = (owner if isinstance(owner, type) else type(owner)).__mro__
    return [(function, owner) for cls in classes if name in vars(cls) for function in users_functions(vars(cls)[name])]


def users_functions(value: Any) -> list[FunctionType]:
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
