"""``ddp-guard run``: guards the Trainers of a command that nobody has edited.

The command's environment names a folder for *receipts*, and puts ``boot/sitecustomize.py`` on PYTHONPATH. So every
Python that the command starts calls ``install``, which does nothing until that process imports Lightning. Nothing is
written outside that folder, and other commands are not affected.
"""

import os
import sys

from lightning_ddp_guard._imports import ImportWatch
from lightning_ddp_guard.compat.lightning.trees import TREES

BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")
RECEIPTS = "_DDP_GUARD_RUN_RECEIPTS"  # a process that makes a Trainer leaves a file there
NO_VAL_CHECK = "_DDP_GUARD_RUN_NO_VAL_CHECK"
TRAIN_CHECK = "_DDP_GUARD_RUN_TRAIN_CHECK"


def install() -> None:
    def patch(module: object) -> None:
        from lightning_ddp_guard.injection.trainers import guard_trainers

        guard_trainers(module)

    watch = ImportWatch()
    for tree in TREES:
        watch.after(tree, patch)
    sys.meta_path.insert(0, watch)
