"""The versions that should be the same on every rank."""

import contextlib
from importlib import metadata

import torch


def versions(lightning: str | None = None) -> str:
    """``lightning`` is the version in use; left out, it is the one installed, if any."""
    parts = [f"torch {torch.__version__}"]
    with contextlib.suppress(metadata.PackageNotFoundError):
        parts.append(f"Lightning {lightning or metadata.version('lightning')}")
    return ", ".join(parts)
