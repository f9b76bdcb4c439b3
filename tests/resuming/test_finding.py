"""A restarted job finds its own unfinished run, on real ranks."""

import os
import shutil
import signal

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

from lightning_ddp_guard import GuardedDDP
from tests import sharded
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader
from tests.resuming import jobs
from tests.resuming.jobs import Fault

pytestmark = pytest.mark.slow
FAULT = Fault("raise", "batch start", batch=4)


@pytest.fixture
def broken(tmp_path):
    """A folder with the rescue of step 4, and Lightning's checkpoint of step 3."""
    run_ranks(jobs.fit, FAULT, folder=tmp_path)
    return tmp_path


def test_another_job_starts_afresh_and_so_does_this_one_once_it_has_finished(broken):
    other = run_ranks(jobs.call, {"lr": 0.01}, None, "last", folder=broken).output
    assert "starting afresh: this job has no unfinished run. Another job" in other
    assert "differs in the model's lr" in other
    assert "rescue.ckpt (epoch 1, step 4)" in run_ranks(jobs.fit, None, "last", folder=broken).output
    assert "starting afresh: this job has no unfinished run.\n" in run_ranks(jobs.fit, folder=broken).output


def test_a_truncated_rescue_is_passed_over(broken):
    (rescue,) = broken.glob("reports/*/rescue.ckpt")
    os.truncate(rescue, rescue.stat().st_size // 2)
    outcome = run_ranks(jobs.fit, folder=broken)
    assert outcome.output.count("rescue.ckpt is truncated or damaged") == 1
    assert outcome.output.count("resuming from checkpoints/epoch=0-step=3.ckpt") == 1
    (resumed,) = [event for event in outcome.events if event["event"] == "resumed"]
    assert resumed["checkpoint"] == str(broken / "checkpoints" / "epoch=0-step=3.ckpt")


def with_stock(path):
    torch.load(path, weights_only=True)
    model = jobs.Net()
    model.scale = 1
    run = trainer(strategy=DDPStrategy(), max_steps=5, max_epochs=-1, limit_val_batches=0)
    model.configure_optimizers = lambda: torch.optim.Adam(model.parameters())
    run.fit(model, torch.utils.data.DataLoader(jobs.Samples(28, False), 2), ckpt_path=path)
    return run.global_step


def test_an_explicit_path_wins_and_stock_lightning_loads_the_checkpoints(broken):
    assert run_ranks(with_stock, *broken.glob("reports/*/rescue.ckpt")).values == [5, 5]
    outcome = run_ranks(jobs.fit, None, "checkpoints/epoch=0-step=3.ckpt", folder=broken)
    assert "ddp-guard: " not in outcome.output
    assert outcome.returned[0][1] == 2 * jobs.BATCHES * 2


def test_a_fault_that_comes_back_at_the_same_batch_is_a_repeat(broken):
    (first,) = (path.parent.name for path in broken.glob("reports/*/incident.json"))
    assert f"This is a repeat: the run {first}" in run_ranks(jobs.fit, FAULT, folder=broken).output
    later = run_ranks(jobs.fit, FAULT._replace(batch=5), folder=broken).output
    assert "raised ValueError" in later
    assert "repeat" not in later


def on_own_disks(fault):
    """Each node's paths lead to a disk of its own."""
    os.makedirs(disk := f"disk{os.environ['NODE_RANK']}", exist_ok=True)
    os.chdir(disk)
    os.environ["DDP_GUARD_REPORT_DIR"] = "/proc/self/cwd/reports"
    jobs.call({"enable_checkpointing": True, "every": 999}, fault)


def test_a_checkpoint_that_only_one_node_can_see_is_reported_before_training(tmp_path):
    run_ranks(on_own_disks, FAULT, nodes=2, folder=tmp_path)
    outcome = run_ranks(on_own_disks, None, nodes=2, folder=tmp_path)
    assert "only some nodes can see this job's checkpoint   [startup]" in outcome.output
    assert "rescue.ckpt, of step 4, is not whole on the node of rank 1" in " ".join(outcome.output.split())
    assert outcome.errors == {0: "GuardError", 1: "GuardError"}


def plain(resume, fault, path=None):
    def step(module, batch, index):
        if fault and (module.global_rank, module.current_epoch, index) == (1, 1, 3):
            raise ValueError

    model, saving = Scripted(training_step=step), ModelCheckpoint("checkpoints", save_last=True)
    run = trainer(strategy=GuardedDDP(resume=resume), max_epochs=3, callbacks=[saving], enable_checkpointing=True)
    run.accumulate_grad_batches = 2
    run.fit(model, loader(12, shuffle=True), ckpt_path=path)
    return model.weights()


def test_checkpoints_from_before_resume_was_set_are_not_lost(tmp_path):
    run_ranks(plain, False, True, folder=tmp_path)
    shutil.copytree(tmp_path, copy := tmp_path / "copy", ignore=shutil.ignore_patterns("copy"))
    assert "rescue.ckpt was saved without resume=True" in run_ranks(plain, True, False, folder=copy).output
    unbroken = run_ranks(plain, False, False).values
    by_name = run_ranks(plain, True, False, "last", folder=tmp_path)
    assert "last.ckpt as Lightning would" in by_name.output
    assert by_name.returned[0] == unbroken[0]
    assert run_ranks(plain, True, False, *tmp_path.glob("reports/*/rescue.ckpt")).values == unbroken


def sharded_fit(kind, fault):
    def script(module, stage, index):
        place = (1, "validation", 1) if fault == "validation" else (1, "train", 3)
        if fault is None or (module.global_rank, module.current_epoch, stage, index) != (1, *place):
            return
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault != "backward":
            raise ValueError
        module.blocks[0][1].register_full_backward_hook(lambda *_: 1 / 0)  # its peer is then blocked in a collective

    model, saving = sharded.Blocks(script), ModelCheckpoint("checkpoints", every_n_train_steps=3)
    options = {"max_epochs": 3, "enable_checkpointing": True, "callbacks": [saving], "num_sanity_val_steps": 0}
    run = trainer(strategy=sharded.strategy(kind, resume=True), **options)
    run.fit(model, loader(8, shuffle=True), loader(4))
    return run.global_step, model.losses[-2:]


@pytest.mark.parametrize(
    ("kind", "fault", "path"),
    [
        ("fsdp2", "validation", "rescue.ckpt"),
        ("fsdp2", "train", "rescue.ckpt"),
        ("fsdp1", "validation", "rescue.ckpt"),
        ("fsdp1", "train", "rescue.ckpt"),
        ("fsdp1", "backward", "rescue.ckpt"),
        ("fsdp2", "kill", "epoch=1-step=6.ckpt"),
        pytest.param("zero3", "kill", "epoch=1-step=6.ckpt", marks=sharded.deepspeed),
        *(pytest.param(f"zero{stage}", "backward", "rescue.ckpt", marks=sharded.deepspeed) for stage in (1, 2, 3)),
    ],
)
def test_a_sharded_strategy_resumes_by_itself(kind, fault, path, tmp_path):
    run_ranks(sharded_fit, kind, fault, folder=tmp_path)
    outcome = run_ranks(sharded_fit, kind, None, folder=tmp_path)
    assert f"{path} (epoch 1" in outcome.output, outcome.output
    assert [outcome.returned.get(rank) for rank in (0, 1)] == run_ranks(sharded_fit, kind, None).values, outcome.output


def saves_alone():
    def save_checkpoint(run):
        """Unlike the Trainer's method of this name, it ends in no barrier."""
        run._checkpoint_connector.dump_checkpoint(False)

    def in_a_handler(module, batch, index):
        signal.signal(signal.SIGUSR2, lambda number, frame: module.trainer.save_checkpoint("signalled.ckpt"))
        if index == 2:
            signal.raise_signal(signal.SIGUSR2)
        if index == 3 and module.global_rank == 0:
            save_checkpoint(module.trainer)

    trainer(strategy=GuardedDDP(resume=True)).fit(Scripted(training_step=in_a_handler), loader())
    return list(torch.load("signalled.ckpt", weights_only=True)["ddp_guard"]["ranks"])


def test_the_ranks_exchange_nothing_where_only_some_may_be_saving():
    assert run_ranks(saves_alone).values == [[0], [0]]
