"""Every hint has a condition: no incident, of any states, gives advice that its own evidence contradicts."""

import random
from collections import Counter

import pytest

from lightning_ddp_guard.diagnosis.rules import diagnose
from lightning_ddp_guard.records import Call, Caller, Checking, Facts, Frame, RankState, Stage
from lightning_ddp_guard.reporting.message import render
from tests.diagnosis.test_rules import GATHER, rank, waiting

SITE = Frame("train.py", 41, "step", user=True)
OWN = "the values logged in validation"


def random_call(rng):
    via = rng.choice([*Caller, *[Caller.GUARD, Caller.BACKWARD, Caller.LOG, Caller.NEXT_BATCH] * 3])
    name = OWN if via == Caller.GUARD else rng.choice(["", "loss", "self.accuracy"])
    has_site = via == Caller.DIRECT or (via != Caller.BACKWARD and rng.random() < 0.3)
    return Call(
        0,
        rng.choice(["all_gather", "all_reduce", "broadcast"]),
        count=rng.choice([1, 2]),
        name=name,
        via=via,
        site=SITE if has_site else None,
        stage=rng.choice([Stage.TRAIN, Stage.VALIDATION]),
        hook=rng.choice(["", "on_train_end"]),
        batch=rng.choice([None, 0, 1]),
    )


def random_job(rng):
    calls, checking, all_ran_backward = [random_call(rng), random_call(rng)], rng.choice(["", *Checking]), rng.random()
    states, train_check = [], rng.random() < 0.5
    for number in range(rng.randint(2, 4)):
        status = rng.choice([*["waiting"] * 8, "running", "silent", "failed", "left", "dead"])
        fields = {name: rng.randrange(2) for name in ("train_passes", "eval_passes", "eval_batches")}
        should_stop, plain_backward = rng.random() < 0.2, rng.choice([None, None, SITE])
        facts = Facts(checking, should_stop=should_stop, plain_backward=plain_backward, train_check=train_check)
        fields |= {"facts": facts, "backwards": 3 if all_ran_backward < 0.5 else rng.choice([2, 3])}
        fields |= {"stack": rng.choice([(), (SITE,)]), "exit_status": rng.choice([None, -9, 3, -1])}
        made = [rng.choice(calls)] * (status == "waiting")
        states.append(rank(number, *made, status=status, error="Error" * (status == "failed"), age=2000, **fields))
    return states


# Words of a hint, and what must be true of the states for it to be given.
CONDITIONS = {
    "ValSyncCheck() repairs": lambda states: states[0].facts.val_check == Checking.ABSENT,
    "TrainSyncCheck()": lambda states: states[0].facts.val_check and not states[0].facts.train_check,
    "repair=True": lambda states: states[0].facts.val_check == Checking.AUDITS,
    "must run backward": lambda states: len({state.backwards for state in states}) > 1,
    "manual_backward": lambda states: any(state.facts.plain_backward for state in states),
    "should_stop": lambda states: any(state.facts.should_stop for state in states),
    "The stack shows": lambda states: any(state.stack for state in states),
    "line shown": lambda states: any(call.site for state in states for call in state.collectives),
    "SIGKILL": lambda states: any(state.exit_status == -9 for state in states),
    "The backend aborted": lambda states: False,  # none of these ranks is
}


def test_no_hint_is_given_without_its_evidence():
    rng, given = random.Random(0), Counter()
    for _ in range(6000):
        states = random_job(rng)
        if (incident := diagnose(states)) is None:
            continue
        message = " ".join(render(incident).split())
        for words, holds in CONDITIONS.items():
            given[words] += words in message
            assert words not in message or holds(states), (message, states)
        assert ("Stack of rank" in message) <= any(states[culprit].stack for culprit in incident.culprits)
        assert incident.location is None or incident.location.line == SITE.line
        for row in incident.rows:
            assert OWN not in row.cells or "ddp-guard's own exchange" in row.cells[0], message
        for state in states:
            if state.last_call and state.last_call.via == Caller.GUARD:
                assert not incident.summary.startswith(f"rank {state.rank} called a collective"), message
    assert [words for words, times in given.items() if not times] == ["The backend aborted"]


def test_lightnings_own_calls_that_differ_get_no_guess():
    calls = [Call(0, op, via=Caller.LIGHTNING) for op in ("barrier", "broadcast")]
    assert "the cause is unknown" in diagnose([waiting(n, call) for n, call in enumerate(calls)]).advice


@pytest.mark.parametrize(
    ("error", "status", "summary", "words"),
    [
        ("", -9, "rank 0 died (exit status -9)", "out-of-memory killer"),
        ("", 3, "rank 0 died (exit status 3)", "os._exit"),
        ("Bus error", None, "rank 0 died (Bus error)", "/dev/shm"),
        ("", None, "rank 0 died", "The cause is unknown"),
    ],
)
def test_a_death_is_explained_by_its_exit_status(error, status, summary, words):
    incident = diagnose([rank(0, status="dead", error=error, exit_status=status), waiting(1)])
    assert incident.summary == summary
    assert words in incident.advice


def owing(number, at=(5, 1), cut_by="", **fields):
    facts = Facts(no_gradient=("head.weight",), no_gradient_at=at, backward_error=cut_by)
    return RankState(
        number, **{"status": "waiting", "stalled_for": 9, "reached": 2, "backwards": 5} | fields, facts=facts
    )


def test_a_missing_gradient_stops_the_job_only_if_another_rank_got_further_in_that_backward():
    reducing = rank(0, GATHER, GATHER, backwards=5)
    assert diagnose([reducing, owing(1)]).summary == "the parameter head.weight got no gradient on rank 1"
    assert diagnose([reducing, owing(1, status="running")]) is None  # it may yet run a second backward
    assert diagnose([rank(0, GATHER, backwards=5), owing(1)]) is None  # rank 0 may be about to miss it too
    assert diagnose([owing(0), owing(1)]) is None
    assert diagnose([owing(0, at=(7, 3), backwards=7, reached=4), owing(1)]) is None  # a host that runs ahead
    assert diagnose([reducing, owing(1, backwards=6)]) is None


def test_an_error_in_backward_is_the_cause_whether_or_not_it_was_caught():
    reducing = rank(0, GATHER, GATHER, GATHER, backwards=5)
    caught = diagnose([reducing, owing(1, cut_by="KeyError")])
    assert caught.summary == "the backward of rank 1 was cut short by KeyError, which was caught"
    uncaught = diagnose([reducing, owing(1, cut_by="KeyError", status="failed", error="KeyError")])
    assert uncaught.summary == "rank 1 raised KeyError"
