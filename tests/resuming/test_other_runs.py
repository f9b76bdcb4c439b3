"""A run takes no other run's work, and does no worse than stock Lightning."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset

from tests.harness import run_ranks
from tests.resuming import scripts
from tests.resuming.scripts import Model, broken_and_resumed, samples

slow = pytest.mark.slow


def first_of(batch):
    return DataLoader(batch).collate_fn([sample[0] for sample in batch])


class HoldsFold(LightningDataModule):
    def setup(self, stage):
        self.train = TensorDataset(samples(int(os.environ["FOLD"])))
        self.unused = TensorDataset(samples(int(os.environ["MASTER_PORT"])))

    def train_dataloader(self):
        return DataLoader(self.train, 2, collate_fn=first_of)


class MakesFold(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(samples(int(os.environ["FOLD"])), 2)


class SeesWeights(Model):
    def on_fit_start(self):
        self.copy = self.weights()


def variant(at, kind, make_model=Model):
    fold = int(os.environ["FOLD"])
    data = {
        "given": {"train_dataloaders": DataLoader(samples(fold), 2)},
        "held": {"datamodule": HoldsFold()},
        "made": {"datamodule": MakesFold()},
        "rate": None,
    }[kind]
    model, _ = scripts.fit(make_model, at, data=data, attributes={"lr": 0.05 / (1 + fold * (kind == "rate"))})
    return model.steps[0], model.weights()


@pytest.mark.parametrize(
    ("kind", "difference"),
    [
        ("made", "the training data (loader.dataset)"),
        pytest.param("rate", "the optimizers' lr", marks=slow),
        pytest.param("given", "the training data (loader.dataset)", marks=slow),
        pytest.param("held", "the training data (train.tensors[0])", marks=slow),
    ],
)
def test_each_fold_or_trial_resumes_its_own_work(kind, difference, tmp_path):
    def start(fold, at=None, folder=tmp_path):
        return run_ranks(variant, at, kind, env={"FOLD": str(fold)}, folder=folder)

    start(0, at=7)
    second = start(1, at=2)
    assert "starting afresh" in second.output and f"has, and differs in {difference}." in second.output
    assert "resuming from" not in second.output
    assert start(1).returned[0] == (2, start(1, folder=None).returned[0][1])
    assert start(0).returned[0][0] == 7
    assert not list(tmp_path.glob("reports/resume")) and not list(tmp_path.glob("reports/*/rescue.ckpt"))


@slow
def test_a_fault_at_the_same_batch_as_another_folds_is_no_repeat(tmp_path):
    run_ranks(variant, 7, "made", env={"FOLD": "0"}, folder=tmp_path)
    second = run_ranks(variant, 7, "made", env={"FOLD": "1"}, folder=tmp_path)
    assert "[rank_failed]" in second.output and "This is a repeat" not in second.output


@slow
def test_the_job_stops_if_a_hook_has_seen_the_other_runs_weights(tmp_path):
    run_ranks(variant, 7, "made", SeesWeights, env={"FOLD": "0"}, folder=tmp_path)
    refused = run_ranks(variant, None, "made", SeesWeights, env={"FOLD": "1"}, folder=tmp_path)
    assert refused.errors == {0: "GuardError", 1: "GuardError"}
    assert "differs in the training data" in refused.output and "SeesWeights.on_fit_start" in refused.output
    assert run_ranks(variant, None, "made", SeesWeights, env={"FOLD": "0"}, folder=tmp_path).returned[0][0] == 7


class Waits(Model):
    def on_train_batch_start(self, *_):
        if self.global_step == 6 and os.environ.get("WAITS"):
            Path("waiting").touch()
            while not Path("go").exists():
                time.sleep(0.05)


def saves_epochs(at, path=None, epochs=3):
    saver = ModelCheckpoint("saved", save_last=True, enable_version_counter=False)
    data = {
        "train_dataloaders": DataLoader(samples(), 2, num_workers=int("WAITS" in os.environ))
    }  # a fork keeps the lease
    options = {"callbacks": [saver], "enable_checkpointing": True, "max_epochs": epochs}
    model, _ = scripts.fit(Waits, at, data=data, path=path, **options)
    return model.steps[:1]


@slow
def test_a_living_runs_checkpoints_are_its_own(tmp_path):
    def second_job(pids):
        while not (tmp_path / "waiting").exists():
            time.sleep(0.05)
        outcomes.append(run_ranks(saves_epochs, None, folder=tmp_path))
        outcomes.append(list(tmp_path.glob("reports/resume/*/*.json")))
        (tmp_path / "go").touch()

    outcomes = []
    assert run_ranks(saves_epochs, None, env={"WAITS": "1"}, folder=tmp_path, meanwhile=second_job).codes == [0, 0]
    assert outcomes[0].returned[0] == [0]
    assert "another run of this job is still going on" in outcomes[0].output
    assert len(outcomes[1]) == 1  # the second job has removed its own entry alone


@slow
def test_last_is_honoured_after_a_finish_and_without_the_index(tmp_path):
    run_ranks(saves_epochs, None, "last", 1, folder=tmp_path)
    assert "last.ckpt as Lightning would" in run_ranks(saves_epochs, 10, "last", folder=tmp_path).output
    shutil.copytree(tmp_path / "saved", tmp_path / "pod" / "saved")
    assert run_ranks(saves_epochs, None, "last", folder=tmp_path / "pod").returned[0] == [8]
    assert run_ranks(saves_epochs, None, "last", folder=tmp_path).returned[0] == [10]  # the rescue is further


@slow
def test_an_index_that_cannot_be_read_stops_the_job(tmp_path):
    run_ranks(saves_epochs, 6, folder=tmp_path)
    for entry in tmp_path.glob("reports/resume/*/*.json"):
        entry.write_text("")
    outcome = run_ranks(saves_epochs, None, folder=tmp_path)
    assert outcome.errors == {0: "GuardError", 1: "GuardError"}
    assert "checkpoint index cannot be read" in outcome.output and "afresh" not in outcome.output


@slow
def test_a_rescue_goes_once_a_later_checkpoint_is_sound(tmp_path):
    def rescued_steps():
        return [torch.load(path)["global_step"] for path in tmp_path.glob("reports/*/rescue.ckpt")]

    for at in (2, 3):
        run_ranks(saves_epochs, at, folder=tmp_path)
        assert rescued_steps() == [at]
    run_ranks(saves_epochs, 5, env={"DDP_GUARD_RESCUE": "0"}, folder=tmp_path)
    assert rescued_steps() == []
    assert len(list(tmp_path.glob("saved/*"))) == 2


def turns_nan(at):
    class Spoilt(Model):
        def training_step(self, *args):
            return super().training_step(*args) * (float("nan") if at and self.global_step == 136 else 1)

    savers = [ModelCheckpoint("epochs", save_top_k=-1), ModelCheckpoint("latest", every_n_train_steps=1)]
    data = {"train_dataloaders": DataLoader(samples().repeat(9, 1)[: 2 * 70], 1)}
    options = {"callbacks": savers, "enable_checkpointing": True, "max_epochs": 2, "limit_val_batches": 0}
    return scripts.fit(Spoilt, at, data=data, **options)[0].steps[0]


@slow
def test_a_sound_checkpoint_stays_listed_however_many_follow_it(tmp_path):
    assert broken_and_resumed(turns_nan, tmp_path, 138).returned[0] == 70


def fits_and_tests(at, ending):
    class Tested(Model):
        def test_step(self, batch):
            if ending == "test" and at and self.global_rank == 1:
                raise ValueError("a passing fault")

        def on_train_end(self):
            self.net[0].weight.data += 1

    model, run = scripts.fit(Tested, **{"max_steps": 6} if ending == "exit" else {})
    run.test(model, DataLoader(samples(), 8))
    if at:
        sys.exit(1)
    return model.steps, model.weights()


@pytest.mark.parametrize("ending", ["test", pytest.param("exit", marks=slow)])
def test_a_fault_after_fit_trains_nothing_again(ending, tmp_path):
    steps, weights = broken_and_resumed(fits_and_tests, tmp_path, 1, ending).returned[0]
    again = run_ranks(fits_and_tests, None, ending, folder=tmp_path).returned[0]
    assert (steps, again[0][0], weights) == ([], 0, again[1])
