"""The resumed run is the unbroken run."""

import functools
import random

import pytest
from lightning.pytorch.strategies import DDPStrategy

from tests.harness import run_ranks
from tests.resuming import jobs
from tests.resuming.jobs import BATCHES, EPOCHS, Fault

slow = pytest.mark.slow


@functools.cache
def unbroken(ranks, **options):
    return [state for state, _ in run_ranks(jobs.call, options, ranks=ranks).values]


def resumed_after(fault, folder, ranks=2, **options):
    broken = run_ranks(jobs.call, options, fault, ranks=ranks, folder=folder)
    assert broken.incident["rescue"].startswith("Training state saved"), broken.output
    outcome = run_ranks(jobs.call, options, ranks=ranks, folder=folder)
    assert outcome.codes == [0] * ranks, outcome.output
    assert [outcome.returned[rank][0] for rank in range(ranks)] == unbroken(ranks, **options), outcome.output
    return outcome


def test_a_fault_while_gradients_accumulate_changes_no_bit_and_the_skipped_samples_are_not_loaded(tmp_path):
    outcome = resumed_after(Fault("raise", "backward", batch=4), tmp_path)
    assert outcome.output.count("rescue.ckpt (epoch 1, step 4), the furthest sound checkpoint") == 1
    assert "may differ" not in outcome.output
    assert outcome.returned[0][1] == 2 * (BATCHES * (EPOCHS - 1) - 3)
    assert not (tmp_path / "reports" / "resume").exists()


def draw(seed):
    rng = random.Random(seed)
    kind = ["raise", "kill", "extra", "sleep"][seed % 4]
    hooks = ["batch start", "backward", "batch end"]
    hook = rng.choice(hooks if kind == "sleep" else [*hooks, "validation", "epoch start", "epoch end"])
    epoch = rng.randrange(hook == "epoch start", EPOCHS)
    batch = {"validation": 1, "epoch start": None, "epoch end": None}.get(hook, rng.randrange(3 * (not epoch), BATCHES))
    options = {"data": rng.choice(["shuffled", "own order", "stream", "stateful"]), "noisy": kind != "kill"}
    if kind == "kill" and options["data"] == "own order":
        options["data"] = "shuffled"
    return Fault(kind, hook, epoch, batch), options


@slow
@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(12))
def test_faults_of_every_kind_at_random_steps(seed, tmp_path):
    fault, options = draw(seed)
    resumed_after(fault, tmp_path, **options)


@slow
def test_a_rank_that_had_not_started_the_epoch_keeps_its_generators_and_its_loader(tmp_path):
    resumed_after(Fault("raise", "epoch start"), tmp_path, data="stateful")


@slow
def test_three_ranks_sum_their_gradients_in_the_same_order_after_a_resume(tmp_path):
    resumed_after(Fault("raise", "batch start", batch=3), tmp_path, ranks=3)


@slow
@pytest.mark.parametrize("epoch", [0, 1])
def test_workers_skip_too_and_one_line_says_what_may_differ(epoch, tmp_path):
    outcome = resumed_after(Fault("raise", "batch start", epoch, 5), tmp_path, data="workers")
    assert outcome.output.count("may differ from an unbroken run: any random draws in DataLoader workers") == 1


@slow
def test_a_dead_ranks_generator_is_said_to_be_lost(tmp_path):
    run_ranks(jobs.fit, Fault("kill", "batch start", batch=3), folder=tmp_path)
    outcome = run_ranks(jobs.fit, folder=tmp_path)
    assert "unbroken run: the random generators of rank 1, which were lost;" in outcome.output, outcome.output
    assert "running averages of rank 1, which were lost, and are taken from rank 0." in outcome.output
    assert outcome.returned[0][0][1:] == unbroken(2)[0][1:]


@slow
def test_another_number_of_ranks_goes_on_and_says_so(tmp_path):
    run_ranks(jobs.call, {"data": "stream"}, Fault("raise", "batch start", batch=3), folder=tmp_path)
    outcome = run_ranks(jobs.call, {"data": "stream"}, ranks=3, folder=tmp_path)
    assert "since there are 3 ranks, and were 2" in outcome.output
    assert outcome.codes == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "count"),
    [
        pytest.param({"every": 2}, 4, id="by step"),
        pytest.param({}, EPOCHS, marks=slow, id="by epoch"),
        pytest.param({"val_check_interval": 2}, 8, marks=slow, id="after a validation in mid-accumulation"),
        pytest.param({"every": 1, "data": "stateful"}, 9, marks=slow, id="a loader with a state"),
        pytest.param({"data": "stateful"}, EPOCHS, marks=slow, id="the same by epoch"),
        pytest.param({"every": 2, "max_steps": 7, "max_epochs": -1, "data": "stream"}, 3, marks=slow, id="max_steps"),
    ],
)
def test_so_does_a_run_from_any_of_lightnings_own_checkpoints(options, count):
    for same in run_ranks(jobs.from_every_checkpoint, options, timeout=200).values:
        assert list(same.values()) == [True] * count, same


def on_stock():
    return jobs.fit(strategy=DDPStrategy())[0]


@slow
def test_resume_changes_nothing_in_an_unbroken_run():
    assert run_ranks(on_stock).values == unbroken(2)
