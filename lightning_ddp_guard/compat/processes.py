"""The private names of multiprocessing, threading and the debuggers that the guard leans on."""

import functools
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterable
from typing import NoReturn

from lightning_ddp_guard._errors import tolerating

# The function in which each debugger waits for its user.
_DEBUGGERS = (
    ("/pdb.py", "interaction"),  # and what derives from it: ipdb, pdb++, torch.distributed.breakpoint
    ("/bdb.py", "dispatch_"),  # any debugger that is built on bdb
    ("/pudb/debugger.py", "interaction"),
    ("/pydevd.py", "do_wait_suspend"),  # PyCharm, and debugpy in VS Code
)


def send_to_children(key: str, value: object) -> None:
    """Have ``value`` pickled into every process that this one spawns. Each ``Process`` copies its parent's config."""
    vars(multiprocessing.current_process())["_config"][key] = value


def before_joining_threads(hook: Callable[[], None]) -> None:
    """Like ``atexit.register``, whose hooks run only once every thread that is no daemon has ended."""
    with tolerating(KeyError, RuntimeError, when="registering an exit hook"):
        vars(threading)["_register_atexit"](hook)


def last_uncaught() -> BaseException | None:
    """The last that Python has printed a traceback for: in an exit hook, the one that has ended the script.

    A spawned process has none, and an interactive one may have had it long before.
    """
    return getattr(sys, "last_value", None)


def on_exit_with_error(hook: Callable[[], None]) -> None:
    """For good. No exit hook is told the status, and Hydra and click answer an error with ``sys.exit(1)``."""
    stock = sys.exit

    @functools.wraps(stock)
    def exit_(status: str | int | None = None, /) -> NoReturn:
        if status:
            hook()
        stock(status)

    sys.exit = exit_


def is_in_debugger(stack: Iterable[tuple[str, int, str]]) -> bool:
    """Whether a debugger has stopped a thread. ``stack`` has the file, line and function of each frame."""
    return any(file.endswith(end) and name.startswith(start) for file, _, name in stack for end, start in _DEBUGGERS)
