"""What a step leaves behind, apart from what it gives to ``self.log`` and to torchmetrics.

A *trace* is anything by which a script could tell, or come to depend on, which samples a step got: a change to its
objects, a random draw, a write or a collective. Nothing here runs the user's code or reads its text.
"""

import array
import collections
import contextlib
import functools
import io
import itertools
import logging
import operator
import random
import sys
import sysconfig
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchmetrics import Metric, MetricCollection

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.lightning.rerun import MODULE_BOOKKEEPING, REMADE_BY_LOG, changed_by_update
from lightning_ddp_guard.compat.torch import metrics as compat
from lightning_ddp_guard.compat.torch.sharding import swapped_attributes
from lightning_ddp_guard.compat.torch.weights import version_of
from lightning_ddp_guard.monitor.guard import wakeups_sent

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MOST_OBJECTS = 50_000  # the nearest to the module come first
_MOST_ITEMS = 1024  # of one container, that are looked into. All of them are compared by identity
_SMALL, _LARGE = 1 << 10, 1 << 20  # elements of a tensor, up to which it is read: with a version, and without
_MOST_ARRAY_BYTES = 1 << 26  # that are read of all NumPy arrays together. The rest are most likely a dataset
_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_PLUMBING = (DataLoader, logging.Logger, logging.Handler, threading.Thread)
_FRAMEWORKS = (
    "lightning.",
    "pytorch_lightning.",
    "lightning_ddp_guard.",
    "torch.distributed.",
    "torch._dynamo.",
    "deepspeed.",
)
_BASES = (*_FRAMEWORKS, "torch.", "torchmetrics.", "lightning_utilities.", "lightning_fabric.")
_HOLDERS: dict[type, tuple[str, ...]] = {  # they have no `__dict__` for what they hold
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_LIBRARIES = (sysconfig.get_path("stdlib"), "site-packages", "dist-packages")  # in the path of a module's file


class ScriptState:
    """A shallow record of all that the module, the callbacks, the data module and their code can reach.

    It keeps the objects that it has seen, so that it can compare them by identity. ``metrics`` are those among them
    whose states the ranks merge. Their states are no part of the record.
    """

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.metrics: list[Metric] = []
        self._seen: list[tuple[str, object, list[object], object]] = []  # each name, object, its parts and its value
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        roots = [trainer.lightning_module, trainer.datamodule, *callbacks]  # type: ignore[attr-defined]
        self._own_modules = {kind.__module__ for root in roots for kind in type(root).__mro__}  # even if installed
        self._unreadable: str | None = type(roots[0]).__name__
        with tolerating(Exception, when="looking at the script's objects"):
            self._swapped = swapped_attributes(trainer.strategy.model)
            self._walk([*roots, vars(trainer)], known={id(trainer), id(trainer.progress_bar_callback)})
            self._unreadable = None

    def changed(self) -> str | None:
        """The name of an object that is no longer as it was, or that cannot be read."""
        for name, each, parts, value in self._seen:
            with tolerating(Exception, when="looking at the script's objects"):
                now = self._parts(each)
                listed = _listed(now)
                if len(listed) != len(parts) or not all(map(operator.is_, listed, parts)):
                    if not isinstance(now, dict) or isinstance(each, Metric):
                        return name
                    before = set(map(id, parts))
                    return _child(name, next((key for key, part in now.items() if id(part) not in before), None))
                if _value(each) == value:
                    continue
            return name
        return self._unreadable

    def _walk(self, roots: Iterable[Any], known: set[int]) -> None:
        budget = _MOST_ARRAY_BYTES
        waiting = collections.deque((type(root).__name__, root) for root in roots)
        while waiting and len(self._seen) < _MOST_OBJECTS:
            name, each = waiting.popleft()
            if id(each) in known or self._is_foreign(each):
                continue
            known.add(id(each))
            if issubclass(type(each), np.ndarray):
                if each.nbytes > budget or issubclass(type(each), np.memmap):
                    continue
                budget -= each.nbytes
            parts = self._parts(each)
            self._seen.append((name, each, _listed(parts), _value(each)))
            if _is_merged(each):
                self.metrics.append(each)
            waiting.extend(_named(name, parts))

    def _is_foreign(self, each: Any) -> bool:
        """Whether it belongs to the frameworks, which change in every step, or is code of a library."""
        kind = type(each)
        if issubclass(kind, ModuleType):
            return not self._is_scripts(object.__getattribute__(each, "__dict__").get("__name__"))
        if issubclass(kind, type | FunctionType):
            return not self._is_scripts(each.__module__)
        return issubclass(kind, _SCALARS + _PLUMBING) or (_is_frameworks(kind) and not issubclass(kind, nn.Module))

    def _is_scripts(self, module: object) -> bool:
        """Whether the module of that name is no library's."""
        if not isinstance(module, str) or f"{module}.".startswith(_BASES) or module in sys.stdlib_module_names:
            return False
        file = str(getattr(sys.modules.get(module), "__dict__", {}).get("__file__"))
        return module in self._own_modules or not any(folder in file for folder in _LIBRARIES)

    def _parts(self, each: Any) -> dict[Any, object] | list[object]:
        """What it refers to, by name or in order."""
        kind = type(each)
        if issubclass(kind, dict):
            return _public(each) if dict.__contains__(each, "__builtins__") else dict(dict.items(each))
        for container in (list, tuple, set, frozenset, collections.deque):
            if issubclass(kind, container):
                return list(container.__iter__(each))
        if issubclass(kind, Tensor):
            return []
        if issubclass(kind, ModuleType):
            return [object.__getattribute__(each, "__dict__")]
        if issubclass(kind, type):
            return _public(vars(each)) | {"__bases__": each.__bases__}
        if kind is FunctionType:
            is_scripts = self._is_scripts(each.__globals__.get("__name__"))  # a decorator may be a library's
            return _captured(each) | {"__globals__": each.__globals__ if is_scripts else None}
        if kind in _HOLDERS:
            return [getattr(each, name) for name in _HOLDERS[kind]]
        attributes = _attributes(each)
        for key in self._bookkeeping(each) if issubclass(kind, nn.Module) else ():
            attributes.pop(key, None)
        return attributes | {"__class__": kind}

    def _bookkeeping(self, module: nn.Module) -> Iterable[str]:
        """The attributes that a framework changes in every step."""
        if type(module) is MetricCollection or _is_frameworks(type(module)):
            return vars(module).keys() - {"_modules"}
        if _is_merged(module):
            return *changed_by_update(module), *REMADE_BY_LOG
        return *MODULE_BOOKKEEPING, *self._swapped


def _is_frameworks(kind: type) -> bool:
    """FSDP2 gives a module of the script's a subclass of its own, so the bases count too."""
    modules = [f"{base.__module__}." for base in kind.__mro__]
    is_plain = all(module.startswith(_BASES) or module[:-1] in sys.stdlib_module_names for module in modules)
    return modules[0].startswith(_FRAMEWORKS) and (is_plain or not issubclass(kind, nn.Module))


def _is_merged(each: Any) -> TypeGuard[Metric]:
    return issubclass(type(each), Metric) and compat.syncs_over_all_ranks(each)


def _public(names: Mapping[Any, object]) -> dict[Any, object]:
    """A module's or a class's, without Python's own, such as the registry of warnings."""
    return {key: part for key, part in names.items() if not str(key).startswith("__") or type(part) is FunctionType}


def _attributes(each: object) -> dict[Any, object]:
    attributes = {}
    with contextlib.suppress(AttributeError):
        attributes = dict(object.__getattribute__(each, "__dict__"))
    slots = (slot for base in type(each).__mro__ if vars(base).get("__slots__") for slot in vars(base).values())
    for slot in slots:
        if isinstance(slot, MemberDescriptorType):
            with contextlib.suppress(AttributeError):  # it is empty
                attributes[slot.__name__] = slot.__get__(each)
    return attributes


def _captured(function: FunctionType) -> dict[Any, object]:
    captured: dict[Any, object] = {**vars(function), "__defaults__": function.__defaults__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            captured[name] = cell.cell_contents
    return captured


def _listed(parts: dict[Any, object] | list[object]) -> list[object]:
    return [*parts, *parts.values()] if isinstance(parts, dict) else parts


def _named(name: str, parts: dict[Any, object] | list[object]) -> Iterator[tuple[str, object]]:
    pairs = parts.items() if isinstance(parts, dict) else zip(itertools.repeat(None), parts)
    for key, part in itertools.islice(pairs, _MOST_ITEMS):
        if type(part) not in _SCALARS:
            yield _child(name, key), part


def _child(name: str, key: object) -> str:
    """Only the last public name on the way is kept, which is enough to find the object."""
    return key if isinstance(key, str) and key.isidentifier() and not key.startswith("__") else name


def _value(each: Any) -> object:
    """What can change in it while it refers to the same objects."""
    kind = type(each)
    if issubclass(kind, Tensor):
        version = version_of(each)
        is_plain = kind is Tensor and each.layout is torch.strided and not (each.is_meta or each.is_quantized)
        is_plain = is_plain and not each.is_nested
        if is_plain and each.numel() <= (_LARGE if version is None else _SMALL):
            flat = each.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
            return version, zlib.crc32(flat.cpu().view(torch.uint8).numpy().data)
        return repr(each.sum().item()) if is_plain and version is None else version
    if issubclass(kind, np.ndarray):
        return zlib.crc32(each.tobytes())
    if issubclass(kind, io.IOBase) and each not in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # closed, or a pipe
            return each.writable() and each.tell()  # a reader's lock may be held for good
    if issubclass(kind, torch.Generator):
        return each.get_state().tolist()
    if issubclass(kind, np.random.Generator | np.random.RandomState):
        return repr(each.bit_generator.state if issubclass(kind, np.random.Generator) else each.get_state()[2:])
    if kind in (bytearray, array.array, itertools.count):
        return repr(each) if kind is itertools.count else zlib.crc32(each)
    if issubclass(kind, dict | list) and len(each) > _MOST_ITEMS:  # not all of them are looked into
        items = dict.values(each) if issubclass(kind, dict) else list.__iter__(each)
        return sum(len(item) for item in items if type(item) in (list, dict, set))
    return each.getstate() if kind is random.Random else None


def bytes_written() -> int | None:
    """By this thread, to any file or pipe but the guard's own. None where the system does not count them."""
    try:
        counts = dict(line.split(": ") for line in Path("/proc/thread-self/io").read_text().splitlines())
    except OSError:
        return None
    return int(counts["wchar"]) - wakeups_sent()
