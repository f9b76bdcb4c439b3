"""Run the promises on one kind of device, and print a table. Other arguments go to pytest."""

import argparse
import os
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from lightning_ddp_guard.preflight.checks import gpus
from tests.promises.table import Table


def require_a_gpu():
    try:
        torch.cuda.init()  # is_available() would not notice a driver that is too old
    except (AssertionError, RuntimeError) as error:  # a CPU build raises the first
        cause = gpus.diagnose(gpus.examine(), os.environ)
        sys.exit(f"No GPU: {cause.summary}. {cause.fix}" if cause else f"No GPU: {error}")


def workers():
    """A job on a GPU spends most of its time starting or waiting, so several run at once. Each needs two cores."""
    count = min(4, len(os.sched_getaffinity(0)) // 2)
    return [f"--numprocesses={count}", "--maxschedchunk=1"] if count > 1 and find_spec("xdist") else []


def main():
    parser = argparse.ArgumentParser("python -m tests.promises", description=__doc__, allow_abbrev=False)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments, for_pytest = parser.parse_known_args()
    if arguments.device == "cuda":
        require_a_gpu()
    table, started = Table(arguments.device), time.monotonic()
    marks = "gpu" if arguments.device == "cuda" else "not gpu"
    status = pytest.main([str(Path(__file__).parent), "-m", marks, "--tb=short", *workers(), *for_pytest], [table])
    print(f"\n{table.markdown(time.monotonic() - started)}")
    return int(status != pytest.ExitCode.OK or not 0 < table.passed == len(table.rows))  # a skip proves nothing


if __name__ == "__main__":
    sys.exit(main())
