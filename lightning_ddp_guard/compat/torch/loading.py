"""Loads a checkpoint whose hyperparameters ``weights_only=True`` refuses, and still runs none of its code.

A resumed run has its own hyperparameters. So each class or function that torch does not allow gets an inert stand-in.
"""

import contextlib
import pathlib
import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch import serialization

from lightning_ddp_guard._patching import Patches, Proceed

_HARMLESS = (pathlib.PosixPath, pathlib.PurePosixPath)


class StandIns:
    """The classes that stand in during one load, and the objects that it has made of them."""

    def __init__(self) -> None:
        self.made: dict[int, tuple[object, str]] = {}  # by id, with the name of what each stands for

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """In the block, a ``torch.load`` that is refused is made again with them."""
        with Patches() as patches:
            if hasattr(serialization, "get_unsafe_globals_in_checkpoint"):  # as weights_only is the default
                patches.wrap(torch, "load", self._load)
            yield

    def refuse_any_in(self, state: object, path: str) -> None:
        """Raise if the run would be given one, as in a callback's state."""
        if id(state) in self.made:
            raise pickle.UnpicklingError(
                f"{path} holds a {self.made[id(state)][1]}, which torch loads only if it is told to. If you trust the "
                "file, pass weights_only=False to fit, or allow the class with torch.serialization.add_safe_globals."
            )
        if type(state) in (dict, OrderedDict, list, tuple, set):
            for item in state.values() if isinstance(state, dict) else cast(Iterable[object], state):
                self.refuse_any_in(item, path)

    def _load(self, wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        try:
            return wrapped(*args, **kwargs)
        except pickle.UnpicklingError:
            if not args:
                raise
        with serialization.safe_globals([*_HARMLESS]):
            _rewind(args[0])
            names = serialization.get_unsafe_globals_in_checkpoint(args[0])
            _rewind(args[0])
            with serialization.safe_globals(list(map(self._class_for, names))):
                return wrapped(*args, **kwargs)

    def _class_for(self, name: str) -> type:
        """torch fills only plain containers, so one of those stands in for a subclass. Nothing is imported to tell."""
        module, _, own_name = name.rpartition(".")
        real = getattr(sys.modules.get(module), "__dict__", {}).get(own_name)
        bases, made = getattr(real, "__mro__", ()), self.made

        def new(cls: type, *_: object) -> object:
            instance: object = OrderedDict() if dict in bases else [] if list in bases else object.__new__(cls)
            made[id(instance)] = instance, name
            return instance

        members = {"__module__": module, "__new__": new, "__setstate__": lambda self, state: None}
        stand_in = type(own_name, (), members)
        made[id(stand_in)] = stand_in, name
        return stand_in


def _rewind(source: Any) -> None:
    if hasattr(source, "seek"):
        source.seek(0)
