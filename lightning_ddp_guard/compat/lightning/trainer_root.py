"""A strategy is not told its Trainer before ``fit``, but is set up from within the Trainer's constructor."""

import os
import sys
import traceback


def root_dir_of_trainer_being_built() -> str | None:
    """The ``default_root_dir`` given to the ``Trainer(...)`` that is on this thread's stack, if one is."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "__init__" and frame.f_globals.get("__name__", "").endswith(".trainer.trainer"):
            return os.path.expanduser(frame.f_locals.get("default_root_dir") or os.getcwd())
    return None
