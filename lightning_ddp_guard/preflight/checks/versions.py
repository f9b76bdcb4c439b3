"""The versions that should be the same on every rank."""

import sys
from importlib import metadata

import torch

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard.compat.lightning.trees import TREES


def in_use() -> str:
    """Those of torch and of the Lightning that is imported; or, as under ``ddp-guard doctor``, that is installed."""
    imported = {sys.modules[tree].__version__ for tree in TREES if tree in sys.modules}
    parts = [f"torch {torch.__version__}"]
    with tolerating(metadata.PackageNotFoundError, when="looking for Lightning"):
        parts.append(f"Lightning {' and '.join(sorted(imported)) or metadata.version('lightning')}")
    return ", ".join(parts)
