"""The private names of multiprocessing and threading that the guard leans on."""

import multiprocessing
import threading
from collections.abc import Callable

from lightning_ddp_guard._errors import tolerating


def send_to_children(key: str, value: object) -> None:
    """Have ``value`` pickled into every process that this one spawns. Each ``Process`` copies its parent's config."""
    vars(multiprocessing.current_process())["_config"][key] = value


def before_joining_threads(hook: Callable[[], None]) -> None:
    """Like ``atexit.register``, whose hooks run only once every thread that is no daemon has ended."""
    with tolerating(KeyError, RuntimeError, when="registering an exit hook"):
        vars(threading)["_register_atexit"](hook)
