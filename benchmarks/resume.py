"""What a fault costs a job that torchrun restarts: the steps lost, and the time until it trains again.

Each round runs ``examples/unedited.py`` under ``ddp-guard run --resume``, where a rank is killed in mid-epoch.
It also times the host's share of a resume point, which every step pays.
"""

import argparse
import re
import statistics
import sys
import tempfile
import timeit
from pathlib import Path

import torch

from lightning_ddp_guard.loop.snapshots import Buffers, Generators
from tests.harness import free_port, run_command

SCRIPT = Path(__file__).parents[1] / "examples" / "unedited.py"


def one_round() -> tuple[int, float]:
    guard = [sys.executable, "-m", "lightning_ddp_guard.cli", "run", "--resume", "--"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=2"]
    with tempfile.TemporaryDirectory() as folder:
        output = run_command([*guard, *torchrun, f"--master-port={free_port()}", SCRIPT], Path(folder)).output
    found = re.search(r"Killing rank 1 at step (\d+).*Back at step (\d+), ([\d.]+) s", output, re.S)
    if found is None:
        sys.exit(f"The job did not come back:\n{output}")
    return int(found[1]) - int(found[2]), float(found[3])


def milliseconds_a_point() -> float:
    """For the generators, and the buffers of ResNet-50's 53 batch norms."""
    widths = [64] * 7 + [128] * 8 + [256] * 16 + [512] * 11 + [1024] * 7 + [2048] * 4
    buffers = Buffers(torch.nn.Sequential(*map(torch.nn.BatchNorm2d, widths)))
    generators = Generators(torch.device("cpu"))
    return 1000 * statistics.median(timeit.repeat(lambda: (buffers.take(), generators.take(())), number=1, repeat=999))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    lost, seconds = zip(*(one_round() for _ in range(parser.parse_args().rounds)), strict=True)
    print(f"A resume point: {milliseconds_a_point():.2f} ms")
    print(f"Steps lost: at most {max(lost)}")
    print(f"From the kill to training: median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s")


if __name__ == "__main__":
    main()
