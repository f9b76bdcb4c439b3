"""Seeded evaluation scripts, composed from the ways in which people keep, gather, trim, name and log their outputs.

Each is held to one rule. Where stock Lightning gives the result of one process, so does the guard, and it does not call
the script wrong. Elsewhere the guard gives that result, or a finding says why it may not.

COMPOSED_SCRIPTS sets how many the slow test runs, rounded up to a multiple of 50.
"""

import dataclasses
import math
import os
import random
import re
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader
from torchmetrics import MaxMetric, MeanMetric, Metric, MetricCollection
from torchmetrics.utilities import dim_zero_cat

from lightning_ddp_guard import GuardWarning, ValSyncCheck, gather_all
from tests.callbacks.scripts import Base, Shards, alone
from tests.harness import run_ranks, trainer

STORES = ("list", "dict", "callback", "global", "closure", "file")
METRICS = ("metric", "collection", "list metric")
NAMES = ("score", "val/acc", "local_auroc", "loss_0", "rank_1_score", "per_gpu_f1", "n_samples", "total", "max_error")
SCORES = {
    "mean": torch.mean,
    "sum": torch.sum,
    "max": torch.max,
    "spread": lambda rows: rows.std(correction=0),  # the ranks' values do not add up to it
    "ordered": lambda rows: (rows * torch.arange(1, len(rows) + 1)).mean(),
}
PER_JOB = 25
OUTPUTS = []


@dataclasses.dataclass(frozen=True)
class Script:
    seed: int
    data: str  # even, padded or streams
    keep: str
    gather: str
    when: str  # it gathers: in the step, at the end, or after the Trainer call
    trim: str
    score: str
    logs: str  # in the step, at the end, or never
    sync_dist: bool
    weighs: bool  # with batch_size=
    rank_zero_only: bool
    draws: bool
    name: str
    batch_size: int
    shards: tuple  # the streams' lengths
    values: tuple

    @property
    def hangs_stock(self):
        return 0 in self.shards


def compose(seed, ranks):
    choose = random.Random(f"{seed} on {ranks}")
    keep = choose.choice([*["nothing"] * 4, "total", "total", "metric", *STORES, *METRICS])
    data = choose.choice(["even", "padded", "padded", "streams"])
    while not is_sound(script := _draw(choose, seed, ranks, keep, data)):
        pass
    return script


def _draw(choose, seed, ranks, keep, data):
    trim = choose.choice(["no", "no", "zip and cut", "len(loader)", "last row", "by count", "zero weight"])
    batch_size = choose.choice([1, 2, 3, 4, 8])
    # A mean of the batches' means is the samples' mean only if the batches are full.
    per_rank = batch_size * choose.randint(2, 3) if trim == "len(loader)" else choose.randint(2, 9)
    size, shards = per_rank * ranks - (choose.randint(1, ranks - 1) if data == "padded" else 0), ()
    if data == "streams":
        shards = (*choose.sample(range(9), ranks - 1), choose.randint(9, 12))[:: choose.choice([1, -1])]
        size = sum(shards)
    # Irregular, and the greatest is the last rank's, so that no share has the score of the whole by chance.
    values = [round(choose.uniform(10, 90), 2) for _ in range(size)]
    values[-1 if shards else ranks - 1] = round(choose.uniform(150, 200), 2)
    values[0] = round(choose.uniform(-200, -150), 2)  # the sampler repeats it, which must show
    gather = choose.choice(["no", "no", "all_gather", "all_gather_object", "joined", "by batch", "interleaved"])
    when, logs = choose.choice(["step", "end", "end", "after"]), choose.choice(["step", "end", "never"])
    score, name = choose.choice(["mean", *SCORES]), choose.choice(NAMES)
    flags = [choose.random() < chance for chance in (0.6, 0.4, 0.25, 0.2)]
    return Script(seed, data, keep, gather, when, trim, score, logs, *flags, name, batch_size, shards, tuple(values))


def is_sound(script):
    """Whether the parts fit together. The script may give a wrong number, but it stops no job and states no untruth."""
    gathers, keep, trim, score = script.gather != "no", script.keep, script.trim, script.score
    in_step, cuts = gathers and script.when == "step", trim in ("last row", "by count")
    by_rank = script.gather in ("all_gather", "all_gather_object")
    is_ordered = script.gather == "interleaved" or (by_rank and (trim == "zip and cut" or in_step))
    scores = {"nothing": ("mean", "sum", "max"), "total": ("mean", "sum"), "list metric": ("spread",)}
    faults = [
        score not in scores.get(keep, ("mean",) if keep in METRICS else SCORES),
        score == "ordered" and (script.shards or not is_ordered),
        # When it gathers and logs
        (script.logs == "never") != (script.when == "after"),
        script.when == "after" and not gathers and keep not in METRICS,
        script.logs != "step" if keep == "nothing" else script.logs == "step" and keep not in METRICS,
        keep == "nothing" and gathers and not in_step,
        keep in METRICS and gathers,
        script.gather == "by batch" and (keep not in STORES or in_step),
        # How it trims
        script.shards and trim != "no",
        trim == "zip and cut" and not (keep in STORES and is_ordered),
        trim == "len(loader)" and (keep, score) != ("total", "mean"),
        trim == "last row" and in_step,
        trim == "zero weight" and keep != "metric",
        trim == "by count" and in_step and not is_ordered,
        # What would stop the job
        script.shards and in_step,
        script.gather == "all_gather" and keep in STORES and not in_step and (script.shards or cuts),
        script.hangs_stock and not (script.logs == "step" or (gathers and keep in STORES)),
        script.rank_zero_only and (script.sync_dist or (keep in METRICS and script.logs == "step")),
        # What would be untrue: that parts add up which do not, or that a cut batch has its whole size
        score == "sum" and gathers and script.logs != "never" and (script.sync_dist or keep == "nothing"),
        script.weighs and (keep in METRICS or (score in ("spread", "ordered") and not gathers)),
        keep == "nothing" and cuts and score == "mean" and not script.weighs,
    ]
    return not any(faults)


class Spread(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("rows", [], dist_reduce_fx="cat")

    def update(self, rows):
        self.rows.append(rows)

    def compute(self):
        return SCORES["spread"](dim_zero_cat(self.rows))


class Collector(Callback):
    def __init__(self):
        self.outputs = []

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if outputs is not None:
            self.outputs.append(outputs)


def closure():
    outputs = []
    return lambda rows: outputs.append(rows), lambda: outputs


class Model(Base):
    def __init__(self, script, folder):
        super().__init__()
        self.script, self.path = script, Path(folder, "outputs.txt")
        self.outputs, self.by_index, self.total, self.count = [], {}, 0.0, 0
        self.remember, self.recall = closure()
        self.path.touch()
        OUTPUTS.clear()
        if script.keep == "collection":
            self.metric = MetricCollection({script.name: MeanMetric(), "other": MaxMetric()})
        elif script.keep in METRICS:
            self.metric = MeanMetric() if script.keep == "metric" else Spread()

    def validation_step(self, batch, batch_idx):
        script, rows = self.script, batch * self.weight
        if script.draws:
            torch.rand(len(batch))
        if script.gather != "no" and script.when == "step":
            rows = self.gathered([rows], in_order=True)
        rows = self.without_repeat(rows, batch_idx)
        if not len(rows):
            return None
        self.keep(rows, batch_idx)
        if script.logs == "step" and script.keep == "collection":
            self.log_dict(self.metric)
        elif script.logs == "step":
            self.record(self.metric if script.keep in METRICS else SCORES[script.score](rows), len(rows))
        return rows if script.keep == "callback" else None

    def without_repeat(self, rows, batch_idx):
        script, world = self.script, self.trainer.world_size
        size, before = len(script.values), batch_idx * script.batch_size
        if script.trim == "by count" and script.gather != "no" and script.when == "step":
            return rows[: size - before * world]
        if script.trim == "by count":
            return rows[: len(range(self.global_rank, size, world)) - before]
        return rows[:-1] if script.trim == "last row" and self.holds_repeat(batch_idx) else rows

    def holds_repeat(self, batch_idx):
        is_padded = 0 < len(self.script.values) % self.trainer.world_size <= self.global_rank
        return is_padded and batch_idx + 1 == self.trainer.num_val_batches[0]

    def keep(self, rows, batch_idx):
        match self.script.keep:
            case "list":
                self.outputs.append(rows)
            case "dict":
                self.by_index[batch_idx] = rows
            case "global":
                OUTPUTS.append(rows)
            case "closure":
                self.remember(rows)
            case "file":
                with self.path.open("a") as file:
                    print(*rows.tolist(), file=file)
            case "total":
                self.total += float(rows.mean() if self.script.trim == "len(loader)" else rows.sum())
                self.count += len(rows)
            case "metric" if self.script.trim == "zero weight":
                weights = torch.ones_like(rows)
                weights[-1] = not self.holds_repeat(batch_idx)
                self.metric.update(rows, weights)
            case "metric" | "collection" | "list metric":
                self.metric.update(rows)

    def batches(self):
        """What was kept, from whichever place holds it."""
        written = [torch.tensor(list(map(float, line.split()))) for line in self.path.read_text().splitlines()]
        collected = [rows for each in self.trainer.callbacks if isinstance(each, Collector) for rows in each.outputs]
        return [*self.outputs, *self.by_index.values(), *OUTPUTS, *self.recall(), *written, *collected]

    def gathered(self, batches, in_order=False):
        how, world, rows = self.script.gather, self.trainer.world_size, torch.cat([torch.empty(0), *batches])
        if how == "by batch":
            return torch.cat(gather_all(batches))
        if how in ("joined", "interleaved"):
            return gather_all(rows, interleave=how == "interleaved")
        parts = [rows] * world
        if how == "all_gather":
            parts = list(self.all_gather(rows).reshape(world, -1))
        elif world > 1:
            dist.all_gather_object(parts, rows)
        return torch.stack([row for rows in zip(*parts, strict=True) for row in rows]) if in_order else torch.cat(parts)

    def result(self):
        """The score, and over how many samples."""
        script = self.script
        gathers = script.gather != "no" and script.when != "step"
        if script.keep in METRICS:
            value = self.metric.compute()
            return value[script.name] if script.keep == "collection" else value, None
        if script.keep == "total":
            divisor = len(self.trainer.val_dataloaders) if script.trim == "len(loader)" else self.count
            sums = [torch.tensor([float(each)]) for each in (self.total, divisor, self.count)]
            total, divisor, count = (self.gathered([each]).sum() if gathers else each[0] for each in sums)
            return total if script.score == "sum" else total / divisor, int(count)
        cuts = script.trim == "zip and cut"
        rows = self.gathered(self.batches(), in_order=cuts) if gathers else torch.cat(self.batches())
        rows = rows[: len(self.trainer.val_dataloaders.dataset)] if cuts else rows
        return SCORES[script.score](rows), len(rows)

    def record(self, value, count):
        script, options = self.script, {}
        if script.sync_dist:
            options["sync_dist"] = True
        if script.weighs:
            options["batch_size"] = count
        if script.score in ("sum", "max"):
            options["reduce_fx"] = script.score
        if self.trainer.is_global_zero or not script.rank_zero_only:
            self.log(script.name, value, rank_zero_only=script.rank_zero_only, **options)


class ModelWithEnd(Model):
    def on_validation_epoch_end(self):
        self.record(*self.result())


@dataclasses.dataclass
class Run:
    value: float | None
    findings: list  # each one's code and verdict
    next_draw: float


def execute(script, checks=(), **options):
    run = trainer(callbacks=[*[Collector()] * (script.keep == "callback"), *checks], **{"num_nodes": 1} | options)
    data = torch.tensor(script.values)
    if script.shards:
        data = Shards(*data.split(script.shards if run.world_size > 1 else len(data)))
    torch.manual_seed(script.seed)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", GuardWarning)
        model = (ModelWithEnd if script.logs == "end" else Model)(script, folder)
        (logged, *_) = run.validate(model, DataLoader(data, script.batch_size), verbose=False) or [{}]
        value = float(model.result()[0]) if script.logs == "never" else logged.get(script.name)
    pattern = r"(?s)^\[ddp-guard:([a-z-]+)\].*?\b(Repaired|Not certain|Not repaired)\b"
    findings = sorted(found for each in caught for found in re.findall(pattern, str(each.message)))
    return Run(value, findings, torch.rand(()).item())


def on_ranks(scripts):
    """For each script: its run under stock Lightning, under the guard, and under the guard with another name."""
    dist.init_process_group("gloo")
    # These come first, so that nothing which the guard leaves in the process can reach them.
    stocks = [None if script.hangs_stock else execute(script, strategy=DDPStrategy()) for script in scripts]
    runs = []
    for script, stock in zip(scripts, stocks, strict=True):
        print(script, flush=True)
        renamed = dataclasses.replace(script, name=NAMES[NAMES.index(script.name) - 1 - script.seed % 7])
        runs.append((stock, execute(script, [ValSyncCheck()]), execute(renamed, [ValSyncCheck()])))
    return runs


def breach(script, truth, stock, guarded, renamed):
    """How the script's runs, each a list by rank, break the rule."""

    def is_right(runs):
        values = [run.value for run in (runs[:1] if script.rank_zero_only and script.logs != "never" else runs)]
        return all(value is not None and math.isclose(value, truth, rel_tol=2e-6, abs_tol=2e-5) for value in values)

    verdicts = {verdict for run in guarded for _, verdict in run.findings}
    if renamed != guarded:
        return f"another name gives {renamed}"
    if not script.hangs_stock and [run.next_draw for run in stock] != [run.next_draw for run in guarded]:
        return "the random numbers that follow are not stock's"
    if not script.hangs_stock and is_right(stock):
        if not is_right(guarded):
            return "stock is right, and the guard is not"
        return "a right script is told that it is wrong" if "Not repaired" in verdicts else None
    return None if is_right(guarded) or verdicts - {"Repaired"} else "the result is wrong, and no finding says so"


def check(ranks, seeds):
    scripts = [compose(seed, ranks) for seed in seeds]
    results = run_ranks(on_ranks, scripts, ranks=ranks, timeout=200).values
    breaches = []
    for script, *by_rank in zip(scripts, *results, strict=True):
        truth = execute(script, **alone()).value
        stock, guarded, renamed = zip(*by_rank, strict=True)
        if text := breach(script, truth, stock, guarded, renamed):
            stocks, ours = ([run and run.value for run in runs] for runs in (stock, guarded))
            numbers = f"one process {truth}, stock {stocks}, guarded {ours} with {guarded[0].findings}"
            breaches.append(f"On {ranks} ranks {text}: {numbers}\n    {script}")
    assert not breaches, "\n".join(breaches)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_composed_script_is_right_or_is_told_why_not(ranks):
    check(ranks, range(5))


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize("first", range(5, 5 + int(os.environ.get("COMPOSED_SCRIPTS", "300")) // 2, PER_JOB))
@pytest.mark.parametrize("ranks", [2, 3])
def test_many_more_composed_scripts(ranks, first):
    check(ranks, range(first, first + PER_JOB))
