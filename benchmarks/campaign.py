"""A seeded campaign on real ranks: faults to name, troubled but healthy runs to leave alone, and pre-emptions.

The exit status is 1 if any run falls short. `--seed` and a run's number reproduce it: pass that number as `--first`.
"""

import argparse
import dataclasses
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.campaign_job import BATCHES, DISTURBANCES, FAULTS, LIMIT_S, PREEMPTIONS, SIGNALS, STALLS, Plan, job
from tests.harness import Outcome, free_port, run_command, run_ranks

REAL_LAUNCHERS = ("torchrun", "popen", "spawn", "fork")  # "popen" is Lightning's own
# These ranks are started as srun starts them, but forked from a warm server, which is many times cheaper.
EXTERNAL = ("external", "external", "external", "external, 2 nodes")
NEED_EXTERNAL = ("pause", "Ctrl-C", "requeue")  # they take the ranks' pids, a terminal's signal, or SLURM's variables
STAGES = ("train", "sanity", "validation", "test", "predict")
MISMATCHES = ("extra", "skipped", "size", "dtype", "name")


class Result(NamedTuple):
    shortfall: str | None
    delay: float | None = None  # seconds from the fault to its report
    rescued: bool = False
    steps_lost: int | None = None  # to a pre-emption: trained twice
    saving: float | None = None  # the seconds that its checkpoint took


def draw(seed: int, number: int, events: Collection[str], cheap: bool) -> Plan:
    """Every other run has a real launcher, and two in eight have NCCL's timing: one with each sort of launcher."""
    rng = random.Random(f"{seed} {number} {events is not FAULTS}")
    is_real = number % 2 == 1 and not cheap
    launcher = rng.choice(REAL_LAUNCHERS if is_real else EXTERNAL)
    unfit = NEED_EXTERNAL if is_real else ()
    # Stock hangs on a SIGTERM to every rank: the parent of spawn or fork waits for ranks that have ended, and
    # Lightning's launcher signals its children once more, whose handlers then make one broadcast too many.
    if launcher in ("spawn", "fork", "popen"):
        unfit += ("SIGTERM",)
    event = rng.choice([event for event in events if event not in unfit])
    ranks = 4 if "nodes" in launcher else rng.choice((2, 3, 3, 4, 5) if launcher == "external" else (2, 3))
    stages = [stage for stage in STAGES if (event, stage) != ("name", "predict")]
    if event in (*SIGNALS, *PREEMPTIONS):
        stages = ["train", "validation"]
    stage = rng.choice([stage for stage in stages if (event, stage) != ("ran out", "sanity")])
    batch = rng.randrange(1, 2 if stage == "sanity" else BATCHES - 1)
    return Plan(event, launcher, ranks, rng.randrange(ranks), stage, batch, rng.getrandbits(32), number % 8 < 2)


def launch(plan: Plan, folder: Path) -> Outcome:
    if plan.launcher.startswith("external"):
        nodes = 2 if "nodes" in plan.launcher else 1
        meanwhile = (lambda pids: _pause(pids, folder)) if plan.event == "pause" else None
        return run_ranks(job, plan, ranks=plan.ranks, nodes=nodes, folder=folder, meanwhile=meanwhile)
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={plan.ranks}", f"--master-port={free_port()}"]
    script = ["-m", "benchmarks.campaign_job", json.dumps(dataclasses.asdict(plan))]
    return run_command([sys.executable, *(torchrun if plan.launcher == "torchrun" else ()), *script], folder)


def _pause(pids: list[int], folder: Path) -> None:
    """As SLURM's suspend does, and for longer than every limit."""
    deadline = time.monotonic() + 60
    while not (folder / "event").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(1.5 * LIMIT_S)
    for pid in pids:
        os.kill(pid, signal.SIGCONT)


def score_fault(plan: Plan, outcome: Outcome) -> str | None:
    """What is wrong with the outcome, if anything."""
    incident = outcome.incident
    if incident is None or set(outcome.codes) == {0}:
        return f"not stopped: exit statuses {outcome.codes}"
    undecidable = plan.ranks == 2 and plan.event in MISMATCHES
    if incident["culprits"] != [plan.rank] and not (undecidable and incident["culprits"] == [0, 1]):
        return f"blamed {incident['culprits']}: {incident['summary']}"
    if incident["kind"] != FAULTS[plan.event]:
        return f"called it {incident['kind']}: {incident['summary']}"
    return None if incident["summary"] in outcome.output else "printed no message"


def can_be_rescued(plan: Plan) -> bool:
    """Whether there is training to save, and some rank is sure to be alive with a free device.

    On NCCL's timing every rank that goes on with a training step blocks its device. That leaves the culprit, if it
    can still run Python and has enqueued no doomed call itself.
    """
    if plan.stage == "train" and plan.nccl_timing:
        return plan.event in ("raise", "sleep", "ran out")
    return plan.stage in ("train", "validation") and plan.event in FAULTS


def score_rescue(plan: Plan, outcome: Outcome, path: Path | None) -> str | None:
    if path is None:
        return (
            f"wrote no checkpoint: {outcome.incident and outcome.incident['rescue']}" if can_be_rescued(plan) else None
        )
    steps = torch.load(path, weights_only=False)["global_step"]
    expected = plan.batch if plan.stage == "train" else BATCHES
    return None if steps == expected else f"rescued step {steps}, and not {expected}"


def score_healthy(plan: Plan, outcome: Outcome) -> str | None:
    if outcome.incident is not None:
        return f"false stop: {outcome.incident['summary']}"
    expected, errors = ([0] * len(outcome.codes), {})
    if plan.event in SIGNALS:
        with tempfile.TemporaryDirectory() as folder:
            stock = launch(dataclasses.replace(plan, guarded=False), Path(folder))
        expected, errors = stock.codes, stock.errors
    if (outcome.codes, outcome.errors) == (expected, errors):
        return None
    return f"ended {outcome.codes} {outcome.errors}:\n{outcome.output[-4000:]}"


def restart(plan: Plan, outcome: Outcome, folder: Path) -> Result:
    """After a pre-emption. torchrun exits with 1 whatever its ranks did."""
    saves = [event for event in outcome.events if event["event"] == "preempted"]
    status = 1 if plan.launcher == "torchrun" or plan.launcher.startswith("external") else 143
    if (
        outcome.incident
        or len(saves) != 1
        or set(outcome.codes) != {status}
        or set(outcome.errors.values()) - {"SIGTERMException"}
    ):
        return Result(f"ended {outcome.codes} {outcome.errors}, with the events {outcome.events}")
    (folder / "restart").touch()
    codes, steps = launch(plan, folder).codes, (folder / "steps").read_text().split()
    is_right = set(codes) == {0} and steps == [str(step + 1) for step in range(BATCHES)]
    shortfall = None if is_right else f"the restart ended {codes}, and the steps were {steps}"
    return Result(shortfall, steps_lost=len(steps) - len(set(steps)), saving=saves[0]["seconds"])


def play(plan: Plan) -> Result:
    burn = [sys.executable, "-c", "import time\nend = time.time() + 60\nwhile time.time() < end: pass"]
    hogs = [subprocess.Popen(burn) for _ in range(2 * (os.cpu_count() or 1) * (plan.event == "starvation"))]
    try:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            outcome = launch(plan, folder)  # it raises on a hang, a process left behind or a leak
            if not (folder / "event").exists():
                return Result(f"the event never took place:\n{outcome.output[-2000:]}")
            if plan.event in PREEMPTIONS:
                return restart(plan, outcome, folder)
            if plan.event not in FAULTS:
                return Result(score_healthy(plan, outcome))
            rescue, delay = next(folder.glob("reports/*/rescue.ckpt"), None), None
            if report := next(folder.glob("reports/*/incident.json"), None):
                delay = report.stat().st_mtime - (folder / "event").stat().st_mtime
            return Result(score_fault(plan, outcome) or score_rescue(plan, outcome, rescue), delay, bool(rescue))
    except AssertionError as error:
        return Result(str(error).splitlines()[0])
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--healthy", type=int, default=200)
    parser.add_argument("--preemptions", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the number of the first run")
    parser.add_argument("--parallel", type=int, default=2, help="runs at a time")
    parser.add_argument("--cheap", action="store_true", help="leave out the launchers that start interpreters")
    args = parser.parse_args()

    failed = False
    for kind, events in {"faults": FAULTS, "healthy": DISTURBANCES, "preemptions": PREEMPTIONS}.items():
        count = getattr(args, kind)
        numbers = range(args.first, args.first + count)
        plans = [draw(args.seed, number, events, args.cheap) for number in numbers]
        results = []
        with ThreadPoolExecutor(args.parallel) as pool:
            for number, plan, result in zip(numbers, plans, pool.map(play, plans), strict=True):
                results.append(result)
                if result.shortfall:
                    print(f"run {number}, {plan}: {result.shortfall}", flush=True)
        wrong = sum(result.shortfall is not None for result in results)
        failed |= wrong > 0
        print(f"{kind}: {count - wrong} passed, {wrong} failed")
        for field in ("event", "launcher"):
            print(
                "  " + ", ".join(f"{n} {name}" for name, n in Counter(getattr(p, field) for p in plans).most_common())
            )
        print(f"  {sum(plan.nccl_timing for plan in plans)} on NCCL's timing")
        played = list(zip(plans, results, strict=True))
        if possible := [result.rescued for plan, result in played if can_be_rescued(plan)]:
            print(f"  rescued in {sum(possible)} of the {len(possible)} runs where that is always possible")
        delays = sorted(result.delay for plan, result in played if result.delay and plan.event not in STALLS)
        if delays:
            print(f"  provable fault to report: median {statistics.median(delays):.2f} s, longest {delays[-1]:.2f} s")
        if saved := [result for result in results if result.saving is not None]:
            seconds, lost = [result.saving for result in saved], sum(result.steps_lost for result in saved)
            print(f"  {lost} steps lost; saved in a median of {statistics.median(seconds):.2f} s")
    sys.exit(failed)


if __name__ == "__main__":
    main()
