"""The rules for jobs with no Trainer, on made-up states."""

import dataclasses

import pytest

from lightning_ddp_guard.diagnosis.rules import diagnose
from lightning_ddp_guard.diagnosis.rules.stall import worth_a_warning
from lightning_ddp_guard.records import Call, Caller, Facts, Frame, PlainStep
from tests.diagnosis.test_rules import rank, verdict

STEP = Call(0, "all_reduce", name="gradients", via=Caller.BACKWARD, hook=PlainStep.BACKWARD, site=Frame("job.py", 6))
BARRIER = Call(0, "barrier", site=Frame("job.py", 8))
SUM = Call(0, "all_reduce", "float32", 1, site=Frame("job.py", 9))
UNASKED = Facts(unasked=True)


def aside(number, age, **fields):
    """A rank that waits in a subgroup."""
    call = Call(None, "barrier in a subgroup", group="1 of rank 0", number=0)
    return dataclasses.replace(rank(number, status="waiting", age=9999, **fields), collectives=(call,), stalled_for=age)


@pytest.mark.parametrize(("callers", "size", "culprits"), [([1], 2, [1]), ([0], 3, [0]), ([0, 1], 3, [2])])
def test_ranks_that_leave_the_steps_are_blamed_unless_they_are_the_majority(callers, size, culprits):
    states = [rank(number, BARRIER if number in callers else STEP) for number in range(size)]
    assert verdict(*states) == ("mismatch", culprits)


def test_an_all_reduce_differs_from_ddps_only_once_the_job_stands_in_it():
    def on_devices(**fields):
        return verdict(rank(0, SUM, in_flight=1, **fields), rank(1, STEP, STEP, in_flight=2))

    assert on_devices() == ("mismatch", [0])
    assert on_devices(age=1.5) is None
    assert on_devices(unreached=1) is None
    assert verdict(rank(0, SUM), rank(1, STEP)) is None  # it has completed
    assert verdict(rank(0, SUM, status="waiting"), rank(1, STEP), rank(2)) is None  # they wait for rank 2


def test_a_device_is_blamed_only_where_the_journals_show_one_call():
    def advice(other):
        return worth_a_warning([rank(0, BARRIER, in_flight=1), other], 5).advice

    assert "a device or the network" in advice(rank(1, BARRIER, in_flight=1))
    assert "by different calls" in advice(rank(1, reached=1, in_flight=1))


@pytest.mark.parametrize("idle_rank", [{}, {"age": 0.1, "arrived_ago": 10}], ids=["asleep", "polling"])
def test_a_rank_that_waits_for_an_idle_one_has_its_own_limit(idle_rank):
    def states(stage, limit):
        waiter = rank(1, SUM, status="waiting", stage=stage, limit=limit, limit_set=True)
        return rank(0, stage="idle", limit=None, limit_set=True, **idle_rank), waiter

    assert verdict(*states("inference", 4)) == ("stall", [0])
    assert verdict(*states("inference", 20)) is None
    assert worth_a_warning(states("inference", 20), 5).culprits == [0]
    assert (diagnose(states("idle", None)), worth_a_warning(states("idle", None), 5)) == (None, None)


def test_the_default_limit_leaves_a_wait_the_timeout_that_the_script_gave_it():
    late, patient = rank(0, age=3000), Facts(timeouts=(0, 7200))
    assert verdict(late, aside(1, 3000)) == ("stall", [0])
    assert verdict(late, aside(1, 3000, facts=patient)) is None
    assert verdict(late, rank(1, BARRIER, status="waiting", age=3000, facts=patient)) == ("stall", [0])
    assert verdict(late, rank(1, BARRIER, status="waiting", age=3000, facts=Facts(timeouts=(7200, 7200)))) is None
    assert verdict(rank(0, age=3000, limit_set=True), aside(1, 3000, facts=patient)) == ("stall", [0])


def test_a_rank_is_not_late_for_a_subgroup_that_goes_on_without_it():
    assert verdict(rank(0, age=3000), aside(1, 0.3)) is None
    assert verdict(rank(0, age=3000), rank(1, age=3000, stalled_for=2, in_flight=1)) is None  # DDP's, on a device


def test_a_pause_before_training_is_worth_a_warning_only_if_a_rank_waits():
    paused = rank(0, facts=UNASKED)
    assert worth_a_warning([paused, rank(1, facts=UNASKED)], 5) is None
    assert worth_a_warning([paused, rank(1, BARRIER, status="waiting", facts=UNASKED)], 5).culprits == [0]
    assert worth_a_warning([rank(0, facts=UNASKED, backwards=1)], 5).culprits == [0]


def test_a_death_that_nobody_minds_stops_no_unedited_script():
    dead = rank(0, status="dead", facts=UNASKED)
    assert verdict(dead, rank(1)) is None
    assert verdict(dead, rank(1, BARRIER, status="waiting")) == ("rank_lost", [0])
    assert verdict(dataclasses.replace(dead, error="Segmentation fault"), rank(1)) == ("rank_lost", [0])
