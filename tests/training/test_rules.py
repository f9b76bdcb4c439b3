"""The pure parts: pace, shares, step values and overlaps."""

import itertools
import random

import numpy as np
import pytest

from lightning_ddp_guard.data.checksums import ChecksumSample, overlapping
from lightning_ddp_guard.syncing.logged_values import ABSENT, reduce_columns
from lightning_ddp_guard.training import rules
from lightning_ddp_guard.training.pace import WARM_UP_STEPS, SlowRankDetector


def simulate(delay, ranks=4, steps=400, seed=0, scale=1.0, noise=0.3):
    """`delay(rank, step, ranks)` adds seconds to parts of a step of 100 ms, whose forward begins with a collective.

    Returns the detector when it first names a rank, and that step. The detector is given the seconds so far too."""
    rng, detector, next_timed = random.Random(seed), SlowRankDetector(), 0
    detector.elapsed = detector.timed = 0
    for step in range(steps):
        parts = [{"hooks": 0.01, "data": 0.01, "forward": 0.03, "backward": 0.05} for _ in range(ranks)]
        for rank, own in enumerate(parts):
            extra = delay(rank, step, ranks)
            own |= {name: time * rng.uniform(1 - noise, 1 + noise) + extra.get(name, 0) for name, time in own.items()}
        hooks, data, forward, backward = np.array([list(own.values()) for own in parts]).T * scale
        before = hooks + data
        whole = np.full(ranks, before.max() + forward.max() + backward.max())
        detector.elapsed += whole[0]
        if step < next_timed:
            continue
        detector.timed += 1
        timings = np.stack([before, data, forward + before.max() - before, backward, whole], 1)
        if detector.add(timings) and (pause := detector.steps_to_next_block()):
            next_timed = step + 1 + pause + WARM_UP_STEPS
        if detector.slow_ranks():
            return detector, step + 1
    return detector, None


def step_with(late, size=2):
    """The timings of a step in which the forward of ``late`` takes 100 ms longer."""
    timings = np.tile([0, 0, 0.001, 0.001, 0.102], (size, 1))
    timings[late, 2] += 0.1
    return timings


@pytest.mark.parametrize("size", range(2, 9))
def test_ranks_that_take_turns_to_be_late_are_not_slow_though_every_sample_begins_with_the_same(size):
    detector = SlowRankDetector()
    for _ in range(10):
        for late in itertools.cycle(range(size)):
            if detector.add(step_with(late, size)):
                break
    assert detector.slow_ranks() == []


def first_named(late_ranks):
    """In each step, one of two ranks takes 100 ms longer, or none does. Returns the step and the ranks named in it."""
    detector = SlowRankDetector()
    for step, late in enumerate(late_ranks):
        if detector.add(step_with(late)) and detector.slow_ranks():
            return step + 1, detector.slow_ranks()
    return None


def test_a_straggler_that_moves_at_random_is_not_named_however_long_the_job():
    assert first_named(random.Random(0).choices([0, 1], k=30_000)) is None


def test_a_rank_that_becomes_slow_in_mid_job_is_named():
    assert first_named([[]] * 600 + [1] * 600) == (654, [1])
    step, ranks = first_named(random.Random(0).choices([0, 1], k=1200) + [1] * 600)
    assert step > 1200
    assert ranks == [1]


def on(ranks, **parts):
    return lambda rank, *_: parts if rank in ranks else {}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("delay", "size", "slow", "doing"),
    [
        (on([1], data=0.04), 2, [1], "loading data"),
        (on([0], data=0.04), 4, [0], "loading data"),
        (on([2], forward=0.05), 4, [2], "computing"),
        (on([0], forward=0.05), 2, [0], "computing"),
        (on([1], hooks=0.05), 4, [1], "its hooks and the optimizer"),
        (on([0], forward=0.02, backward=0.03), 4, [0], "computing"),
        (on(range(8, 16), data=0.05), 16, list(range(8, 16)), "loading data"),
        (lambda rank, step, _: {"data": 0.5} if rank == 3 and step % 5 == 0 else {}, 4, [3], "loading data"),
    ],
)
def test_ranks_that_lag_are_named_with_the_cause(delay, size, slow, doing, seed):
    detector, steps = simulate(delay, size, seed=seed)
    assert detector.slow_ranks() == slow
    assert steps >= 60
    assert detector.elapsed >= 9.5
    finding = rules.slow_rank(slow, detector.total(), [f"host{rank // 8}" for rank in range(size)])
    assert f"on host{slow[0] // 8}, " in finding.summary
    assert f"back by {doing}:" in finding.summary


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("size", [2, 3, 16])
@pytest.mark.parametrize(
    "delay",
    [
        on([1], data=0.01),
        on([0], hooks=0.3),
        lambda rank, step, size: {"data": 0.2} if rank == step % size else {},
        lambda rank, step, size: {"forward": 0.2} if rank == step // 20 % size else {},
        lambda rank, step, _: {"backward": random.Random(f"{rank} {step}").expovariate(20)},
        lambda rank, step, _: {"data": 30} if (rank, step) == (1, 100) else {},
    ],
    ids=["slight", "logging", "alternating", "moving", "noise", "one stall"],
)
def test_others_are_not(delay, size, seed):
    assert simulate(delay, size, seed=seed)[1] is None


def test_it_takes_both_sixty_steps_and_ten_seconds_and_gives_the_cost():
    assert simulate(on([1], data=0.1), scale=0.1, noise=0)[1] is None  # 400 steps in 8 s
    detector, steps = simulate(on([1], data=0.1), scale=10, noise=0)
    finding = rules.slow_rank([1], detector.total(), "abcd")
    assert steps == 60
    assert "1.10 s a step, where the usual rank takes 100 ms" in finding.summary
    assert "50% of its time" in finding.detail


def test_a_lag_of_a_few_milliseconds_is_no_slow_rank():
    assert simulate(on([0], forward=0.2), steps=5000, scale=0.02)[1] is None


def test_most_short_steps_are_not_timed():
    detector, steps = simulate(on([1], data=0.1), steps=5000, scale=0.06)
    assert detector.slow_ranks() == [1]
    assert detector.timed < steps / 5


def test_step_values_are_reduced_over_the_ranks_that_logged_them():
    cells = np.array([[1, 1, ABSENT, -5, ABSENT, np.nan], [4, 2, 7, ABSENT, ABSENT, 1], [ABSENT, 3, 9, -6, ABSENT, 1]])
    reduced = reduce_columns(cells, np.array([2.0, 1, 0]), ["mean", "sum", "min", "max", "mean", "mean"])
    assert reduced[:5] == [2, 6, 7, -5, ABSENT]
    assert np.isnan(reduced[5])


@pytest.mark.parametrize("seed", range(20))
def test_own_shuffles_overlap_and_data_with_twins_does_not(seed):
    rng, ranks = random.Random(seed), 3 + seed % 3
    assert overlapping({rank: rng.sample(range(150), 150)[rank::ranks] for rank in range(ranks)}) == list(range(ranks))
    twins = rng.choices(range(rng.choice([50, 500, 5000])), k=150)
    assert overlapping({rank: twins[rank::ranks] for rank in range(ranks)}) == []


def test_the_sample_of_checksums_is_bounded():
    sample = ChecksumSample(workers=2, most_batches=512, most=100)
    for batch in range(1000):
        sample.add(np.arange(10) + 10 * batch)
    assert list(map(len, sample.checksums)) == [50, 50]
