"""What the nox sessions share. Each module beside this one holds the sessions of one area."""

import os
from pathlib import Path

import nox

# The release that the project is developed against. Set TORCH to try another.
TORCH = os.environ.get("TORCH", "torch==2.13.0")
# A seed, with which a third of the cases marked `sampled` run. CI sets it to the commit.
SAMPLE = os.environ.get("SAMPLE")
CONSTRAINTS = Path(__file__).resolve().parent.parent / "constraints.txt"


def group(*names: str) -> list[str]:
    """The requirements of dependency groups in pyproject.toml."""
    return nox.project.dependency_groups(nox.project.load_toml("pyproject.toml"), *names)


def install(session: nox.Session, *arguments: str, env: dict[str, str] | None = None) -> None:
    """Install nothing newer than constraints.txt allows."""
    env = dict(env or {})
    if "--no-build-isolation" not in arguments:  # pip refuses the two together
        env["PIP_BUILD_CONSTRAINT"] = CONSTRAINTS.as_uri()
    # The option adds to the constraints that the user's pip has. PIP_CONSTRAINT would replace them.
    # Compiling is most of an install's time, and Python does it later for the few modules that are imported.
    session.install("--no-compile", "--constraint", str(CONSTRAINTS), *arguments, env=env)


def install_project(session: nox.Session, *requirements: str) -> None:
    """Install torch, then the project, then ``requirements``."""
    install(session, TORCH)
    install(session, "-e", ".", *requirements)


def run_tests(session: nox.Session, *arguments: str, workers: int = 4, env: dict[str, str] | None = None) -> None:
    """Run pytest in parallel. Tests spend over half their time waiting for a deadline, so four fill two cores."""
    # This compiles what the tests import. Otherwise every worker would, and the first ranks against their deadlines.
    session.run("pytest", "--collect-only", "-qq", *arguments, env=env, silent=True)
    sample = [f"--sample={SAMPLE}"] if SAMPLE else []
    session.run("pytest", f"--numprocesses={workers}", "--dist=worksteal", *sample, *arguments, env=env)
