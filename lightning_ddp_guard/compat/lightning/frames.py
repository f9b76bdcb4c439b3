"""Lightning rejects missing GPUs and wrong launcher settings in the Trainer's constructor, before it calls any hook.

It does read the strategy's ``parallel_devices`` first, and from there the constructor can be found on the stack. If a
release of Lightning moves things nothing is found, and its own errors stand.
"""

import itertools
import sys
import traceback
from collections.abc import Mapping
from typing import Any

_DEPTH = 9


def trainer_arguments() -> Mapping[str, Any] | None:
    """The arguments of the Trainer whose constructor is running."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(1)), _DEPTH):
        if frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__", "").endswith(".trainer.trainer"):
            return dict(frame.f_locals)
    return None
