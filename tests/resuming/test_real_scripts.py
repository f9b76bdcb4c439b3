"""What scripts and Lightning's own callbacks keep beside the weights is that of the unbroken run."""

import collections
import csv
import os
import re
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import LearningRateFinder, LearningRateMonitor, ModelCheckpoint, ModelPruning
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torchmetrics import CatMetric, ConfusionMatrix, MeanMetric

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck, ValSyncCheck
from tests.harness import run_ranks, trainer
from tests.resuming import scripts
from tests.resuming.scripts import Model, broken_and_resumed, samples

slow = pytest.mark.slow


class Averages(Model):
    def __init__(self):
        super().__init__()
        self.mean, self.all, self.outputs, self.count, self.ends = MeanMetric(), CatMetric(), [], 0, []

    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("most", loss, on_step=False, on_epoch=True, sync_dist=True, reduce_fx="max")
        self.mean.update(loss)
        self.all.update(loss)
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.outputs.append({"loss": loss, "batch": batch.numpy(), "first": np.float32(index)})
        self.count += 1
        return loss

    def validation_step(self, batch):
        if (self.global_rank, self.global_step, self.at) == (1, 8, "validation"):
            raise ValueError("a passing fault")
        super().validation_step(batch)

    def on_train_epoch_end(self):
        self.log("stacked", torch.stack([each["loss"] for each in self.outputs]).sum(), sync_dist=True)
        self.log("arrays", float(sum(each["batch"].sum() + each["first"] for each in self.outputs)), sync_dist=True)
        self.log("all", self.all.compute().sum(), sync_dist=True)
        self.log("any", float(1 / self.count > 0), sync_dist=True)
        self.outputs.clear()
        self.all.reset()
        self.count = 0


def logs(at, version, checks):
    """Every start has a new folder, unless the logger has a version."""
    root, best = "." if version is not None else f"start{os.getppid()}-{at}", {"monitor": "val_loss"}
    callbacks = [ModelCheckpoint(**best), LearningRateMonitor("epoch"), *[ValSyncCheck(), TrainSyncCheck()] * checks]
    os.environ.pop("DDP_GUARD_REPORT_DIR")
    os.environ["DDP_GUARD_LAUNCH"] = "one"
    options = {"default_root_dir": root, "enable_checkpointing": True, "log_every_n_steps": 1, "max_epochs": 4}
    _, run = scripts.fit(Averages, at, callbacks=callbacks, logger=CSVLogger(root, version=version), **options)
    folder, best = run.log_dir, run.checkpoint_callback
    if run.is_global_zero:
        with open(Path(folder, "metrics.csv")) as file:
            return list(csv.DictReader(file)), Path(best.best_model_path).name, os.path.exists(best.best_model_path)
    return None


@pytest.mark.parametrize(
    ("at", "version", "checks"),
    [
        (10, None, True),
        pytest.param(10, 0, False, marks=slow),
        pytest.param("validation", None, False, marks=slow),
        pytest.param("validation", 0, True, marks=slow),
    ],
)
def test_the_rows_the_averages_and_the_best_checkpoint_are_the_unbroken_runs(at, version, checks, tmp_path):
    resumed = broken_and_resumed(logs, tmp_path, at, version, checks)
    assert "resuming from" in resumed.output and "may differ" not in resumed.output
    assert resumed.returned[0] == run_ranks(logs, None, version, checks).returned[0]
    assert resumed.returned[0][1:] == ("epoch=1-step=8.ckpt", True)
    assert not list(tmp_path.glob("state/*/*"))


class ChangesAtEpochStart(Model):
    def __init__(self):
        super().__init__()
        self.register_buffer("temperature", torch.ones(()))
        self.scale = 1.0

    def on_train_epoch_start(self):
        self.temperature, self.scale = self.temperature / 2, self.scale / 3
        self.net[0].weight.data *= 0.9
        self.optimizers().param_groups[0]["weight_decay"] += 0.1

    def training_step(self, *args):
        return super().training_step(*args) + self.net[0].bias.sum() * self.temperature * self.scale

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = self.scale

    def on_load_checkpoint(self, checkpoint):
        self.scale = checkpoint["scale"]


class HasObjects(Model):
    def __init__(self, folder=Path("data"), loss=torch.nn.L1Loss(), activation=torch.nn.functional.gelu):  # noqa: B008
        super().__init__()
        self.save_hyperparameters()
        self.hparams.cache = collections.defaultdict(list, key=[Path("a")])


def weights_of(at, kind):
    make_model, callbacks = {"epoch start": ChangesAtEpochStart, "hyperparameters": HasObjects}.get(kind, Model), []
    if kind == "search":
        callbacks = [LearningRateFinder(num_training_steps=25, max_lr=0.1, early_stop_threshold=None)]
    if kind.endswith("pruning"):
        callbacks = [ModelPruning("l1_unstructured", amount=0.2, make_pruning_permanent=kind == "pruning")]
    model, run = scripts.fit(
        make_model,
        at and (30 if kind == "search" else at),
        callbacks=callbacks,
        max_epochs=9 if kind == "search" else 3,
        limit_val_batches=0,
    )
    found = callbacks[0].optimal_lr.suggestion() if kind == "search" else None
    return model.weights(), run.global_step, model.lr, found


@slow
@pytest.mark.parametrize("kind", ["epoch start", "hyperparameters", "search", "pruning", "lasting pruning"])
def test_the_weights_are_the_unbroken_runs(kind, tmp_path):
    resumed = broken_and_resumed(weights_of, tmp_path, 6, kind)
    assert "resuming from" in resumed.output and "may differ" not in resumed.output
    unbroken, got = run_ranks(weights_of, None, kind).values[0], resumed.returned[0]
    assert got == unbroken


class Spy(Callback):
    def state_dict(self):
        return {"function": os.path.join}


def has_code_in_a_state(at):
    scripts.fit(HasObjects, at, callbacks=[Spy()])


@slow
def test_a_stand_in_never_reaches_the_run(tmp_path):
    run_ranks(has_code_in_a_state, 2, folder=tmp_path)
    outcome = run_ranks(has_code_in_a_state, None, folder=tmp_path)
    assert outcome.errors[0] == "UnpicklingError"
    assert "holds a posixpath.join" in outcome.output and "weights_only=False" in outcome.output


def exports(epoch, prunes):
    class Exports(Model):
        def on_train_epoch_end(self):
            if (self.global_rank, self.current_epoch) == (0, epoch):
                raise RuntimeError("no such folder")

    scripts.fit(Exports, callbacks=[ModelPruning("l1_unstructured")] * prunes)


@slow
@pytest.mark.parametrize("epoch", [1, 2])
def test_an_error_at_an_epochs_end_comes_again(epoch, tmp_path):
    for _ in range(2):
        outcome = run_ranks(exports, epoch, False, folder=tmp_path)
        assert outcome.errors[0] == "RuntimeError", outcome.output
    assert f"(epoch {epoch}, step {4 * epoch + 4})" in outcome.output


@slow
def test_weights_that_an_unfinished_hook_has_changed_are_not_rescued(tmp_path):
    rescue = run_ranks(exports, 1, True).incident["rescue"]
    assert rescue == "No rescue checkpoint: a hook has changed the weights, and a resumed run would call it again."


class StartsLater(DistributedSampler):
    start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        yield from list(super().__iter__())[start:]


class LateStream(IterableDataset):
    start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        yield from samples()[torch.distributed.get_rank() :: 2][start:]

    def __len__(self):
        return 8


class KeepsPlace(LightningDataModule):
    done = 0

    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def train_dataloader(self):
        source = LateStream() if "stream" in self.kind else StartsLater(samples())
        source.start = 2 * self.done * ("moves" in self.kind)
        return DataLoader(source, 2) if "stream" in self.kind else DataLoader(samples(), 2, sampler=source)

    def state_dict(self):
        return {"done": self.trainer.global_step % 4}

    def load_state_dict(self, state):
        self.done = state["done"]


def keeps_its_place(at, kind):
    model, _ = scripts.fit(
        Model, at, data={"datamodule": KeepsPlace(kind)}, attributes={"kill": True}, limit_val_batches=0
    )
    return model.weights()


@slow
@pytest.mark.parametrize("kind", ["sampler moves", "stream moves", "sampler stays", "stream stays"])
def test_the_data_is_moved_on_once_whether_or_not_the_script_does_it(kind, tmp_path):
    resumed = broken_and_resumed(keeps_its_place, tmp_path, 6, kind)
    assert resumed.returned[0] == run_ranks(keeps_its_place, None, kind).values[0]
    assert ("which the script restores by itself" in resumed.output) == ("moves" in kind)


def under_cli(at, epochs=1):
    from lightning.pytorch.cli import LightningCLI

    sys.argv[1:] = []
    strategy = {"class_path": "lightning_ddp_guard.GuardedDDP", "init_args": {"resume": True}}
    options = {"accelerator": "cpu", "devices": 2, "max_epochs": epochs, "logger": False, "strategy": strategy}
    cli = LightningCLI(Model, args={"seed_everything": 0, "trainer": options}, run=False)
    cli.model.at = at
    cli.trainer.fit(cli.model, DataLoader(samples(), 2))
    return cli.model.steps


@slow
def test_lightning_cli_may_write_its_config_again_only_if_it_is_the_unfinished_jobs(tmp_path):
    run_ranks(under_cli, 2, folder=tmp_path)
    assert "expected" in run_ranks(under_cli, None, 2, folder=tmp_path).output
    assert run_ranks(under_cli, None, folder=tmp_path).returned[0] == [2, 3]


def plain_checkpoints(resume, steps, workers):
    class Remembers(Model):
        def training_step(self, batch, index):
            seen.append(batch.flatten().tolist())
            return super().training_step(batch, index)

    seen, loader, saver = [], DataLoader(samples(), 2, shuffle=True, num_workers=workers), ModelCheckpoint("saved")
    trainer(max_epochs=2).fit(Remembers(), loader)
    unbroken, saver = seen[:], ModelCheckpoint("saved", every_n_train_steps=steps if steps % 4 else None)
    trainer(max_steps=steps, callbacks=[saver], enable_checkpointing=True).fit(Model(), loader)
    seen.clear()
    run = trainer(strategy=GuardedDDP(resume=resume), max_epochs=2, callbacks=[TrainSyncCheck()])
    run.fit(Remembers(), loader, ckpt_path=saver.best_model_path)
    return seen == unbroken[steps:]


@slow
@pytest.mark.parametrize(("resume", "steps", "workers"), [(True, 4, 1), (True, 3, 0), (False, 3, 0), (False, 4, 0)])
def test_after_a_plain_checkpoint_the_data_goes_on_or_a_finding_says_how(resume, steps, workers):
    outcome = run_ranks(plain_checkpoints, resume, steps, workers)
    is_exact = resume or steps == 4
    assert outcome.values == [is_exact] * 2
    assert bool(re.search(r"duplicate-samples\] epoch 0 resumes at batch 3.*resume=True", outcome.output)) != is_exact


def keeps_tensors_for_a_step():
    class Keeps(Model):
        def __init__(self):
            super().__init__()
            self.hidden, self.features, self.scores, self.large = (
                torch.zeros(9),
                [],
                [],
                ConfusionMatrix("multiclass", num_classes=400),
            )

        def training_step(self, batch, index):
            alive.append(sum(each() is not None for each in made))
            self.hidden, self.features = torch.ones(9), [torch.ones(9)] * index
            self.large.update(torch.zeros(1).long(), torch.zeros(1).long())
            made[:] = [each for each in made if each() is not None] + [
                weakref.ref(each) for each in (self.hidden, *self.features[:1])
            ]
            return super().training_step(batch, index)

        def validation_step(self, batch):
            self.scores.append(torch.ones(9))
            made.append(weakref.ref(self.scores[-1]))

        def on_validation_epoch_end(self):
            self.scores = []

        def on_train_epoch_end(self):
            pass

    made, alive = [], []
    scripts.fit(Keeps, val_check_interval=2)
    return max(alive)


@slow
def test_a_resume_point_keeps_no_tensor_alive_that_the_script_has_replaced():
    assert run_ranks(keeps_tensors_for_a_step).values == [2, 2]


def cannot_save():
    class Unsaved(Model):
        def on_save_checkpoint(self, checkpoint):
            if self.global_rank == 1:
                raise OSError("no space left")

    return len(scripts.fit(Unsaved)[0].steps)


@slow
def test_a_job_ends_well_though_its_last_step_cannot_be_saved():
    outcome = run_ranks(cannot_save)
    assert outcome.values == [12, 12]
    assert outcome.output.count("a restart would train again what no checkpoint holds: no space left.") == 1
