"""A pytest plugin that keeps each promise's result, and the table that is made of them."""

import os
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path

import lightning
import torch
import torchmetrics

ROOT = Path(__file__).parents[2]


@dataclass
class Row:
    result: str = "not finished"
    seconds: float = 0.0


class Table:
    def __init__(self, device):
        self.device, self.rows = device, {}

    def pytest_runtest_logreport(self, report):
        """Called for a test's set-up, call and teardown. The first that does not pass gives the result."""
        row = self.rows.setdefault(report.nodeid, Row())
        row.seconds += report.duration
        if row.result in ("not finished", "passed"):
            if report.failed:
                row.result = "FAILED"
            elif report.skipped:
                row.result = "SKIPPED"
            elif report.when == "call":
                row.result = "passed"

    @property
    def passed(self):
        return sum(row.result == "passed" for row in self.rows.values())

    def markdown(self, seconds):
        cells = [("Promise", "Result", "Seconds")]
        cells += [(self._promise(test), row.result, f"{row.seconds:.0f}") for test, row in sorted(self.rows.items())]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        lines = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells]
        header = [f"- {name}: {value}" for name, value in describe_machine(self.device).items()]
        return "\n".join([*header, "", *lines, "", f"{self.passed} of {len(self.rows)} passed in {seconds:.0f} s."])

    def _promise(self, test):
        """`test_a_rank_is_named[cuda-out of memory]` reads "a rank is named: out of memory"."""
        name, _, parameters = test.partition("::test_")[2].removesuffix("]").partition("[")
        variant = "-".join(part for part in parameters.split("-") if part != self.device)
        return name.replace("_", " ") + (f": {variant}" if variant else "")


def describe_machine(device):
    facts = {
        "lightning-ddp-guard": commit(),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "Lightning": lightning.__version__,
        "torchmetrics": torchmetrics.__version__,
    }
    if device == "cpu":
        return facts | {"GPUs": "none used; the ranks ran on the CPU, with gloo"}
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return facts | {
        "CUDA": torch.version.cuda,
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())),
        "GPUs": ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)),
        "Ranks share a GPU": {1: "yes", 2: "only in the job with three ranks"}.get(len(names), "no"),
    }


def commit():
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    env = {**os.environ, "GIT_CEILING_DIRECTORIES": str(ROOT.parent)}  # a copy may lie in another project's clone
    try:
        return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "no commit is known"
