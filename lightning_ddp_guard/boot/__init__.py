"""How the guard reaches the processes of a command that nobody has edited.

This folder goes on PYTHONPATH, so every Python that is started runs its ``sitecustomize.py``. The variables below tell
that file what to do. Any other module here would hide the user's module of that name.
"""

import os

OFFLINE_MODE = "_DDP_GUARD_OFFLINE_MODE"  # the parent's, as JSON
RECEIPTS = "_DDP_GUARD_RUN_RECEIPTS"  # under `ddp-guard run`, a folder. A process with work to guard leaves a file
LAUNCH = "DDP_GUARD_LAUNCH"  # a token that all the attempts under one `ddp-guard run` share
NO_VAL_CHECK = "_DDP_GUARD_RUN_NO_VAL_CHECK"
TRAIN_CHECK = "_DDP_GUARD_RUN_TRAIN_CHECK"


def put_on_python_path() -> None:
    """It goes first, since Python runs only the first ``sitecustomize`` that it finds."""
    here = os.path.dirname(os.path.abspath(__file__))
    path = os.environ.get("PYTHONPATH", "")
    others = [entry for entry in path.split(os.pathsep) if entry != here] if path else []
    os.environ["PYTHONPATH"] = os.pathsep.join([here, *others])
