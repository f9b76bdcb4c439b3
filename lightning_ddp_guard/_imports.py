"""Act just before or after a library is imported, so that the guard need not import it first."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], None]


class ImportWatch:
    """A finder that finds nothing itself: it wraps the loader that the next finder gives for a watched module."""

    def __init__(self) -> None:
        self._before: dict[str, Action] = {}
        self._after: dict[str, Action] = {}

    def before(self, name: str, action: Action) -> None:
        """Call ``action`` with the module, still empty, when ``name`` is imported."""
        self._before[name] = action

    def after(self, name: str, action: Action) -> None:
        """Call ``action`` with the module once it is imported, which may be now."""
        self._after[name] = action
        if module := sys.modules.get(name):
            action(module)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._before and name not in self._after:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader, self._before.get(name), self._after.get(name))  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """A module's own loader, with an action before and after it runs the module."""

    def __init__(self, inner: Any, before: Action | None, after: Action | None) -> None:
        self._inner, self._before, self._after = inner, before, after

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def exec_module(self, module: ModuleType) -> None:
        # Libraries look at their loader's type to find their data files.
        spec: Any = module.__spec__
        if spec and spec.loader is self:
            spec.loader = module.__loader__ = self._inner
        if self._before:
            self._before(module)
        self._inner.exec_module(module)
        if self._after:
            self._after(module)
