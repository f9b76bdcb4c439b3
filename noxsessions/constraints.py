"""Write constraints.txt, which keeps another project's new release from breaking a task.

It holds upper bounds, not pins. So one file serves every Python, and the version matrix can ask for older releases.
"""

import nox
from packaging.version import Version

from noxsessions import CONSTRAINTS, TORCH, group, install

_HEADER = """\
# The newest releases that the project's tasks install. They do not apply to `pip install .`.
# To raise them, run `python dev.py constraints`, and then .ci/run.
"""
# Each task chooses its torch, and that chooses its own CUDA libraries.
_COMES_WITH_TORCH = ("torch==", "torchvision==", "triton==", "nvidia-", "cuda-")


@nox.session
def constraints(session: nox.Session) -> None:
    """Raise the bounds in constraints.txt to today's releases."""
    install(session, *group("constraints"))
    pyproject = nox.project.load_toml("pyproject.toml")
    project = [TORCH, *pyproject["project"]["dependencies"]]
    extras = pyproject["project"]["optional-dependencies"].values()
    pins = _resolve(session, "3.10", [*project, *group("nox", "test", "streams", "lint", "types")])  # for its backports
    for requirements in (project, *extras, *map(group, pyproject["dependency-groups"])):
        pins += _resolve(session, "3.11", requirements)  # one by one, since some cannot share an environment
    found: dict[str, list[Version]] = {}
    for pin in pins:
        name, version = pin.split("==")
        found.setdefault(name, []).append(Version(version))
    CONSTRAINTS.write_text(_HEADER + "".join(f"{name}<={max(found[name])}\n" for name in sorted(found)))


def _resolve(session: nox.Session, python: str, requirements: list[str]) -> list[str]:
    wanted = session.cache_dir / "requirements.in"
    wanted.write_text("\n".join(requirements))
    options = ("--quiet", "--no-header", "--no-annotate", "--no-python-downloads", f"--python-version={python}")
    resolved, env = wanted.with_suffix(".txt"), {"DS_BUILD_OPS": "0", "DS_ACCELERATOR": "cpu"}
    session.run("uv", "pip", "compile", *options, "--upgrade", f"--output-file={resolved}", str(wanted), env=env)
    return [pin for pin in resolved.read_text().split() if not pin.startswith(_COMES_WITH_TORCH)]
