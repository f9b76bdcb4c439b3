"""Whatever the streams' lengths and the skipped batches, the ranks take the steps of one process."""

import itertools
import math
import random

import pytest

from tests.harness import run_ranks
from tests.training import jobs
from tests.training.jobs import BATCH, Plan


def draw(seed, ranks):
    rng = random.Random(seed)
    uneven, data = (
        rng.choice(["finish"] * 3 + ["stop"]),
        rng.choice(["stream", "sized stream", "list", "limited stream"]),
    )
    samples = [rng.randint(3 if uneven == "stop" else 0, 11) for _ in range(ranks)]
    samples[rng.randrange(ranks)] = rng.randint(5, 11)
    batches = [(rank, batch) for rank in range(ranks) for batch in range(math.ceil(samples[rank] / BATCH))]
    scaler, by_all = rng.random() < 0.3, rng.choice([None, None, 0, 1, 2])
    if scaler:  # on one process a scaler loses the accumulated gradients if the last batch is skipped
        by_all, batches = None, []
    return Plan(
        tuple(samples),
        skips=tuple(pair for pair in batches if pair[1] == by_all or rng.random() < 0.15),
        data=data,
        uneven=uneven,
        accumulate=rng.choice([1, 1, 2, 3]),
        clip=rng.choice([None, 0.3]),
        scaler=scaler,
        finds_unused=rng.random() < 0.3,
        val_every=rng.choice([1.0, 2, 1.0 if "stream" in data else 0.5]),
        val_check=rng.random() < 0.6,
        guarded=rng.random() < 0.8,
    )


def run_plans(plans):
    return [jobs.on_ranks(plan) for plan in plans]


def run_alone(plans):
    return [jobs.on_one_process(plan) for plan in plans]


def fresh(rows):
    """After a skipped batch Lightning logs the last row again, and a rank with no batch does not."""
    return [row for row, _ in itertools.groupby(rows)]


def check(plans, ranks):
    everyone, (alone,) = run_ranks(run_plans, plans, ranks=ranks).values, run_ranks(run_alone, plans, ranks=1).values
    for n, plan in enumerate(plans):
        (numbers, rows, *_), (expected, expected_rows, _) = everyone[0][n], alone[n]
        assert all(theirs[n][0] == numbers for theirs in everyone), plan
        assert numbers == {name: pytest.approx(value, abs=2e-6) for name, value in expected.items()}, plan
        assert fresh(rows) == [pytest.approx(row, abs=2e-6) for row in fresh(expected_rows)], plan
        if plan.uneven == "finish" and plan.data != "limited stream":  # each step was run once, and on real data
            assert [len(theirs[n][2]) for theirs in everyone] == [2 * count for count in plan.samples], plan
    return [report for *_, report in everyone[0]]


@pytest.mark.parametrize(
    ("ranks", "seeds"),
    [
        (3, range(12)),
        *(
            pytest.param(ranks, range(100 * ranks, 100 * ranks + 30), marks=[pytest.mark.slow, pytest.mark.sampled])
            for ranks in (2, 4)
        ),
    ],
)
def test_any_lengths_skips_and_accumulation(ranks, seeds):
    check([draw(seed, ranks) for seed in seeds], ranks)


def test_rank_zero_with_no_data_and_batches_that_all_skip_with_their_findings():
    plans = [
        Plan((0, 7), data="list", val_check=False, scaler=True),
        Plan((0, 7), finds_unused=True, accumulate=2),
        Plan((6, 6), skips=((0, 1), (1, 1), (1, 2))),
        Plan((8, 8), skips=((0, 1), (1, 1)), accumulate=2),
        Plan((10, 4), data="list", uneven="stop"),
        Plan((4, 4), data="list"),
    ]
    reports = check(plans, 2)
    first = [report["findings"][0] if report["findings"] else None for report in reports]
    assert [finding and (finding["code"], finding["ranks"], finding["repaired"]) for finding in first] == [
        *[("uneven-batches", [0], True)] * 2,
        *[("batch-skipped", [0, 1], True)] * 2,
        ("dropped-samples", [0], True),
        None,
    ]
    assert (reports[0]["batches"], reports[2]["skipped"]) == ([0, 4], [1, 2])
    assert "skipped 3 batches; the first was batch 1" in first[2]["summary"]
    assert "dropped 3 batches of rank 0" in first[4]["summary"]
