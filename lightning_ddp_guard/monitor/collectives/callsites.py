"""Reads the Python stack: which line of the user's made a collective, through what, and for which value."""

import os
import sys
import sysconfig
import traceback
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from lightning_ddp_guard.compat.lightning.callers import Role, role_of
from lightning_ddp_guard.compat.notebooks import cell_name
from lightning_ddp_guard.compat.torch.c10d import WRAPPER_FILES
from lightning_ddp_guard.monitor.collectives.descriptions import Site
from lightning_ddp_guard.records import STRATEGY_CALLERS, Caller, Frame

_FRAMEWORKS = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "torchmetrics",
    "deepspeed",
    "accelerate",
    "transformers",
    "lightning_ddp_guard",
)
_MOST_FRAMES = 48
_MOST_CACHED = 4096
_USER, _PLAIN = Role(Caller.DIRECT), Role(Caller.DIRECT)  # told apart by identity


class Origin(NamedTuple):
    via: Caller
    name: str  # of the logged value or the metric
    site: Site | None  # the user's innermost frame


class Callsites:
    """``root`` is the function that entered Lightning. ``model`` names the metrics, and its package is the user's.

    Any thread may use it: it changes nothing but its caches.
    """

    def __init__(self, root: CodeType | None = None, model: Any = None) -> None:
        self._root, self._model = root, model
        self._home = _package_folder(_main_module() if model is None else type(model).__module__)
        self._files: dict[str, bool] = {}
        self._cells: dict[str, str] = {}  # the names of those files that are a notebook's cells
        self._roles: dict[int, tuple[Role, CodeType]] = {}  # by id: hashing a code object reads all of it
        self._metrics: dict[int, tuple[Callable[[], object], str]] = {}

    def close(self) -> None:
        """Let go of the model."""
        self._model = None

    def origin(self, frame: FrameType | None) -> Origin:
        """Walk outwards from ``frame`` to the user's code, noting the library functions on the way."""
        roles, root = self._roles, self._root
        via, name = Caller.DIRECT, ""
        while frame is not None and frame.f_code is not root:
            code = frame.f_code
            role, _ = roles.get(id(code)) or self._learn(code)
            if role is _USER:
                file = self._cells.get(code.co_filename, code.co_filename)
                return Origin(via, name, (file, frame.f_lineno, code.co_name))
            if role is not _PLAIN:
                if via is not Caller.LOG:  # whoever reads a logged value, it is the value that syncs
                    via = role.via
                if not name and role.key:
                    name = role.key(frame)
                elif not name and role.metric and (module := role.metric(frame)) is not None:
                    name = self._metric_name(module)
            frame = frame.f_back
        if root is not None and (via is Caller.DIRECT or via in STRATEGY_CALLERS):
            via = Caller.LIGHTNING
        return Origin(via, name, None)

    def frames(self, places: Iterable[Site]) -> tuple[Frame, ...]:
        """Frames for (file, line, function), outermost first. A deep stack keeps the user's and the innermost."""
        judged = [(file, line, function, self.is_users(file)) for file, line, function in places]
        stack = [Frame(self._cells.get(file, file), line, function, user=user) for file, line, function, user in judged]
        ours = _package_folder(__name__) or __file__
        stack = [frame for frame in stack if not (frame.file.startswith(ours) or frame.file.endswith(WRAPPER_FILES))]
        users = [n for n, frame in enumerate(stack) if frame.user][-_MOST_FRAMES // 2 :]
        return tuple(frame for n, frame in enumerate(stack) if n in users or n >= len(stack) - _MOST_FRAMES // 2)

    def of_error(self, error: BaseException) -> tuple[Frame, ...]:
        walk = traceback.walk_tb(error.__traceback__)
        return self.frames((frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walk)

    def is_users(self, file: str) -> bool:
        if file not in self._files:
            if cell := cell_name(file):
                self._cells[file] = cell
            self._files[file] = self._judge_file(file)
        return self._files[file]

    def _judge_file(self, file: str) -> bool:
        if file.startswith("<"):
            return file == "<stdin>" or file.startswith("<ipython")
        if any(folder and file.startswith(folder) for folder in map(_package_folder, _FRAMEWORKS)):
            return False
        if self._home and file.startswith(self._home):
            return True
        return not file.startswith(_standard_library()) and "site-packages" not in file and "dist-packages" not in file

    def _learn(self, code: CodeType) -> tuple[Role, CodeType]:
        if len(self._roles) >= _MOST_CACHED:
            self._roles.clear()
        role = _USER if self.is_users(code.co_filename) else role_of(code)
        self._roles[id(code)] = known = role or _PLAIN, code  # the code is kept, so that its id is not used again
        return known

    def _metric_name(self, metric: object) -> str:
        known = self._metrics.get(id(metric))
        if known is None or known[0]() is not metric:
            if len(self._metrics) >= _MOST_CACHED:
                self._metrics.clear()
            modules = self._model.named_modules() if self._model is not None else ()
            name = next((f"self.{name}" for name, module in modules if module is metric), type(metric).__name__)
            name = name.replace("._fsdp_wrapped_module", "").removesuffix(".")
            self._metrics[id(metric)] = known = weakref.ref(metric), name
        return known[1]


def _main_module() -> str:
    """Its real name under ``python -m``, which may run a package that is installed."""
    return str(getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", ""))


def _package_folder(module: str) -> str | None:
    paths = getattr(sys.modules.get(module.partition(".")[0]), "__path__", None)
    return next((path + os.sep for path in paths or ()), None)


@cache
def _standard_library() -> str:
    return sysconfig.get_path("stdlib") + os.sep
