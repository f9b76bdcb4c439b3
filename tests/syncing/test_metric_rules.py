"""What becomes of a user's metric is told by what it does as it runs, on shards of 3 samples and 1."""

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchmetrics import Metric, PearsonCorrCoef

from lightning_ddp_guard import ValSyncCheck, gather_all
from tests.callbacks.scripts import Base, Job, Shards, validate

job = Job(ranks=2)


class Totals(Metric):
    def __init__(self, reduction=None, classes=3, **options):
        super().__init__(**options)
        self.add_state("total", torch.tensor(0.0), reduction)
        self.add_state("count", torch.tensor(0.0), reduction)
        self.add_state("by_class", torch.zeros(classes), reduction)
        self.add_state("constant", torch.tensor(2.0), reduction)

    def update(self, values):
        self.total += values.sum()
        self.count += len(values)
        self.by_class += 1

    def compute(self):
        return self.total / self.count


class Names(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("names", [], None)

    def update(self, values):
        self.names += [f"{value:g}" for value in values]

    def compute(self):
        return sorted(self.names)


class Pearson(PearsonCorrCoef):
    def update(self, values):
        super().update(torch.cat([values, -values]), torch.cat([values, -values]))

    def compute(self):
        return PearsonCorrCoef.compute(self).repeat(2)


def computing(compute, base=Totals, **options):
    return type("Mine", (base,), {"compute": compute})(**options)


def gathers_by_hand(self):
    parts = [None, None]
    vars(dist)["all_gather" + "_object"](parts, self.names)
    self.after_gather = getattr(self, "after_gather", 0) + 1
    return sorted(parts[0] + parts[1]), self.after_gather


def never_gathers(self):
    return gather_all(self.names) if self.names is None else sorted(self.names)


class Computes(Base):
    def __init__(self, metric):
        super().__init__()
        self.metric = metric

    def validation_step(self, batch):
        self.metric.update(batch)

    def on_validation_epoch_end(self):
        result = self.metric.compute()
        self.kept = result.tolist() if isinstance(result, torch.Tensor) else result
        self.metric.reset()


class Logs(Computes):
    def on_validation_epoch_end(self):
        self.log("value", self.metric)


@job
def metrics():
    computed = {
        "rows": Totals(),
        "rows, uncached": Totals(compute_with_cache=False),
        "rows in a dict": computing(lambda self: {"share": self.by_class / self.by_class.sum(-1, keepdim=True)}),
        "merged": computing(lambda self: self.total.sum() / self.count.sum()),
        "merged by class": computing(lambda self: self.by_class.sum(0), classes=2),
        "pearson": Pearson(),
        "means": Totals("mean"),
        "names": Names(),
        "never gathers": computing(never_gathers, Names),
        "gathers by hand": computing(gathers_by_hand, Names),
        "gather_all": computing(lambda self: sorted(gather_all(self.names)), Names),
    }
    models = {kind: Computes(metric) for kind, metric in computed.items()}
    models["no sync"] = Logs(type("Mine", (Totals,), {"_sync_dist": lambda *_, **__: print(end="")})("sum"))
    models["own sync"] = Logs(Totals("sum", dist_sync_fn=lambda state, group: list(gather_all(state[None]))))
    check = ValSyncCheck(strict=True, ignore="uneven-batches")
    return {kind: validate(model, DataLoader(Shards([1, 2, 3], [6])), check=check) for kind, model in models.items()}


@pytest.mark.parametrize("kind", ["rows", "rows, uncached", "rows in a dict"])
def test_a_compute_that_returns_a_row_for_each_rank_is_named(kind):
    (warning,) = job["metrics"][0][kind].warnings
    assert "no dist_reduce_fx for 'by_class', 'count', 'total'" in warning and "test_metric_rules.py:" in warning


@pytest.mark.parametrize(("kind", "value"), [("merged", 3), ("merged by class", [4, 4]), ("pearson", [1, 1])])
def test_one_that_merges_the_rows_is_not(kind, value):
    assert [(runs[kind].kept, runs[kind].warnings) for runs in job["metrics"]] == [(pytest.approx(value), [])] * 2


def test_states_reduced_by_mean_keep_the_result_of_torchmetrics_and_get_a_doubt():
    assert [runs["means"].kept for runs in job["metrics"]] == [3, 3]
    (warning,) = job["metrics"][0]["means"].warnings
    assert 'by "mean"' in warning and "Not certain" in warning


@pytest.mark.parametrize("kind", ["names", "never gathers", "gather_all", "gathers by hand"])
def test_a_list_of_objects_is_gathered_once_by_the_metric_or_for_it(kind):
    names = ["1", "2", "3", "6"]
    expected = (names, 1) if kind == "gathers by hand" else names
    assert [(runs[kind].kept, runs[kind].warnings) for runs in job["metrics"]] == [(expected, [])] * 2


def test_a_sync_of_the_users_is_named_only_if_the_ranks_results_differ():
    first = job["metrics"][0]
    assert (first["own sync"].metrics, first["own sync"].warnings) == ({"value": 3}, [])
    assert first["no sync"].codes == ["unreduced-state"]
    assert "is 2 on rank 0 but 6 on rank 1" in first["no sync"].warnings[0]
