"""The promises on real devices. dev.py comes here only if there is a GPU, and its own Python lacks something."""

import os
from pathlib import Path

import nox

from noxsessions import group, install_project

# dev.py sets it. That torch fits this machine's driver, and is the one that a bug report is about.
_PYTHON_WITH_TORCH = os.environ.get("PYTHON_WITH_TORCH")


@nox.session(python=_PYTHON_WITH_TORCH, reuse_venv=False)  # the last run may have been on another torch
def gpu(session: nox.Session) -> None:
    """The main promises on CUDA and NCCL, as a table for a bug report. Arguments after ``--`` go to pytest."""
    if _PYTHON_WITH_TORCH:
        _borrow_packages(session, _PYTHON_WITH_TORCH)
        session.install("-e", ".", *group("pytest"))  # with no bounds, which would replace a newer Lightning
    else:
        install_project(session, *group("pytest"))
    session.run("python", "-m", "tests.promises", *session.posargs)


def _borrow_packages(session: nox.Session, python: str) -> None:
    """Let the session import what ``python`` can. --system-site-packages would miss a virtual environment's."""
    theirs = session.run(python, "-c", "import sys; print(*sys.path, sep='\\n')", external=True, silent=True)
    ours = session.run("python", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", silent=True)
    folders = [folder for folder in theirs.splitlines() if folder.endswith(("site-packages", "dist-packages"))]
    Path(ours.strip(), "borrowed.pth").write_text("\n".join(folders))
