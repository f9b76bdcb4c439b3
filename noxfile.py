"""The project's tasks. ``python dev.py NAME`` runs one, and installs nox first."""

import os
import shutil
import sys
import time
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))

from noxsessions import (  # noqa: F401 - the modules define sessions
    CONSTRAINTS,
    cluster,
    constraints,
    gpu,
    group,
    install,
    install_project,
    offline,
    run_tests,
    versions,
)

nox.options.sessions = ["lint", "types", "tests"]
nox.options.reuse_venv = "yes"

# Many images set this. Each of the tests' thousands of ranks would then compile the package anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@nox.session
def lint(session: nox.Session) -> None:
    """ruff on all code, and the direction of imports."""
    install(session, *group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", env={"PYTHONPATH": "."})


@nox.session
def types(session: nox.Session) -> None:
    """Strict mypy on the source."""
    install_project(session, *group("types"))
    session.run("mypy")


@nox.session
def tests(session: nox.Session) -> None:
    """The everyday tests. Arguments after ``--`` go to pytest."""
    install_project(session, *group("test"))
    run_tests(session, *session.posargs)


@nox.session
def slow(session: nox.Session) -> None:
    """The tests that take long, and a slice of the fault campaign. Arguments after ``--`` go to pytest."""
    install_project(session, *group("test", "streams", "hydra", "notebook"))
    install(session, "--no-deps", *group("litdata"))  # its torchvision does not import beside a CPU torch
    bounded = {"PIP_BUILD_CONSTRAINT": CONSTRAINTS.as_uri()}  # one test builds a wheel
    run_tests(session, "-m", "slow and not cluster and not deepspeed and not s3", *session.posargs, env=bounded)
    session.run("python", "-m", "benchmarks.campaign", "--faults=16", "--healthy=8", "--preemptions=4", "--cheap")


@nox.session
def deepspeed(session: nox.Session) -> None:
    """ZeRO 1 to 3 on CPU ranks. None of DeepSpeed's extensions is compiled."""
    install_project(session, *group("build", "test"))
    install(session, "--no-build-isolation", *group("deepspeed"), env={"DS_BUILD_OPS": "0", "DS_ACCELERATOR": "cpu"})
    session.run("python", "-c", "import deepspeed", env={"DS_ACCELERATOR": "cpu"})  # or every test would be skipped
    files = ("tests/strategies/test_sharded.py", "tests/callbacks/test_sharded.py", "tests/resuming")
    chosen = ("-m", "deepspeed", *files, "tests/training", "tests/compatibility/test_stored_shards.py")
    run_tests(session, *chosen, *session.posargs, workers=3, env={"DS_ACCELERATOR": "cpu"})


@nox.session
def huggingface(session: nox.Session) -> None:
    """Offline mode and ``ddp-guard run`` with the real transformers. It downloads 90 MB, and needs namespaces."""
    install_project(session, *group("huggingface", "test"))
    chosen = ("-m", "huggingface", "tests/test_huggingface.py")
    session.run("pytest", *chosen, *session.posargs, env={"OFFLINE_TESTS_MUST_RUN": "1"})


@nox.session
def s3(session: nox.Session) -> None:
    """Reports, rescues and resuming on a real MinIO, which micromamba installs. It needs network namespaces."""
    if not shutil.which("minio") and not shutil.which("micromamba"):
        session.skip("neither minio nor micromamba is installed")
    install_project(session, *group("s3", "test"))
    if not shutil.which("minio"):
        prefix = Path(session.create_tmp(), "minio").absolute()
        session.run(
            "micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge", "minio-server", external=True
        )
        shutil.copy(prefix / "bin" / "minio", session.bin)
    session.run("pytest", "--numprocesses=3", "--maxschedchunk=1", "-m", "s3", "tests/resuming/test_remote.py")


@nox.session
def demo(session: nox.Session) -> None:
    """Train on digits with uneven shards, compare the numbers, and stop a hang."""
    install_project(session, "scikit-learn")
    session.run("python", "examples/demo.py")


@nox.session
def package(session: nox.Session) -> None:
    """A wheel built from the sdist, and an install from git, each run an example outside the checkout."""
    install_project(session, *group("build"))
    root, scratch = Path.cwd(), Path(session.create_tmp()).absolute() / "package"
    shutil.rmtree(scratch, ignore_errors=True)
    bounded = {"PIP_CONSTRAINT": CONSTRAINTS.as_uri()}  # build makes an environment of its own for setuptools
    session.run("python", "-m", "build", "--outdir", str(scratch), silent=True, env=bounded)
    shutil.copy("examples/quickstart.py", scratch)
    session.run("python", "-m", "pip", "uninstall", "--yes", "lightning-ddp-guard", silent=True)
    with session.chdir(scratch):
        for source in (str(next(scratch.glob("*.whl"))), f"git+{root.as_uri()}"):
            install(session, "--no-deps", "--force-reinstall", source)
            session.run("python", "-I", "quickstart.py")
            session.run("ddp-guard", "--help", silent=True)


@nox.session
def thorough(session: nox.Session) -> None:
    """types, slow, demo, deepspeed and package in one environment, so that torch is installed once."""
    for task in (types, slow, demo, deepspeed, package):
        started = time.monotonic()
        task(session)
        session.log(f"{task.__name__} took {(time.monotonic() - started) / 60:.1f} minutes")
