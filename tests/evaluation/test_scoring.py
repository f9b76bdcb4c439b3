"""Reading what a script does with its outputs. Each case is the source of a module's or a callback's last hook."""

import linecache
import logging
import random
import textwrap

import pytest

from lightning_ddp_guard.data.loaders import LoaderSpec, Sharding
from lightning_ddp_guard.evaluation.scoring.script import read_script
from lightning_ddp_guard.evaluation.scoring.values import Source

DEALT = LoaderSpec(2, 2, 4, 2, sharding=Sharding(8, 2, 0, 4, deals_in_turn=True))

SCRIPT = """
import json, logging, math
import numpy as np, torch, torch.distributed as dist
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only
from sklearn import metrics
from torchmetrics import AUROC, Accuracy, CatMetric, F1Score
from torchmetrics.functional import auroc as area, f1_score
from lightning_ddp_guard import gather_all

LABELS, KEPT, log = torch.zeros(8), [], logging.getLogger("script")

@rank_zero_only
def report(**values):
    print(json.dumps({name: float(value) for name, value in values.items()}))

def my_auc(scores, labels):
    return (scores[labels == 1, None] > scores[labels == 0]).float().mean()

def everyones(tensor):
    if not dist.is_initialized():
        return tensor
    return gather_all(tensor)

class Meter:
    total = count = 0
    def add(self, value):
        self.total += value.sum().item()
        self.count += len(value)
    @property
    def average(self):
        return self.total / self.count

class Model(LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.meter, self.verbose = torch.nn.Linear(1, 1), Meter(), False
        self.p, self.y, self.rows, self.by_stage, self.tp, self.fp = [], [], [], {"val": []}, 0, 0
        self.auroc, self.local, self.cat = AUROC("binary"), AUROC("binary", sync_on_compute=False), CatMetric()
        self.accuracy, self.micro = Accuracy("binary"), F1Score("multiclass", num_classes=3)

    def step(self, batch, stage):
        x, y = batch
        p = self.net(x)
        self.p.append(p.detach())
        self.y += y.tolist()
        self.rows.append({"p": p, "y": y})
        self.by_stage[stage].append(p)
        self.tp += (p * y).sum()
        self.fp = self.fp + (p * (1 - y)).sum()
        self.last = p
        self.meter.add(p)
        self.auroc.update(p, y)
        self.local.update(p, y)
        KEPT.append(p)
        return p

    def test_step(self, batch, batch_idx):
        return self.step(batch, "val")

    def on_test_epoch_end(self):
        p, y = torch.cat(self.p), torch.tensor(self.y)
IN_MODULE

class Scorer(Callback):
    def __init__(self):
        self.outputs = []

    def on_test_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        self.outputs.append(outputs)

    def on_test_epoch_end(self, trainer, net):
IN_CALLBACK
"""


@pytest.fixture(autouse=True)
def _the_reading_never_fails(caplog):
    caplog.set_level(logging.DEBUG, "lightning_ddp_guard")
    yield
    assert not [record.exc_text for record in caplog.get_records("call")]


def load(source):
    name = f"<script {hash(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace = {"__name__": "script"}
    exec(compile(source, name, "exec"), namespace)
    return namespace


def read(in_module="pass", in_callback="pass", loader=DEALT):
    source = SCRIPT.replace("IN_MODULE", textwrap.indent(in_module, " " * 8))
    script = load(source.replace("IN_CALLBACK", textwrap.indent(in_callback, " " * 8)))
    return read_script(script["Model"](), [script["Scorer"]()], "test", [loader])


def logged(expression):
    (call,) = read(f"self.log('x', {expression})").logged
    return call


MEANS = [
    "p.mean()",
    "torch.stack([row['p'].mean() for row in self.rows]).mean()",
    "sum(self.y) / len(self.y)",
    "np.mean(self.by_stage['val'])",
    "torch.cat(getattr(self, 'p')).mean()",
    "torch.cat(KEPT).sum() / 8",
    "self.meter.average",
    "self.tp / len(self.y)",
    "metrics.accuracy_score(y, p)",
    "self.accuracy(p, y)",
    "self.micro(p, y)",
    "metrics.f1_score(y, p, average='micro')",
    "f1_score(p, y, task='multiclass', num_classes=3)",
    "np.mean([metrics.f1_score(row['y'], row['p']) for row in self.rows])",
    "np.mean([metrics.f1_score(torch.cat(row['y']), torch.cat(row['p'])) for row in self.rows])",
    "p.std(dim=1).mean()",
    "(p - y).pow(2).sum(1).sqrt().mean()",
    "(p / p.max()).mean()",
    "(p.max(1).indices == y).float().mean()",
]
OTHER_SCORES = {
    "area(p, y, task='binary')": "auroc",
    "100 * float(metrics.roc_auc_score(y.numpy(), p.numpy()))": "roc_auc_score",
    "metrics.f1_score(y, p, average='macro')": "f1_score",
    "metrics.f1_score(y, p, average=None).mean()": "f1_score",
    "self.auroc(p, y)": "BinaryAUROC",
    "self.local.compute()": "BinaryAUROC",
    "my_auc(p, y)": "my_auc",
    "p.median()": "median",
    "[torch.cat(outputs).median() for _, outputs in self.by_stage.items()][0]": "median",
    "np.percentile(p, 95)": "percentile",
    "(p - y).pow(2).mean().sqrt()": "sqrt",
    "math.exp(self.meter.average)": "exp",
    "self.tp / (self.tp + self.fp)": "a division",
}


@pytest.mark.parametrize("expression", MEANS)
def test_a_mean_over_kept_outputs_is_of_a_share_and_may_be_averaged(expression):
    call = logged(expression)
    assert (call.source, call.not_a_mean, call.name) == (Source.SHARE, "", "x")


@pytest.mark.parametrize("expression", OTHER_SCORES)
def test_another_score_is_known_by_its_function(expression):
    call = logged(expression)
    assert (call.source, call.not_a_mean) == (Source.SHARE, OTHER_SCORES[expression])


@pytest.mark.parametrize(
    "expression",
    [
        "self.auroc.compute()",
        "area(*gather_all((p, y)))",
        "self.all_gather(p).median()",
        "everyones(p).mean()",
        "self.trainer.callback_metrics['loss'] * 2",
        "self.net.weight.norm()",
        "self.current_epoch + 1.0",
        "len(self.p)",
        "self.last.mean()",
    ],
)
def test_what_is_gathered_or_no_score_of_the_outputs_is_not_of_a_share(expression):
    assert logged(expression).source is not Source.SHARE


@pytest.mark.parametrize(
    "body",
    [
        "self.log_dict({'loss': p.mean(), 'auc': area(p, y)})",
        "scores = {'loss': p.mean()}\nscores['auc'] = area(p, y)\nfor k, v in scores.items():\n  self.log(k, v)",
        "loss, auc = p.mean(), area(p, y)\nself.log('loss', loss)\nself.log(name='auc', value=auc)",
    ],
)
def test_values_that_are_logged_together_are_told_apart(body):
    assert {call.name: call.not_a_mean for call in read(body).logged} == {"loss": "", "auc": "auroc"}


RANK_TESTS = [
    "if self.trainer.is_global_zero:\n  {}",
    "if self.global_rank == 0 and self.p:\n  {}",
    "if self.local_rank != 0:\n  return\n{}",
    "is_main = dist.get_rank() == 0\nif is_main:\n  {}",
    "if not dist.is_initialized() or dist.get_rank() == 0:\n  {}",
]
SHOWING = ["print(f'accuracy {{{}:.3f}}')", "log.info('accuracy %s', {})", "self.logger.experiment.log({{'a': {}}})"]


@pytest.mark.parametrize("seed", range(25))
def test_one_rank_that_shows_a_score_is_found_unless_the_outputs_were_gathered(seed):
    choose = random.Random(seed)
    shown = choose.choice(SHOWING).format(choose.choice(["p.mean()", "area(p, y)", "(p == y).sum() / len(y)"]))
    body = choose.choice(RANK_TESTS).format(shown)
    gather = choose.choice(
        [
            "p, y = gather_all((p, y))",
            "p, y = self.all_gather(p), self.all_gather(y)",
            "if self.trainer.world_size > 1:\n  p = everyones(p)\nelse:\n  p = p.clone()",
            "for each in (p, y):\n  dist.all_reduce(each)",
            "torch.save(p, 'mine')\ndist.barrier()\np = torch.cat([p, torch.load('theirs')])",
        ]
    )
    assert len(read(body).shown) == 1
    assert not read(f"{gather}\n{body}").shown


@pytest.mark.parametrize(
    "body",
    [
        "report(accuracy=p.mean())",
        "self.print(self.meter.average)",
        "self.score = self.trainer.strategy.broadcast(p.mean())",
        "rank_zero_info(f'{p.mean()}')",
        "self.logger.log_metrics({'accuracy': p.mean()})",
        "total = 0\nfor row in self.rows:\n  total += row['p'].sum()\nself.print(total / 8)",
    ],
)
def test_some_ways_to_show_a_score_are_rank_zeros_by_themselves(body):
    (location,) = read(body).shown
    assert linecache.getline(location.file, location.line).strip() == body.splitlines()[-1]


@pytest.mark.parametrize(
    "body",
    [
        "print(p.mean())",
        "with self.local.sync_context():\n  self.print(self.local.compute())",
        "self.local.reset()\nself.local.update(*gather_all((p, y)))\nself.print(self.local.compute())",
        "self.print(p[:4], p.shape, len(p))",
        "self.print(self.p[0].mean())",
        "self.print(f'on rank 0: {p.mean()}')",
        "self.print(self.global_rank, p.mean())",
        "self.logger.experiment.log({'image': (p - p.min()) / p.max()})",
        "if self.verbose:\n  self.print(p.mean())",
        "if self.trainer.world_size == 1:\n  self.print(p.mean())",
        "if self.trainer.is_global_zero:\n  torch.log(p.mean())",
    ],
)
def test_examples_and_figures_that_say_whose_they_are_pass(body):
    assert not read(body).shown


def test_a_callback_keeps_and_scores_like_a_module():
    script = read(in_callback="if trainer.is_global_zero:\n  net.log('x', torch.cat(self.outputs).mean())")
    assert [(call.source, call.on_some_ranks) for call in script.logged] == [(Source.SHARE, True)]


@pytest.mark.parametrize(
    ("body", "is_wrong"),
    [
        ("gather_all(p) == LABELS", True),
        ("metrics.accuracy_score(LABELS.numpy(), self.all_gather(p).flatten().cpu() > 0.5)", True),
        ("self.cat.compute() - self.trainer.test_dataloaders.dataset.targets", True),
        ("parts = [None] * 2\ndist.all_gather_object(parts, self.y)\nzip(sum(parts, []), LABELS)", True),
        ("np.save('predictions', gather_all(p).numpy())", True),
        ("print(torch.cat(gather_all(self.p, interleave=True)))", True),
        ("report(predictions=torch.cat(gather_all(self.p, interleave=True)))", True),
        ("report(mean=torch.cat(gather_all(self.p, interleave=True)).mean())", False),
        ("report(auc=my_auc(torch.cat(gather_all(self.p, interleave=True)), 1))", False),
        ("gather_all(p, interleave=True) == LABELS", False),
        ("gather_all(self.y, True) == LABELS", False),
        ("gather_all(p) == gather_all(y)", False),
        ("self.all_gather(p).t().flatten() == LABELS", False),
        ("ids, p = gather_all((y, p))\np[ids.argsort()] == LABELS\np == LABELS[ids]", False),
        ("torch.save(gather_all({'id': y, 'p': p}), 'predictions')", False),
        ("np.save('ids', gather_all(y))\nnp.save('predictions', gather_all(p))", False),
        ("print(gather_all(p))", False),
    ],
)
def test_gathered_samples_are_out_of_order_only_where_their_order_counts(body, is_wrong):
    assert len(read(body).misuses) == is_wrong


def test_rank_order_may_be_right_for_a_sampler_of_the_users_own():
    own = LoaderSpec(2, 2, 4, 2, sharding=Sharding(8, 2, 0, 4, standard=False))
    assert not read("gather_all(p) == LABELS", loader=own).misuses


def test_code_without_source_gives_nothing():
    namespace = {"__name__": "script"}
    exec(SCRIPT.replace("IN_MODULE", "        self.print(p.mean())").replace("IN_CALLBACK", "        pass"), namespace)
    script = read_script(namespace["Model"](), [], "test")
    assert (script.logged, script.shown) == ([], [])
