"""Run the project's tasks with nothing but Python: ``python dev.py demo``, ``python dev.py tests``.

It installs nox into ``.venv``, and nox installs the rest under ``.nox``. With no task it lists them all.
"""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / "bin" / "python"

if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("lightning-ddp-guard needs Python 3.10 or later.")
    if not PYTHON.with_name("nox").exists():
        venv.create(ROOT / ".venv", with_pip=True)
        nox = ["--constraint", ROOT / "constraints.txt", "nox>=2025.2"]
        subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *nox], check=True)
    tasks = ["--sessions", *sys.argv[1:]] if sys.argv[1:] else ["--list"]
    sys.exit(subprocess.call([PYTHON, "-m", "nox", *tasks], cwd=ROOT))
