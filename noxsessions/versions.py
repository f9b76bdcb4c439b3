"""The releases that pyproject.toml declares, each tried on both of Lightning's class trees."""

import shutil
from pathlib import Path

import nox

from noxsessions import TORCH, group, install, run_tests

# The tests of logged values run RichProgressBar, so they need rich, although the package does not.
_TEST_TOOLS = (*group("pytest", "cli"), "scikit-learn", "rich")

# Lightning 2.3 imports pkg_resources, and the rich progress bar of 2.3 and 2.4 fails with rich 14.1.
_OLDEST_LIGHTNING = ("lightning==2.3.0", "pytorch-lightning==2.3.0", "setuptools<81", "rich==13.*")
_OLDEST = (*_OLDEST_LIGHTNING, "click==8.1.0", "msgspec==0.21.0", "wrapt==1.14.1")

# name: (Python, torch, the rest). None is the Python that runs nox.
_ENVIRONMENTS = {
    "oldest": ("3.10", "torch==2.4.0", (*_OLDEST, "torchmetrics==1.4.0")),
    "2.3": (None, TORCH, _OLDEST),
    "2.4": (None, TORCH, ("lightning==2.4.0", "pytorch-lightning==2.4.0", "torchmetrics==1.6.*", "rich<14.1")),
    "2.5": (None, TORCH, ("lightning==2.5.*", "pytorch-lightning==2.5.*", "torchmetrics==1.8.*")),
    "newest": ("3.13", "torch==2.14.1", ("lightning", "pytorch-lightning", "torchmetrics")),
}

# What leans hardest on private names. The second list runs again with nothing but pytorch_lightning installed.
_ONCE = (
    "tests/integrations/test_pytorch_lightning.py",
    "tests/strategies/test_rescue.py::test_stock_lightning_resumes_to_the_weights_of_an_unbroken_run",
    "tests/strategies/test_faults.py::test_a_rank_that_ran_out_of_batches",
    "tests/strategies/test_causes.py",
    "tests/resuming/test_exact.py",
    "tests/training/test_one_process_property.py",
    "tests/training/test_steps.py",
)
_TWICE = (
    "tests/strategies/test_arguments.py",
    "tests/strategies/test_faults.py::test_a_mismatch_names_the_odd_rank_and_its_line",
    "tests/strategies/test_no_harm.py::test_numbers_are_bit_identical_over_several_trainer_calls",
    "tests/strategies/test_rescue.py::test_the_validation_that_broke_is_run_again",
    "tests/callbacks/test_logged_values.py",
)


@nox.session
@nox.parametrize("python,torch,requirements", [nox.param(*row, id=name) for name, row in _ENVIRONMENTS.items()])
def versions(session: nox.Session, torch: str, requirements: tuple[str, ...]) -> None:
    """Run part of the tests on one set of releases. Arguments after ``--`` choose other tests."""
    install(session, torch)
    install(session, "-e", ".", *requirements, *_TEST_TOOLS)
    run_tests(session, *(session.posargs or (*_ONCE, *_TWICE)), workers=3)
    if not session.posargs:
        session.run("pytest", "-m", "slow and not sampled", "tests/callbacks/test_torchmetrics.py")

    uninstall = ("uv", "pip", "uninstall") if session.venv_backend == "uv" else ("pip", "uninstall", "-y")
    session.run(*uninstall, "lightning", silent=True, external=True)
    with session.chdir(_tests_for_pytorch_lightning(Path(session.create_tmp()))):
        session.run("pytest", *(session.posargs or _TWICE))


def _tests_for_pytorch_lightning(folder: Path) -> Path:
    """A copy of the tests with their imports renamed, which is how Lightning makes that tree from the other."""
    shutil.rmtree(folder / "tests", ignore_errors=True)
    shutil.copytree("tests", folder / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy("pyproject.toml", folder)
    for path in (folder / "tests").rglob("*.py"):
        source = path.read_text().replace("lightning.pytorch", "pytorch_lightning")
        path.write_text(source.replace("lightning.fabric", "lightning_fabric"))
    return folder
