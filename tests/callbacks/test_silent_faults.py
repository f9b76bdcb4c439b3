"""Faults that stock Lightning passes in silence, each beside healthy twins that must stay quiet."""

import copy
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset
from torchmetrics import CatMetric, SumMetric
from torchmetrics.regression import MeanSquaredError

from lightning_ddp_guard import GuardWarning, TrainSyncCheck, ValSyncCheck, gather_all
from lightning_ddp_guard.compat.torch.devices import collectives_since
from lightning_ddp_guard.evaluation.settings import TrainingSettings, settings_differ
from lightning_ddp_guard.evaluation.texts import ungathered_text
from tests.callbacks.scripts import Base, Job, fit, numbers, rank, validate
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader, marked_line

job, slow = Job(ranks=2), pytest.mark.slow


def codes_of(runs):
    return {name: run.codes for name, run in runs.items() if run.codes}


# Predictions


class Writer(BasePredictionWriter):
    def write_on_batch_end(self, *_):
        pass


def predict(model=None, callbacks=(), then=lambda predictions: None, options=None, **arguments):
    """What is said by the next Trainer call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GuardWarning)
        run = trainer(callbacks=[*callbacks, ValSyncCheck()], **options or {})
        then(run.predict(model or Scripted(), loader(5), **arguments))  # here
        run.validate(Base(), numbers(4), verbose=False)
    return [str(each.message) for each in caught if "predict" in str(each.message) and each.category is GuardWarning]


@job
def predictions():
    return {
        "kept apart": predict(then=lambda _: dist.barrier()),
        "gather_all": predict(then=gather_all),
        "gathered by torch": predict(then=lambda mine: dist.all_gather_object([0, 0], mine)),
        "gathered in the step": predict(Scripted(predict_step=lambda model, _, n: n or model.all_gather(1))),
        "a hook takes them": predict(Scripted(on_predict_epoch_end=lambda _: None)),
        "writer": predict(callbacks=[Writer()]),
        "not returned": predict(return_predictions=False),
        "not split": predict(options={"use_distributed_sampler": False}),
    }, bool(collectives_since(0))


@slow
def test_predictions_that_are_never_gathered_are_reported():
    said, has_recorder = job["predictions"][0]
    assert {name for name in said if said[name]} == {"kept apart", *["gathered by torch"] * (not has_recorder)}
    (text,) = said["kept apart"]
    assert text.startswith(
        "[ddp-guard:partial-value] trainer.predict() returned on each rank only its own share, 3 of 5"
    )
    assert f"test_silent_faults.py:{marked_line(predict)})\n  Not certain." in text


def predicts_twice():
    for _ in range(2):
        trainer(callbacks=[ValSyncCheck()]).predict(Scripted(), loader(5))


def test_they_are_reported_once_as_the_process_exits():
    outcome = run_ranks(predicts_twice)
    assert outcome.codes == [0, 0]
    assert outcome.output.count("[ddp-guard:partial-value]") == 1
    assert [event["code"] for event in outcome.events] == ["partial-value"]


# Gathers


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (["a"], "a"),
        ({"ids": ("a", "b"), "scores": torch.ones(2)}, "a"),
        ([{"id": name, "score": torch.ones(2)} for name in "ab"], "a"),
        ([{"stage": "val", "score": torch.ones(2)}] * 2, None),
        (("val", "loss", torch.ones(2)), None),
        ({"name": torch.ones(2), "none": None}, None),
    ],
)
def test_texts_are_samples_if_they_vary_or_come_alone(result, text):
    assert ungathered_text(result) == text


class Scores(Base):
    def __init__(self, metric, feed):
        super().__init__()
        self.metric, self.feed = metric, feed

    def validation_step(self, batch):
        self.feed(self.metric, batch, self.all_gather(batch).flatten())

    def on_validation_epoch_end(self):
        self.kept = self.metric.compute().tolist()  # here


@job
def gathers():
    def gathering(data):
        return Scripted(validation_step=lambda model, batch, _: model.all_gather({"batch": batch, "other": data}))

    models = {
        "texts": gathering([f"a{rank()}", "b"]),
        "label": gathering("val"),
        "gathered": Scores(CatMetric(), lambda metric, _, whole: metric.update(whole)),
        "gathered sum": Scores(SumMetric(), lambda metric, _, whole: metric.update(whole / 8)),
        "no sync": Scores(CatMetric(sync_on_compute=False), lambda metric, _, whole: metric.update(whole)),
        "ratio": Scores(MeanSquaredError(), lambda metric, _, whole: metric.update(whole, whole.sin())),
        "own": Scores(CatMetric(), lambda metric, own, _: metric.update(own)),
        "equal counts": Scores(SumMetric(), lambda metric, own, _: metric.update(len(own))),
    }
    return {name: validate(model, numbers(8)) for name, model in models.items()}


@slow
def test_texts_that_stay_and_samples_that_are_gathered_twice_are_reported():
    runs = job["gathers"][0]
    twice = ["gathered-twice"]
    assert codes_of(runs) == {"texts": ["not-gathered"], "gathered": twice, "gathered sum": twice}
    assert (len(runs["gathered"].kept), runs["gathered sum"].kept) == (16, 7)  # as under stock
    assert f"faults.py:{marked_line(Scores.on_validation_epoch_end)})" in runs["gathered"].warnings[0]


class Contrastive(Scripted):
    """`keys_of(model, own)` gives the keys for the loss."""

    def __init__(self, keys_of):
        super().__init__()
        self.keys_of, self.kept = keys_of, []

    def training_step(self, batch, index):
        own = self.net[0](batch[:, None])
        keys = self.keys_of(self, own)
        self.kept.append(keys)
        return cross_entropy(own @ keys.reshape(-1, 4).T, torch.arange(2)) + self.net(batch[:, None]).mean()


def only_logged(model, own):
    whole = model.all_gather({"own": own})["own"]
    model.log("spread", whole.std())
    assert copy.deepcopy(whole).numpy().shape == (2, 2, 4)
    return own + torch.zeros_like(whole)[0].to(whole) + whole.argmax()


def put_back(model, own):
    whole = model.all_gather(own)
    whole[rank()] = own
    return whole


def joined_back(model, own):
    parts = list(model.all_gather(own))
    parts[rank()] = own
    return torch.cat(parts)


KEYS = {
    "lost": lambda model, own: model.all_gather(own),
    "lost later": lambda model, own: torch.cat([normalize(model.all_gather(own), dim=-1).double()] * 2).float(),
    "synced": lambda model, own: model.all_gather(own, sync_grads=True),
    "detached before": lambda model, own: model.all_gather(own.detach()),
    "detached after": lambda model, own: model.all_gather(own).detach(),
    "data": lambda model, own: model.all_gather(own).data,
    "only logged": only_logged,
    "put back": put_back,
    "joined back": joined_back,
}


@job
def gradients():
    runs = {}
    for name, keys_of in KEYS.items():
        ours, stocks = Contrastive(keys_of), Contrastive(keys_of)
        runs[name] = fit(ours, check=TrainSyncCheck(), limit_val_batches=0)
        trainer(strategy=DDPStrategy(), limit_val_batches=0).fit(stocks, numbers(12))
        runs[name].kept = ours.weights() == stocks.weights(), {type(keys) for keys in ours.kept}
    return runs


@slow
def test_a_gather_that_cuts_the_loss_off_is_reported_and_changes_no_weight():
    runs = job["gradients"][0]
    assert codes_of(runs) == {"lost": ["lost-gradients"], "lost later": ["lost-gradients"]}
    assert all(run.kept == (True, {torch.Tensor}) for run in runs.values())


# Different models


class Trial(Scripted):
    def __init__(self, rate=0.05, dropout=0.1, **hyperparameters):
        super().__init__(optimizer=lambda parameters, lr: torch.optim.SGD(parameters, lr=rate))
        self.dropout = nn.Dropout(dropout)
        self.hparams.update(hyperparameters)


class Averages(Scripted):
    """It validates an average of the weights, which only `keepers` update."""

    def __init__(self, keepers, how):
        super().__init__()
        self.keepers, self.how, self.average = keepers, how, copy.deepcopy(self.net).requires_grad_(False)

    def on_train_batch_end(self, *_):
        for average, parameter in zip(self.average.parameters(), self.net.parameters(), strict=True):
            average.data.lerp_(parameter.data, 0.5 * (rank() in self.keepers))

    def on_validation_start(self):
        self.plain = copy.deepcopy(self.net.state_dict())
        if self.how == "swapped in":
            self.net.load_state_dict(self.average.state_dict())

    def validation_step(self, batch, index):
        self.log("loss", (self.average if self.how == "run" else self.net)(batch[:, None]).mean(), sync_dist=True)

    def on_validation_end(self):
        self.net.load_state_dict(self.plain)
        self.kept = any(layer._forward_pre_hooks for layer in self.modules())


@job
def models():
    scripts = {
        "rate": Trial(rate=0.05 + rank()),
        "dropout": Trial(dropout=0.1 + rank() / 4),
        "nested": Trial(loss={"weights": [1, 0.5 + rank()]}),
        "own by design": Trial(rank=rank(), seed=rank() * 7, folder=f"run{rank()}", began=time.time() + 1e6 * rank()),
    }
    for how in ("swapped in", "run", "only saved"):
        scripts |= {how: Averages([0], how), f"{how} on all": Averages([0, 1], how)}
    return {name: fit(model, numbers(4)) for name, model in scripts.items()}


@slow
def test_ranks_that_train_or_validate_different_models_are_reported():
    runs = job["models"][0]
    assert codes_of(runs) == {name: ["replicas-differ"] for name in ("rate", "dropout", "nested", "swapped in", "run")}
    said = {name: "".join(run.warnings) for name, run in runs.items()}
    assert "optimizers[0].param_groups[0]['lr']: 0.05 on rank 0, 1.05 on rank 1" in said["rate"]
    assert "Not repaired." in said["rate"]
    assert "self.dropout: Dropout(p=0.1, inplace=False) on rank 0" in said["dropout"]
    assert "hparams['loss']['weights'][1]: 0.5 on rank 0, 1.5 on rank 1\n  Not certain." in said["nested"]
    assert "The weights that rank 1 evaluated are not rank 0's: 'net.0.bias' differs" in said["swapped in"]
    assert "'average.0.bias' differs" in said["run"]
    assert not any(run.kept or "scheduler" in str(run.report) for run in runs.values())


def test_rounding_and_nan_are_no_difference_of_the_settings():
    everyone = [TrainingSettings({"a": 0.1 + error, "b": float("nan")}, {}, {}) for error in (0, 1e-9)]
    assert list(settings_differ(everyone)) == []


# The order of the training data


class Buckets:
    def __init__(self, order=lambda epoch: torch.randperm(24, generator=torch.Generator().manual_seed(epoch))):
        self.order, self.epoch = order, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (batch.tolist() for batch in self.order(self.epoch).split(3)[rank() :: 2])


class Stream(Buckets, IterableDataset):
    def __iter__(self):
        return (torch.tensor(batch).float() for batch in super().__iter__())


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)


@job
def orders():
    data, own = torch.arange(24.0), torch.Generator().manual_seed(0)
    told, stream, persistent = Buckets(), Stream(), Stream()
    loaders = {
        "batch sampler": DataLoader(data, batch_sampler=Buckets()),
        "wrapped": DataLoader(data, 3, sampler=Wrapper(DistributedSampler(data))),
        "stream": DataLoader(Stream(), None),
        "persistent": DataLoader(persistent, None, num_workers=1, persistent_workers=True),
        "told": DataLoader(data, batch_sampler=told),
        "told stream": DataLoader(stream, None),
        "told by Lightning": DataLoader(data, batch_sampler=BatchSampler(DistributedSampler(data), 3, False)),
        "shuffles itself": DataLoader(data, batch_sampler=Buckets(lambda _: torch.randperm(24, generator=own))),
        "sorted": DataLoader(data, batch_sampler=Buckets(lambda _: torch.arange(24))),
        "fixed": DataLoader(data, batch_sampler=list(Buckets())),
    }

    def tell(model):
        for each in (told, stream, persistent):
            each.set_epoch(model.current_epoch)

    options = {"max_epochs": 2, "use_distributed_sampler": False, "limit_val_batches": 0}
    return {
        name: fit(Scripted(on_train_epoch_start=tell), None, batches, check=TrainSyncCheck(), **options)
        for name, batches in loaders.items()
    }


@slow
def test_data_that_is_never_shuffled_anew_is_reported():
    runs = job["orders"][0]
    assert codes_of(runs) == {name: ["order-repeats"] for name in ("batch sampler", "wrapped", "stream", "persistent")}
    assert "Lightning does not call Buckets.set_epoch" in runs["batch sampler"].warnings[0]
    assert "Persistent workers" in runs["persistent"].warnings[0]
