"""Under resume=True, a SIGTERM to any rank makes all ranks save at one step and exit with 143."""

import os
import random
import signal
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.utils.data import DataLoader

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck, ValSyncCheck
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.resuming.preemption import were_all_parked
from tests import sharded
from tests.harness import run_command, run_ranks, trainer
from tests.models import loader
from tests.resuming import scripts
from tests.resuming.scripts import Model, samples

slow = pytest.mark.slow


@pytest.mark.parametrize("seed", range(50))
def test_ranks_that_park_and_go_on_at_random_all_agree_whether_they_met(seed):
    rng, letters, parked, have_met = random.Random(seed), "", set(), False
    for rank in (rng.randrange(3) for _ in range(12)):
        letters += "G" if rank in parked else rng.choice("FA")
        parked ^= {rank}
        have_met |= len(parked) == 3
        assert were_all_parked(letters, 3) == have_met


def preempt(module, ranks):
    """It returns once this rank has heard, since a job this small would otherwise be over before the news came."""
    torch.distributed.barrier()
    if module.global_rank in ranks:
        os.kill(os.getpid(), signal.SIGTERM)
    while not Guard.running.is_preempted():
        os.sched_yield()


def fit(place, ranks=(), checks=False, workers=0):
    class Preempted(Model):
        def training_step(self, batch, index):
            if place == ("train", self.global_step):
                preempt(self, ranks)
                for worker in getattr(self.trainer.fit_loop._combined_loader._iterator.iterators[0], "_workers", ()):
                    os.system(f"kill {worker.pid}")  # as a launcher does: they ignore their parent's
            return super().training_step(batch, index) * torch.rand(())

        def validation_step(self, batch, index):
            if place == ("validation", self.global_step) and index == 1:
                preempt(self, ranks)
            Path("validated").write_text(str(index))

    train = DataLoader(samples(), 2, shuffle=True, num_workers=workers)
    data = {"train_dataloaders": train, "val_dataloaders": DataLoader(samples()[:15], 1)}
    model, _ = scripts.fit(Preempted, data=data, callbacks=[ValSyncCheck(), TrainSyncCheck()] * checks)
    return model.weights(), model.steps


@pytest.fixture(scope="module")
def unbroken():
    return run_ranks(fit, None).values[0][0]


def assert_preempted(outcome, step):
    assert outcome.errors == dict.fromkeys(range(len(outcome.codes)), "SIGTERMException"), outcome.output
    assert outcome.incident is None
    (event,) = [event for event in outcome.events if event["event"] == "preempted"]
    assert event["step"] == step and event["checkpoint"].endswith("rescue.ckpt"), outcome.output


@pytest.mark.parametrize(
    ("place", "ranks", "options", "nodes", "step"),
    [
        (("train", 5), [1], {}, 1, 6),
        pytest.param(("train", 5), [0], {"checks": True}, 2, 6, marks=slow),
        pytest.param(("train", 5), [0, 1], {"workers": 1}, 1, 6, marks=slow),
        pytest.param(("train", 7), [1], {}, 2, 8, marks=slow),
        pytest.param(("train", 11), [0, 1], {"checks": True}, 1, 12, marks=slow),
        pytest.param(("validation", 8), [1], {}, 1, 8, marks=slow),
        pytest.param(("validation", 8), [0], {"checks": True}, 1, 8, marks=slow),
    ],
)
def test_no_step_is_lost_and_none_is_repeated(place, ranks, options, nodes, step, unbroken, tmp_path):
    arguments = options.get("checks", False), options.get("workers", 0)
    assert_preempted(run_ranks(fit, place, ranks, *arguments, nodes=nodes, folder=tmp_path), step)
    if place[0] == "validation":
        assert (tmp_path / "validated").read_text() == "1"
    resumed = run_ranks(fit, None, (), *arguments, nodes=nodes, folder=tmp_path)
    assert resumed.returned[0][1] == list(range(step, 12)), resumed.output
    assert resumed.returned[0][0] == unbroken


def sharded_fit(kind, stage):
    def script(module, now, index):
        if (module.current_epoch, now, index) == (1, stage, 1):
            preempt(module, [1])

    model, checks = sharded.Blocks(script), [ValSyncCheck()]
    run = trainer(strategy=sharded.strategy(kind, resume=True), max_epochs=3, callbacks=checks, num_sanity_val_steps=0)
    run.fit(model, loader(16, shuffle=True), loader(16))
    return run.global_step, model.losses[-2:]


@pytest.mark.parametrize("stage", ["train", "validation"])
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("fsdp2", marks=slow),
        pytest.param("fsdp1", marks=slow),
        pytest.param("zero3", marks=sharded.deepspeed),
    ],
)
def test_a_sharded_model_is_saved_too(kind, stage, tmp_path):
    unbroken = run_ranks(sharded_fit, kind, None).values
    epoch = unbroken[0][0] // 3
    assert_preempted(run_ranks(sharded_fit, kind, stage, folder=tmp_path), epoch + (2 if stage == "train" else epoch))
    resumed = run_ranks(sharded_fit, kind, None, folder=tmp_path)
    assert "rescue.ckpt (epoch 1" in resumed.output
    assert [resumed.returned.get(rank) for rank in (0, 1)] == unbroken, resumed.output


def is_killed_while_saving(at):
    class Killed(Model):
        def training_step(self, batch, index):
            if self.global_step == at:
                preempt(self, [0])
                if at == 6:
                    torch.save = dies_halfway
            return super().training_step(batch, index)

    def dies_halfway(state, file, save=torch.save):
        save(state, file)
        if "state_dict" in state:
            os.killpg(0, signal.SIGKILL)

    return scripts.fit(Killed)[0].steps[0]


@slow
def test_a_kill_in_the_middle_of_the_save_leaves_the_earlier_checkpoint(tmp_path):
    run_ranks(is_killed_while_saving, 2, folder=tmp_path)
    assert run_ranks(is_killed_while_saving, 6, env={"DDP_GUARD_RESCUE": "0"}, folder=tmp_path).codes[0] == -9
    assert run_ranks(is_killed_while_saving, None, folder=tmp_path).returned[0] == 3


def requeued(number):
    rank = os.environ["RANK"]
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", SLURM_NTASKS="2", SLURM_JOB_ID="7")
    os.environ.update(SLURM_NTASKS_PER_NODE="2", SLURM_NNODES="1")

    class Signalled(Model):
        def on_train_batch_start(self, *_):
            if number and self.global_step == 5:
                os.kill(os.getpid(), number)
                torch.distributed.barrier()
                os._exit(1)  # as SLURM ends a job that it requeues

    return scripts.fit(Signalled, plugins=[SLURMEnvironment()])[0].steps[0]


@slow
def test_lightnings_requeue_still_saves_and_asks_slurm(tmp_path):
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    (tmp_path / "scontrol").chmod(0o755)
    run_ranks(requeued, signal.SIGUSR1, env={"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}, folder=tmp_path)
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert run_ranks(requeued, None, folder=tmp_path).returned[0] == 5


class Launched(Model):
    def training_step(self, batch, index):
        if self.global_step == 5:
            preempt(self, [1])
        return super().training_step(batch, index)


@slow
@pytest.mark.sampled
@pytest.mark.parametrize("method", ["popen", "fork", "spawn"])
def test_the_script_exits_with_143_under_lightnings_launchers(method, tmp_path):
    for status in (143, 0):
        outcome = run_command([sys.executable, "-m", __name__, method], tmp_path)
        assert outcome.codes == [status], outcome.output
    assert "rescue.ckpt (epoch 1, step 6)" in outcome.output
    assert not list(tmp_path.glob("reports/resume"))


if __name__ == "__main__":
    scripts.fit(Launched, strategy=GuardedDDP(resume=True, start_method=sys.argv[1]), devices=2)
