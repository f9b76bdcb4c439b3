"""Ctrl-C, SIGTERM and SLURM's requeue signal end a guarded job as they end a stock one."""

import os
import signal
import time

import pytest
import torch.distributed as dist
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy

from lightning_ddp_guard import GuardedDDP
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader


def signalled(module, batch, index):
    if index == 2 and module.current_epoch == 0:
        dist.barrier()
        time.sleep(0.3 * module.global_rank)  # no launcher's signal reaches all ranks at the same moment
        os.kill(os.getpid(), int(os.environ["SIGNAL"]))


def fit(guarded, hook):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    plugins = []
    if int(os.environ["SIGNAL"]) == signal.SIGUSR1:
        rank = os.environ["RANK"]
        os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", SLURM_NTASKS="2", SLURM_JOB_ID="7")
        os.environ.update(SLURM_NTASKS_PER_NODE="2", SLURM_NNODES="1")
        plugins = [SLURMEnvironment()]
    run = trainer(strategy=GuardedDDP() if guarded else DDPStrategy(), plugins=plugins, num_sanity_val_steps=0)
    run.fit(Scripted(**{hook: signalled}), loader(), loader())
    return run.global_step


@pytest.mark.parametrize("hook", ["training_step", "validation_step"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_as_on_stock(number, hook, tmp_path):
    endings = []
    for guarded in (False, True):
        folder = tmp_path / str(guarded)
        folder.mkdir()
        (folder / "scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
        (folder / "scontrol").chmod(0o755)
        env = {"SIGNAL": str(int(number)), "PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
        outcome = run_ranks(fit, guarded, hook, env=env, folder=folder)
        files = sorted(path.name for path in folder.iterdir() if path.is_file())
        endings.append((outcome.codes, outcome.errors, outcome.returned, files))
        assert outcome.incident is None
        assert "ddp-guard:" not in outcome.output

    assert endings[1] == endings[0]
    assert ("requeued" in endings[1][3]) == (number == signal.SIGUSR1)
    assert bool(endings[1][1]) == (number != signal.SIGUSR1)
