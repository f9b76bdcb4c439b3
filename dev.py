"""Run the project's tasks with nothing but Python: ``python dev.py demo``, ``python dev.py tests``.

It installs nox into ``.venv``, and nox installs the rest under ``.nox``. With no task it lists them all.
"""

import json
import os
import runpy
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / "bin" / "python"
PREFLIGHT = ROOT / "lightning_ddp_guard" / "preflight"
PROMISES_NEED = ("pytest", "lightning", "torchmetrics", "click", "jinja2", "msgspec", "psutil", "sentry_sdk", "wrapt")


def nox(arguments):
    if not PYTHON.with_name("nox").exists():
        venv.create(ROOT / ".venv", with_pip=True)
        bounded = ["--constraint", ROOT / "constraints.txt", "nox>=2025.2"]
        subprocess.run([PYTHON, "-m", "pip", "install", "--quiet", *bounded], check=True)
    tasks = ["--sessions", *arguments] if arguments else ["--list"]
    return subprocess.call([PYTHON, "-m", "nox", *tasks], cwd=ROOT)


def gpu(arguments):
    """The task ``gpu``. It downloads nothing if there is no GPU, or if this Python has all that it needs."""
    driver = json.loads(subprocess.check_output([sys.executable, "-I", PREFLIGHT / "checks" / "_driver.py"]))
    if not driver["found"]:
        return "No GPU: the NVIDIA driver (libcuda.so.1) is not there. `python dev.py tests` needs none."
    if not driver["count"]:
        return f"No GPU: the driver shows none (cuInit gives {driver['status']}). See nvidia-smi, CUDA_VISIBLE_DEVICES."
    if has_cuda_torch():
        if all(map(find_spec, PROMISES_NEED)) and any((PREFLIGHT / "network").glob("_bind*.so")):
            for_pytest = [argument for argument in arguments if argument != "--"]
            return subprocess.call([sys.executable, "-m", "tests.promises", *for_pytest], cwd=ROOT)
        os.environ["PYTHON_WITH_TORCH"] = sys.executable
    elif driver["version"] < 13000 and "TORCH" not in os.environ:
        return "The default torch needs a driver for CUDA 13. Install a torch that fits this one, or name it in TORCH."
    return nox(["gpu", *arguments])


def has_cuda_torch():
    """Whether this Python's torch was built for CUDA. Importing it would take seconds."""
    spec = find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"])


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("lightning-ddp-guard needs Python 3.10 or later.")
    sys.exit(gpu(sys.argv[2:]) if sys.argv[1:2] == ["gpu"] else nox(sys.argv[1:]))
