"""The versions that should be the same on every rank."""

from importlib import metadata

import torch

from lightning_ddp_guard._errors import tolerating


def versions(lightning: str | None = None) -> str:
    """``lightning`` is the version in use; left out, it is the one installed, if any."""
    parts = [f"torch {torch.__version__}"]
    with tolerating(metadata.PackageNotFoundError, when="looking for Lightning"):
        parts.append(f"Lightning {lightning or metadata.version('lightning')}")
    return ", ".join(parts)
