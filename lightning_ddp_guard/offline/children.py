"""Hand offline mode down to child processes.

A forked child has it already. A new interpreter inherits the mode in a variable, and finds ``boot/sitecustomize.py``
on its PYTHONPATH. That leaves the children of a fork server that was started earlier, and interpreters that ignore
PYTHONPATH: multiprocessing carries the mode to those.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.processes import send_to_children
from lightning_ddp_guard.offline.mode import Mode
from lightning_ddp_guard.offline.services import SWITCHES
from lightning_ddp_guard.records.codec import decode, encode

_VARIABLE = "_DDP_GUARD_OFFLINE_MODE"
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


def bequeath(mode: Mode) -> None:
    """Put ``mode`` into this process's environment."""
    os.environ[_VARIABLE] = encode(mode)
    path = os.environ.get("PYTHONPATH", "")
    if _BOOT not in path.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_BOOT, path]))


def inherited() -> Mode | None:
    """The mode of the parent process, if it had one."""
    try:
        return decode(Mode, os.environ[_VARIABLE])
    except (KeyError, ValueError):
        return None


def cover_multiprocessing(patches: Patches, resume: Callable[[], None]) -> None:
    """Have each process that multiprocessing starts take this one's switches and call ``resume``."""
    send_to_children(patches, _VARIABLE, _Parcel(resume))


class _Parcel:
    """Pickled at the moment a child starts; unpickling it there is what switches the child."""

    def __init__(self, resume: Callable[[], None]) -> None:
        self._resume = resume

    def __reduce__(self) -> tuple[Any, ...]:
        variables = {name: os.environ[name] for name in (_VARIABLE, *SWITCHES) if name in os.environ}
        return _unpack, (variables, self._resume)


def _unpack(variables: Mapping[str, str], resume: Callable[[], None]) -> _Parcel:
    os.environ.update(variables)
    resume()
    return _Parcel(resume)
