"""Ranks that register their buffers in different orders are told that DDP swaps them."""

import warnings

import pytest
import torch
import torch.distributed as dist

from lightning_ddp_guard import GuardedDDP, GuardWarning
from lightning_ddp_guard.strategies.tensor_order import reordered_ranks
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader

VALUES = {"mean": 1.0, "std": 2.0, "own": 3.0}


def run(names, call="fit", **ddp):
    model = Scripted()
    for name in names:
        model.register_buffer(name, torch.tensor(VALUES[name]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", GuardWarning)
        getattr(trainer(strategy=GuardedDDP(**ddp), limit_val_batches=1), call)(model, loader(2))
    return model.mean.item(), [str(each.message) for each in caught]


def scenarios():
    dist.init_process_group("gloo")
    swapped = ["std", "mean"] if dist.get_rank() else ["mean", "std"]
    return {
        "fit": run(swapped),
        "test": run(swapped, "test"),
        "sorted": run(sorted(swapped)),
        "not broadcast": run(swapped, broadcast_buffers=False),
        "other names": run(["mean", "own" if dist.get_rank() else "std"]),
    }


def test_a_swap_is_named_on_rank_zero_and_nothing_else_is():
    first, second = run_ranks(scenarios).values
    for kind in ("fit", "test"):
        (warning,) = first[kind][1]
        assert "[ddp-guard:tensors-swapped]" in warning and "'std' on rank 1 gets the value of 'mean'" in warning
        assert second[kind] == (2, [])  # as under Lightning's own strategy
    for kind in ("sorted", "not broadcast", "other names"):
        assert first[kind] == second[kind] == (1, [])


@pytest.mark.parametrize(("third", "ranks"), [((b"n", b"a"), []), ((b"n", b"b"), [2]), ((b"m", b"b"), [])])
def test_only_the_same_names_in_another_order_count(third, ranks):
    assert reordered_ranks([(b"n", b"a"), (b"n", b"a"), third]) == ranks
