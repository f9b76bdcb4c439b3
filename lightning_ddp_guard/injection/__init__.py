"""``ddp-guard run`` in one process. ``boot/sitecustomize.py`` calls in here as the script imports its libraries.

``trainers`` guards Lightning's Trainers, and ``groups`` a process group that is made without one. This module is
imported in the middle of ``import torch``, so it must not import torch itself.
"""

import functools
import os
from importlib import import_module
from pathlib import Path
from typing import Any

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._settings import Settings, disabled
from lightning_ddp_guard.boot import RECEIPTS
from lightning_ddp_guard.offline import hints
from lightning_ddp_guard.reporting.terminal import say


def guard_groups(c10d: Any) -> None:
    """Wrap ``init_process_group`` in the module that defines it, before any other has imported it by name."""
    init = c10d.init_process_group
    hints.explain_at_exit()

    @functools.wraps(init)  # not wrapt, whose wrappers cannot be pickled for another process to call
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        make = functools.partial(init, *args, **kwargs)
        try:
            if not disabled():
                make = functools.partial(import_module(f"{__name__}.groups").make_guarded, make, Settings.read())
        except Exception as error:
            say(f"ddp-guard: warning: this process is not guarded: {error}")
        return make()

    c10d.init_process_group = init_process_group


def leave_receipt() -> None:
    """Tell ``ddp-guard run`` that its command has something to guard."""
    with tolerating(OSError, KeyError, when="noting that there is something to guard"):
        Path(os.environ[RECEIPTS], "guarded").touch()
