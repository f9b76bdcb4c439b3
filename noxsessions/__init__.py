"""What the nox sessions share. Each module beside this one holds the sessions of one area."""

import os

import nox

# The release that the project is developed against. Set TORCH to try another.
TORCH = os.environ.get("TORCH", "torch==2.13.0")


def group(*names: str) -> list[str]:
    """The requirements of dependency groups in pyproject.toml."""
    return nox.project.dependency_groups(nox.project.load_toml("pyproject.toml"), *names)


def install_project(session: nox.Session, *requirements: str) -> None:
    """Install torch, then the project, then ``requirements``."""
    session.install(TORCH)
    session.install("-e", ".", *requirements)
