"""Run a function on real ranks, fast.

Ranks are forked from a server that has already imported torch, Lightning and the package, and find the variables that
a launcher would have set. They are always reaped, and a rank that ends with a thread, patch or signal handler of the
guard still in place fails the test.

    def job(size):                          # top level, so that the ranks can import it
        return trainer().validate(...)      # anything that pickles

    outcome = run_ranks(job, 8, ranks=3)
    outcome.values                          # one per rank; fails if a rank raised

With `device="cuda"` the ranks use NCCL. They share GPUs if there are fewer than ranks.
"""

import atexit
import contextlib
import json
import multiprocessing
import os
import pickle
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

import psutil
import wrapt

BACKENDS = {"cpu": "gloo", "cuda": "nccl"}

# Ranks cannot use CUDA if the server has. With this, an import that asks whether there is a GPU does not start it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
# The store's server looks up the name of every client, and answers nobody meanwhile. One lost query would freeze it for
# five seconds, so with this the C library asks no name server.
_NO_NAME_SERVER = {"RES_OPTIONS": "attempts:0"}
_UNNAMED_CLIENT = re.compile(r"\[W.*hostname of the client socket cannot be retrieved.*\n")  # torch's word on that
_PATCHABLE = (
    "torch.distributed",
    "torch.utils.data",
    "torch.nn.parallel",
    "torchmetrics",
    "lightning.",
    "pytorch_lightning.",
    "lightning_fabric.",
)
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["tests.preload"])


@dataclass
class Outcome:
    codes: list  # exit status per rank
    returned: dict  # rank: value
    errors: dict  # rank: the name of the exception's class
    outputs: list  # stdout and stderr per rank
    incident: dict | None
    reports: list  # the files left in report_dir, relative to it
    events: list  # the lines of every events.jsonl there

    @property
    def output(self):
        return "".join(self.outputs)

    @property
    def values(self):
        """What the ranks of a healthy job returned."""
        assert self.codes == [0] * len(self.codes), f"exit statuses {self.codes}\n{self.output}"
        assert self.incident is None, self.output
        return [self.returned[rank] for rank in range(len(self.codes))]


def guard_lines(output):
    """The lines in which the guard speaks. A path through a clone named lightning-ddp-guard is not one."""
    return [line for line in output.splitlines() if re.search(r"(?<![\w/-])ddp-guard", line)]


_claims = []  # sockets named after the ports that this process has handed out last
atexit.register(lambda: [claim.close() for claim in _claims])


def free_port():
    """From below the kernel's own range, so that no connection of another job takes it before it is used.

    Until then it still looks free, so it is also claimed against the other processes that run tests.
    """
    while True:
        port, claim = 21000 + secrets.randbelow(11000), socket.socket(socket.AF_UNIX)
        with socket.socket() as probe, contextlib.suppress(OSError):
            claim.bind(f"\0guard-test-port-{port}")
            probe.bind(("", port))
            _claims.append(claim)
            if len(_claims) > 16:
                _claims.pop(0).close()
            return port
        claim.close()


def trainer(**options):
    """A quiet Trainer for the ranks that `run_ranks` started, with GuardedDDP unless told otherwise."""
    from lightning.pytorch import Trainer

    if "strategy" not in options:
        from lightning_ddp_guard import GuardedDDP

        options["strategy"] = GuardedDDP()
    devices = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    defaults = {
        "accelerator": _accelerator(),
        "devices": devices,
        "num_nodes": int(os.environ.get("GROUP_WORLD_SIZE", 1)),  # Lightning deletes WORLD_SIZE after a call
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**defaults | options)


def own_device():
    """This rank's device."""
    import torch

    if os.environ.get("RANK_DEVICE") != "cuda":
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def _accelerator():
    if os.environ.get("RANK_DEVICE") != "cuda":
        return "cpu"
    from tests import gpus

    return gpus.SharedGPUs() if gpus.are_shared() else "cuda"


def run_ranks(job, *args, ranks=2, nodes=1, device="cpu", env=None, timeout=90, folder=None, meanwhile=None):
    """Run `job(*args)` on each rank, in `folder` or a scratch one.

    With `nodes` above 1 the ranks get host names of their own, and so meet through the store alone.
    `meanwhile(pids)` runs here while they do.
    """
    with tempfile.TemporaryDirectory() as scratch:
        scratch, folder = Path(scratch), Path(folder or scratch)
        shared = {
            **_NO_NAME_SERVER,
            # A machine with GPUs is often a SLURM allocation, but SLURM has not started these ranks.
            **{name: value for name, value in os.environ.items() if not name.startswith("SLURM_")},
            "RANK_DEVICE": device,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks // nodes),
            "GROUP_WORLD_SIZE": str(nodes),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "DDP_GUARD_REPORT_DIR": str(folder / "reports"),
            "XDG_STATE_HOME": str(folder / "state"),
            **(env or {}),
        }
        processes = [
            _context.Process(target=_rank_main, args=(job, args, rank, nodes, shared, folder, scratch))
            for rank in range(ranks)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + timeout
            if meanwhile:
                meanwhile([process.pid for process in processes])
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            codes = [process.exitcode for process in processes]
        finally:
            left = _reap([process for process in processes if process.pid])
        outcome = _collect(codes, folder, scratch)
    return _checked(outcome, left, timeout)


def run_command(command, folder, env=None, timeout=200):
    """Run a whole script or launcher in `folder`. The outcome has one exit status and one output."""
    root = str(Path(__file__).parent.parent)
    shared = {
        **_NO_NAME_SERVER,
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")])),
        "DDP_GUARD_REPORT_DIR": str(folder / "reports"),
        "XDG_STATE_HOME": str(folder / "state"),
        "JOB_OF": str(folder),  # torchrun gives its ranks sessions of their own, so they are found by this
        **(env or {}),
    }
    with open(folder / "0.log", "w") as log:
        job = subprocess.Popen(command, cwd=folder, env=shared, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.wait(timeout)
        code = job.poll()
    finally:
        left = _end_all(lambda: _marked(str(folder)), patience=0 if job.poll() is None else 15)
        job.wait()
    return _checked(_collect([code], folder, folder), left, timeout)


def _checked(outcome, left, timeout):
    assert None not in outcome.codes, f"still running after {timeout} s: {outcome.codes}\n{outcome.output}"
    assert not left, f"processes left behind: {left}\n{outcome.output}"
    return outcome


def _collect(codes, folder, scratch):
    ends = {int(path.stem): pickle.loads(path.read_bytes()) for path in scratch.glob("*.end")}
    logs = [scratch / f"{rank}.log" for rank in range(len(codes))]
    reports = folder / "reports"
    path = max(reports.glob("*/incident.json"), default=None)
    leaks = {rank: end["leaks"] for rank, end in ends.items() if end["leaks"]}
    assert not leaks, f"left in place: {leaks}"
    return Outcome(
        codes,
        {rank: end["value"] for rank, end in ends.items() if "value" in end},
        {rank: end["error"] for rank, end in ends.items() if "error" in end},
        [_UNNAMED_CLIENT.sub("", log.read_text(errors="replace")) if log.exists() else "" for log in logs],
        json.loads(path.read_text()) if path else None,
        sorted(str(path.relative_to(reports)) for path in reports.rglob("*")),
        [json.loads(line) for each in sorted(reports.glob("*/events.jsonl")) for line in each.read_text().splitlines()],
    )


def _reap(processes):
    """Kill what remains of the ranks' process groups, and return what did not end by itself."""
    groups = {process.pid for process in processes}
    left = _end_all(lambda: _members(groups), patience=0 if any(each.is_alive() for each in processes) else 8)
    for process in processes:
        process.kill()
        process.join()
    return left


def _end_all(find, patience):
    deadline = time.monotonic() + patience
    while (left := find()) and time.monotonic() < deadline:
        time.sleep(0.1)
    for pid in left:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return left


def _marked(mark):
    processes = psutil.process_iter(["environ"])
    return [process.pid for process in processes if (process.info["environ"] or {}).get("JOB_OF") == mark]


def _members(groups):
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) in groups and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def _rank_main(job, args, rank, nodes, env, folder, scratch):
    os.setsid()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup, and a rank has no terminal
    os.chdir(folder)
    log = os.open(scratch / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    node, local_rank = divmod(rank, int(env["LOCAL_WORLD_SIZE"]))
    os.environ.clear()
    os.environ.update(env, RANK=str(rank), LOCAL_RANK=str(local_rank), NODE_RANK=str(node))
    if nodes > 1:
        socket.gethostname = lambda: f"node{node}"
    multiprocessing.set_start_method("fork", force=True)  # DataLoader workers start as in a user's script

    import torch
    from lightning.pytorch.utilities import rank_zero_only

    torch.set_num_threads(1)
    rank_zero_only.rank = rank  # it was read at import
    if env["RANK_DEVICE"] == "cuda":
        from tests import gpus

        gpus.prepare_rank(own_device())
    atexit._clear()
    end = {}
    try:
        end["value"] = job(*args)
    except BaseException as error:
        end["error"] = type(error).__name__
        traceback.print_exc()
    (scratch / f"{rank}.end").write_bytes(pickle.dumps({**end, "leaks": leaks() if "value" in end else []}))
    atexit._run_exitfuncs()
    sys.exit("error" in end)


def leaks():
    """Threads of the guard, and functions of the guard in torch, Lightning, torchmetrics or a signal handler."""
    found = [thread.name for thread in threading.enumerate() if thread.name.startswith("ddp-guard")]
    found += [f"signal {number}" for number in signal.valid_signals() if _is_ours(signal.getsignal(number))]
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_PATCHABLE)]
    classes = {id(each): each for module in modules for each in vars(module).values() if issubclass(type(each), type)}
    for owner in (*modules, *classes.values()):
        found += [f"{owner}.{key}" for key, value in vars(owner).items() if _is_ours(value)]
    return found


def _is_ours(value):
    function = value.fget if type(value) is property else value
    if issubclass(type(function), wrapt.FunctionWrapper):
        return True  # nothing else here uses wrapt
    return type(function) is type(_is_ours) and "/lightning_ddp_guard/" in function.__code__.co_filename
