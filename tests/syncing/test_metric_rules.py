"""Which states without a reduction are reported."""

import pytest
import torch
from torchmetrics import Metric, PearsonCorrCoef

from lightning_ddp_guard.compat.torch.metrics import states
from lightning_ddp_guard.syncing.rules import unreduced_state


class Unreduced(Metric):
    def __init__(self):
        super().__init__()
        for name in ("hits", "seen", "constant"):
            self.add_state(name, torch.tensor(1.0))
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self):
        self.hits, self.seen, self.total = self.hits + 1, self.seen + 2, self.total + 3

    def ratio(self):
        return self.hits / self.seen


def finding(compute):
    metric = type("Mine", (Unreduced,), {"compute": compute})()
    metric.update()
    return unreduced_state(metric, "mine", [states(metric)] * 2)


@pytest.mark.parametrize(
    "compute", [lambda self: self.hits, lambda self: self.ratio().mean(), lambda self: self.hits.float() / self.total]
)
def test_a_state_that_is_used_row_by_row_is_named(compute):
    assert "no dist_reduce_fx for 'hits'" in finding(compute).summary


@pytest.mark.parametrize(
    "compute",
    [
        lambda self: self.hits.sum() / self.seen.sum(),
        lambda self: self.hits.mean() / self.seen.mean(),
        lambda self: torch.max(self.hits) - torch.min(self.seen),
        lambda self: self.hits[0] + self.hits[1],
        lambda self: [float(row) for row in self.hits],
        lambda self: self.total / self.constant,
    ],
)
def test_one_that_is_merged_by_hand_or_constant_is_not(compute):
    assert finding(compute) is None


def test_nor_are_those_that_torchmetrics_merges_in_compute():
    metric = type("Mine", (PearsonCorrCoef,), {"compute": lambda self: self.mean_x + PearsonCorrCoef.compute(self)})()
    metric.update(torch.arange(3.0), torch.arange(3.0))
    assert unreduced_state(metric, "mine", [states(metric)] * 2) is None
