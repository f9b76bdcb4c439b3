"""Hand offline mode down to child processes.

A forked child has it already. A new interpreter inherits the mode in a variable, and finds ``boot/sitecustomize.py``
on its PYTHONPATH. That leaves the children of a fork server that was started earlier, and interpreters that ignore
PYTHONPATH: multiprocessing carries the mode to those.
"""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lightning_ddp_guard.boot import OFFLINE_MODE, put_on_python_path
from lightning_ddp_guard.compat.processes import send_to_children
from lightning_ddp_guard.offline.mode import Mode
from lightning_ddp_guard.offline.switches.services import SWITCHES


def export(mode: Mode) -> None:
    """Put ``mode`` into this process's environment."""
    os.environ[OFFLINE_MODE] = json.dumps(mode._asdict())
    put_on_python_path()


def inherited() -> Mode | None:
    """The mode of the parent process, if it had one. The parent may run another release, with other fields.

    ``records.codec`` cannot serve here, since the child may lack msgspec.
    """
    try:
        fields = json.loads(os.environ[OFFLINE_MODE])
        mode = Mode(**{name: fields[name] for name in Mode._fields if name in fields})
        return mode._replace(keep_online=tuple(mode.keep_online), ours=tuple(mode.ours))
    except (KeyError, ValueError, TypeError):
        return None


def cover_multiprocessing(resume: Callable[[], None]) -> None:
    """Have each process that multiprocessing starts take this one's switches and call ``resume``."""
    send_to_children(OFFLINE_MODE, _ResumeOnUnpickle(resume))


class _ResumeOnUnpickle(NamedTuple):
    """Pickled at the moment a child starts; unpickling it there is what switches the child."""

    resume: Callable[[], None]

    def __reduce__(self) -> tuple[Any, ...]:
        variables = {name: os.environ[name] for name in (OFFLINE_MODE, *SWITCHES) if name in os.environ}
        return _unpickle, (variables, self.resume)


def _unpickle(variables: Mapping[str, str], resume: Callable[[], None]) -> _ResumeOnUnpickle:
    os.environ.update(variables)
    resume()
    return _ResumeOnUnpickle(resume)  # for the child's own children
