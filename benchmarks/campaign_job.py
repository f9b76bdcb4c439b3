"""The job that the campaign runs: a Lightning script in which one planned event takes place."""

import ctypes
import json
import os
import random
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, IterableDataset

from lightning_ddp_guard import GuardedDDP, ValSyncCheck
from tests import nccl_timing
from tests.harness import trainer

BATCHES = 5
LIMIT_S = 4.0
STALLS = ("sleep", "gil", "freeze")
FAULTS = {
    **dict.fromkeys(("extra", "skipped", "size", "dtype", "name", "ran out"), "mismatch"),
    "raise": "rank_failed",
    **dict.fromkeys(("kill", "segfault"), "rank_lost"),
    **dict.fromkeys(STALLS, "stall"),
}
SIGNALS = {"Ctrl-C": signal.SIGINT, "SIGTERM": signal.SIGTERM, "requeue": signal.SIGUSR1}
PREEMPTIONS = ("SIGTERM to one rank", "SIGTERM to all ranks")  # under resume=True, and followed by a restart
DISTURBANCES = (*["slowness"] * 5, *["starvation"] * 2, "pause", "pause", "held GIL", *["async"] * 2, *SIGNALS)


@dataclass(frozen=True)
class Plan:
    event: str
    launcher: str
    ranks: int
    rank: int
    stage: str
    batch: int
    seed: int
    nccl_timing: bool = False
    guarded: bool = True


class Stream(IterableDataset):
    def __init__(self, plan: Plan, stage: str) -> None:
        self.plan, self.stage = plan, stage

    def __iter__(self) -> Iterator[torch.Tensor]:
        plan, rank = self.plan, dist.get_rank()
        short = (plan.event, plan.stage, plan.rank) == ("ran out", self.stage, rank)
        yield from torch.arange(float(plan.batch if short else BATCHES)) + 100 * rank
        if short:
            Path("event").touch()


class Model(LightningModule):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, self.net = plan, torch.nn.Linear(1, 1)
        self.is_restart = plan.event in PREEMPTIONS and Path("restart").exists()

    def step(self, stage: str, batch: torch.Tensor, index: int) -> torch.Tensor:
        plan = self.plan
        now = (stage, index) == (plan.stage, plan.batch) and plan.event != "ran out" and not self.is_restart
        strikes = self.global_rank == plan.rank or plan.event in (*SIGNALS, "SIGTERM to all ranks")
        event = plan.event if now and strikes else None
        if event:
            Path("event").touch()
            self.disturb(event)
        if plan.event == "slowness":
            time.sleep(random.Random(f"{plan.seed} {self.global_rank} {stage} {index}").random() ** 12 * LIMIT_S / 4)
        elif plan.event == "pause":
            time.sleep(0.02)

        if event != "skipped":
            tensor = torch.zeros(3 if event == "size" else 2, dtype=torch.int32 if event == "dtype" else None)
            work = dist.all_reduce(tensor, async_op=plan.event == "async" and self.global_rank == plan.rank)
            if work is not None:
                work.wait()
        if stage != "predict":
            self.log("other" if event == "name" else stage, batch.mean(), on_step=True, sync_dist=True)
        return self.net(batch[:, None]).mean()

    def disturb(self, event: str) -> None:
        if event in ("kill", "segfault", "freeze", "gil"):
            nccl_timing.device.synchronize()  # it is a thread, and would stop with earlier collectives in flight
        if event == "raise":
            raise ValueError("corrupt sample")
        if event in PREEMPTIONS:
            os.kill(os.getpid(), signal.SIGTERM)
        if event in SIGNALS:
            dist.barrier()
            time.sleep(random.Random(self.plan.seed + self.global_rank).random() / 2)
        {
            "extra": lambda: dist.broadcast(torch.zeros(1), src=0),
            "segfault": lambda: ctypes.string_at(0),
            "sleep": lambda: time.sleep(600),
            "gil": lambda: ctypes.PyDLL(None).sleep(600),
            "held GIL": lambda: ctypes.PyDLL(None).usleep(int(0.6e6 * LIMIT_S)),
        }.get(event, lambda: None)()
        if number := {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, **SIGNALS}.get(event):
            os.kill(os.getpid(), number)

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        return self.step("train", batch, batch_idx)

    def on_train_batch_end(self, *_: object) -> None:
        if self.plan.event in PREEMPTIONS and self.global_rank == 0:
            with open("steps", "a") as steps:
                print(self.global_step, file=steps)

    def validation_step(self, batch: torch.Tensor, batch_idx: int) -> None:
        self.step("sanity" if self.trainer.sanity_checking else "validation", batch, batch_idx)

    def test_step(self, batch: torch.Tensor, batch_idx: int) -> None:
        self.step("test", batch, batch_idx)

    def predict_step(self, batch: torch.Tensor, batch_idx: int) -> None:
        self.step("predict", batch, batch_idx)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def _as_under_slurm() -> list[SLURMEnvironment]:
    """With a stand-in for scontrol, which Lightning calls to requeue."""
    Path(f"bin{os.getpid()}").mkdir()
    Path(f"bin{os.getpid()}/scontrol").symlink_to("/bin/true")
    os.environ["PATH"] = os.path.abspath(f"bin{os.getpid()}")
    names = {"PROCID": "RANK", "LOCALID": "LOCAL_RANK", "NODEID": "NODE_RANK", "NTASKS": "WORLD_SIZE"}
    names |= {"NTASKS_PER_NODE": "LOCAL_WORLD_SIZE", "NNODES": "GROUP_WORLD_SIZE"}
    os.environ.update({f"SLURM_{name}": os.environ[source] for name, source in names.items()}, SLURM_JOB_ID="7")
    return [SLURMEnvironment()]


def job(plan: Plan) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if plan.nccl_timing:
        nccl_timing.install()
    start = {"start_method": plan.launcher} if plan.launcher in ("fork", "spawn") else {}
    limits = dict.fromkeys(("train", "sanity", "validation", "test", "predict"), LIMIT_S)
    healthy = plan.event not in FAULTS
    saving = {"rescue": True, "resume": plan.event in PREEMPTIONS}
    run = trainer(
        strategy=GuardedDDP(stage_timeouts=limits, **saving, **start) if plan.guarded else DDPStrategy(**start),
        callbacks=[ValSyncCheck()] if healthy and plan.guarded and plan.seed % 2 else [],
        plugins=_as_under_slurm() if plan.event == "requeue" else [],
        **{} if plan.launcher.startswith("external") else {"devices": plan.ranks, "num_nodes": 1},
    )

    def loader(stage: str) -> DataLoader:
        return DataLoader(Stream(plan, stage))

    if plan.stage in ("test", "predict"):
        getattr(run, plan.stage)(Model(plan), loader(plan.stage))
    else:
        run.num_sanity_val_steps = 2 * (plan.event != "ran out")
        run.fit(Model(plan), loader("train"), loader("validation"))


if __name__ == "__mp_main__" and json.loads(sys.argv[1])["nccl_timing"]:  # a spawned rank
    nccl_timing.install()
if __name__ == "__main__":
    job(Plan(**json.loads(sys.argv[1])))
