import random
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist

from lightning_ddp_guard import gather_all
from lightning_ddp_guard.evaluation.gather import join
from lightning_ddp_guard.syncing.exchange import exchange
from tests.harness import run_ranks

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Output:
    ids: object
    names: list


@pytest.mark.parametrize("seed", range(30))
def test_interleaving_undoes_dealing(seed):
    choose = random.Random(seed)
    size, ranks = choose.randint(1, 30), choose.randint(1, 6)
    table = torch.arange(size * 2).reshape(size, 2)
    parts = [
        {"tensor": table[n::ranks], "nested": (table.numpy()[n::ranks], list(range(size))[n::ranks])}
        for n in range(ranks)
    ]
    joined = join(parts, interleave=True)
    assert torch.equal(joined["tensor"], table)
    assert np.array_equal(joined["nested"][0], table) and joined["nested"][1] == list(range(size))


@pytest.mark.parametrize("nothing", [None, [], {}, (), torch.tensor([])])
def test_a_rank_with_nothing_changes_neither_type_nor_dtype(nothing):
    joined = join([nothing, {"x": torch.ones(2, 3, dtype=torch.long)}, {"x": nothing}])["x"]
    assert (joined.shape, joined.dtype) == ((2, 3), torch.long)


def test_nothing_anywhere_gives_something_empty():
    assert join([None, None]) is None
    assert join([None, []]) == []
    assert join([torch.empty(0), torch.empty(0, 3)]).shape == (0, 3)


def test_records_keep_their_types_and_single_values_make_lists():
    assert join([Pair(1, "a"), Pair(2, "bc")]) == Pair([1, 2], ["a", "bc"])
    assert join([Output([1], ["a"]), Output([2, 3], [])]) == Output([1, 2, 3], ["a"])
    assert join([{"a": [1]}, {"b": [2]}]) == {"a": [1], "b": [2]}
    assert join([torch.tensor(1), torch.tensor(2)]).tolist() == [1, 2]


def test_a_difference_beyond_length_names_the_field_and_the_ranks():
    with pytest.raises(ValueError, match=r"data\['x'\]\[0\]: rank 1 has .*\(3,\), but rank 2 has .*\(4,\)"):
        join([None, {"x": (torch.ones(1, 3),)}, {"x": (torch.ones(1, 4),)}])


@pytest.mark.parametrize("seed", range(30))
def test_parts_of_any_two_dtypes_keep_their_values(seed):
    choose = random.Random(seed)
    kinds = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.half, torch.bfloat16, torch.float, torch.double]
    parts = [
        (torch.rand(3, generator=torch.Generator().manual_seed(seed)) * 100).to(dtype)
        if dtype.is_floating_point
        else torch.tensor([choose.randrange(2**40) for _ in range(3)]).to(dtype)
        for dtype in choose.sample(kinds, 2)
    ]
    assert join(parts).tolist() == parts[0].tolist() + parts[1].tolist()


@pytest.mark.parametrize(
    "parts",
    [
        [torch.tensor([2**60 + 1]), torch.tensor([0.5])],
        [np.array([2**60 + 1]), np.array([1], np.uint64)],
        [np.array([1]), np.array(["a"])],
    ],
)
def test_parts_that_no_dtype_holds_are_refused(parts):
    with pytest.raises(ValueError, match=r"int64 on rank 0 and .* on rank 1"):
        join(parts)


def test_one_process_needs_no_group():
    assert gather_all({"x": torch.arange(3), "y": ["a"]}, interleave=True)["x"].tolist() == [0, 1, 2]


DTYPES = (torch.bool, torch.int8, torch.bfloat16, torch.float64, torch.complex64)


def gathers():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    with torch.inference_mode():
        typed = gather_all(tuple(torch.ones(rank, 2, dtype=dtype).t().contiguous().t() for dtype in DTYPES))
    large = gather_all(torch.arange(100_000 * (rank == 1), dtype=torch.float, requires_grad=True))
    with pytest.raises(RuntimeError, match="the same calls") as mixed:
        exchange("a" if rank else "b", None)
    return typed, torch.equal(large, torch.arange(100_000.0)), large.requires_grad, str(mixed.value)


def test_real_ranks_gather_any_dtype_and_size_and_refuse_to_mix_two_gathers():
    for typed, large_is_whole, has_graph, error in run_ranks(gathers, ranks=3).values:
        assert [(part.dtype, part.shape, bool(part.all())) for part in typed] == [(d, (3, 2), True) for d in DTYPES]
        assert large_is_whole and not has_graph
        assert "'a'" in error and "'b'" in error
