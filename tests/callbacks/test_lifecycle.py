"""Options are checked at once, and nothing of the callback stays behind or gets in the way of copying."""

import copy
import pickle
import runpy
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import BatchSizeFinder
from torchmetrics import SumMetric

from lightning_ddp_guard import GuardWarning, ValSyncCheck
from tests.callbacks.scripts import Base, Job, alone, fit, numbers, validate
from tests.harness import leaks, run_ranks, trainer

job, slow_job = Job(ranks=2), Job(ranks=2)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"padding": "dorp"}, ValueError, "Did you mean 'drop'. Valid: auto, keep, drop"),
        ({"ignore": ["uneven"]}, ValueError, "Valid: uneven-batches, keys-differ"),
        ({"strict": "maybe"}, ValueError, "strict"),
        ({"repiar": False}, TypeError, "Did you mean 'repair'. Valid: repair, padding, strict, ignore"),
    ],
)
def test_a_bad_option_lists_the_valid_ones(options, error, words):
    with pytest.raises(error, match=words):
        ValSyncCheck(**options)


def test_one_code_may_be_given_as_text():
    run = validate(Base(), numbers(7, drop_last=True), check=ValSyncCheck(ignore="dropped-samples"), **alone())
    assert (run.warnings, run.report["findings"]) == ([], [])


class Copier(Callback):
    def on_fit_start(self, run, module):
        self.copies = len(pickle.dumps(run.callbacks)) > 0

    def on_validation_batch_end(self, run, module, *_):
        pickle.loads(pickle.dumps((run.callbacks, module, run.val_dataloaders)))
        copy.deepcopy(module)
        module.kept = not any(callable(value) for part in (run, run.fit_loop) for value in vars(part).values())


@job
def copied():
    return fit(Base(), numbers(7), callbacks=[Copier()])


def test_callback_model_and_loader_can_be_copied_during_a_pass():
    assert [(run.metrics, run.kept) for run in job["copied"]] == [({"mean": 3, "seen": 7}, True)] * 2


@slow_job
def compiled():
    class Model(Base):
        def __init__(self):
            super().__init__()
            self.total = SumMetric()

        def validation_step(self, batch):
            self.total.update(batch)
            self.log("total", self.total)
            self.log("mean", batch.mean(), sync_dist=True)

    return fit(torch.compile(Model(), backend="eager"), numbers(7)).metrics


@pytest.mark.slow
def test_a_compiled_model_is_repaired_too():
    assert slow_job["compiled"] == [{"total": 21, "mean": 3}] * 2


@job
def after_an_error():
    def failing_in(hook):
        def fail(*_, **__):
            raise KeyError(hook)

        run = trainer(callbacks=[ValSyncCheck()], num_nodes=1)
        with pytest.raises(KeyError):
            run.fit(type("Model", (Base,), {hook: fail})(), numbers(4), numbers(7))
        return leaks(), "_run_stage" in vars(run)

    hooks = ("on_fit_start", "on_validation_batch_start", "on_validation_epoch_end", "on_train_epoch_end")
    return [failing_in(hook) for hook in hooks], validate(Base(), numbers(7)).metrics


def test_an_error_leaves_no_patch_and_the_next_call_works():
    assert job["after_an_error"] == [([([], False)] * 4, {"mean": 3, "seen": 7})] * 2


@job
def one_trainer_many_calls():
    class Model(Base):
        def test_step(self, batch):
            self.log("x", batch.mean(), on_step=True, sync_dist=True)

        def predict_step(self, batch):
            return batch

    run, model = trainer(callbacks=[ValSyncCheck(), ValSyncCheck()], num_nodes=1), Model()
    run.fit(model, numbers(4), numbers(7))
    tests = [run.test(model, numbers(size), verbose=False)[0]["x_epoch"] for size in (5, 7)]
    stage = run.callbacks[0].report["stage"]
    run.callbacks = []
    return tests, stage, run.test(model, numbers(7), verbose=False)[0]["x_epoch"], len(run.predict(model, numbers(4)))


def test_one_trainer_serves_many_calls_with_the_callback_and_without():
    assert job["one_trainer_many_calls"] == [([2, 3], "test", 21 / 8, 1)] * 2


@job
def other_tree():
    import pytorch_lightning as pl

    from lightning_ddp_guard.integrations.pytorch_lightning import GuardedDDP

    class Model(pl.LightningModule):
        def validation_step(self, batch):
            self.log("mean", batch.mean(), sync_dist=True)

    run = pl.Trainer(accelerator="cpu", devices=2, strategy=GuardedDDP(), callbacks=[ValSyncCheck()], logger=False)
    return run.validate(Model(), numbers(7), verbose=False)


def test_it_fits_pytorch_lightning():
    assert job["other_tree"] == [[{"mean": 3}]] * 2


def test_a_loop_inside_the_loop_is_left_alone(tmp_path):
    class Model(Base):
        batch_size = 2

        def val_dataloader(self):
            return numbers(16, self.batch_size)

    finder = BatchSizeFinder(max_trials=2, steps_per_trial=1)
    run = trainer(callbacks=[finder, ValSyncCheck()], default_root_dir=tmp_path, **alone())
    with pytest.warns(GuardWarning, match="restarted the evaluation loop"):
        run.validate(Model(), verbose=False)
    assert not leaks()


def run_example():
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "gather_predictions.py"), run_name="__main__")
    return torch.distributed.get_world_size()


def test_the_example_gathers_in_dataset_order():
    outcome = run_ranks(run_example, ranks=3)
    assert outcome.values == [3] * 3
    assert "100 predictions, in dataset order: True" in outcome.output
    assert "[ddp-guard:" not in outcome.output


def test_the_report_holds_only_plain_values():
    report = validate(Base(), numbers(7, drop_last=True), **alone()).report
    assert report["findings"] and yaml.safe_load(yaml.safe_dump(report)) == report  # safe_dump refuses subclasses
