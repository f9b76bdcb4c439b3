"""The rules on made-up states."""

import dataclasses
import random
import re

import pytest

from lightning_ddp_guard.diagnosis.rules import diagnose
from lightning_ddp_guard.diagnosis.rules.release import Release, release
from lightning_ddp_guard.diagnosis.rules.rescuer import choose_rescuer, refuse_joint_rescue
from lightning_ddp_guard.diagnosis.rules.stall import worth_a_warning
from lightning_ddp_guard.records.codec import decode, encode
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.records.state import Call, Facts, Frame, RankState
from lightning_ddp_guard.reporting.message import render

GATHER = Call(0, "all_gather", "float32", 8, name="loss", site=Frame("train.py", 41, user=True), stage="validation")


def rank(number, *calls, age=10.0, **fields):
    calls = tuple(dataclasses.replace(call, seq=seq) for seq, call in enumerate(calls))
    defaults = {"stage": "validation", "limit": 1800.0, "stalled_for": age, "arrived_ago": age, "reached": len(calls)}
    return RankState(number, collectives=calls, **defaults | fields)


def waiting(number, *calls, **fields):
    return rank(number, *calls or (GATHER,), status="waiting", at_gate=True, **fields)


def verdict(*states):
    incident = diagnose(states)
    return incident and (incident.kind, incident.culprits)


@pytest.mark.parametrize("seed", range(60))
def test_the_minority_is_blamed_at_the_first_divergence_and_the_message_fits_a_screen(seed):
    rng = random.Random(seed)
    size, before = rng.choice((3, 4, 16, 1024)), rng.randrange(4)
    odd = sorted(rng.sample(range(size), rng.randint(1, (size - 1) // 2)))
    change = rng.choice([{"op": "barrier"}, {"dtype": "int32"}, {"name": "other"}, None])
    states = []
    for number in range(size):
        wrong = dataclasses.replace(GATHER, **change or {"count": 9 + number})
        later = dataclasses.replace(GATHER, count=rng.randrange(99))
        states.append(waiting(number, *[GATHER] * before, wrong if number in odd else GATHER, later))

    incident = diagnose(states)
    assert (incident.kind, incident.culprits, incident.divergence) == ("mismatch", odd, before)
    assert len(render(incident).splitlines()) <= 24
    assert size > 16 or decode(Incident, encode(incident)) == incident


@pytest.mark.parametrize("seed", range(60))
def test_ranks_that_agree_and_are_within_their_limits_are_left_alone(seed):
    rng, states = random.Random(seed), []
    for number in range(rng.randint(1, 9)):
        vague = {rng.choice(["count", "root"]): None, "name": rng.choice(["", "loss"]), "shape": (rng.randrange(9),)}
        calls = [dataclasses.replace(GATHER, **vague, site=Frame("a.py", number))] * rng.randrange(4)
        status = rng.choice(["running", "waiting", "silent"])
        states.append(rank(number, *calls, status=status, limit=60.0, limit_set=True, age=rng.uniform(0, 60)))
    assert diagnose(states) is None


def test_a_vague_call_does_not_bridge_two_that_differ():
    calls = [dataclasses.replace(GATHER, count=count) for count in (None, 1, 2)]
    assert diagnose([waiting(number, call) for number, call in enumerate(calls)]).kind == "mismatch"


def test_sides_that_differ_only_in_calls_after_their_first_are_a_mismatch():
    calls = [Call(0, "broadcast", "float32"), Call(0, "broadcast", count=1), Call(0, "broadcast", count=2)]
    assert verdict(*(waiting(number, call) for number, call in enumerate(calls))) == ("mismatch", [2])


def test_a_latecomer_is_given_a_moment_to_break_the_tie():
    other = dataclasses.replace(GATHER, count=1)
    assert verdict(waiting(0, age=0.5), waiting(1, other, age=0.5), rank(2)) is None
    assert verdict(waiting(0), waiting(1, other), rank(2)) == ("mismatch", [0, 1])


def test_the_limit_is_that_of_the_awaited_ranks_stage():
    impatient = waiting(1, stage="train", limit=5.0, limit_set=True, age=100)
    assert verdict(rank(0, age=100), impatient) is None
    assert verdict(rank(0, age=100, limit=60.0), impatient) == ("stall", [0])
    assert verdict(rank(0, age=1e9, limit=None), waiting(1, age=1e9)) is None


def test_only_a_set_limit_applies_while_nobody_waits():
    assert verdict(rank(0, age=9999), rank(1, age=9999)) is None
    assert verdict(*(rank(n, limit=5.0, limit_set=True, stalled_for=5.1 - n / 5) for n in range(2))) == (
        "stall",
        [0, 1],
    )


def test_time_spent_waiting_unseen_does_not_count_once_the_other_has_arrived():
    waited = rank(1, GATHER, stage="train", limit=5.0, limit_set=True, age=100)
    assert verdict(rank(0, GATHER, age=1), waited) is None


def test_a_silent_rank_is_a_stall_until_a_connection_is_lost_too():
    assert verdict(rank(0, status="silent"), waiting(1)) is None
    witness = rank(1, GATHER, status="failed", error="closed", link_error=True)
    assert verdict(rank(0, status="silent"), witness) == ("rank_lost", [0])


def test_an_exception_counts_once_somebody_waits_or_the_rank_exits():
    failed = rank(0, status="failed", error="ValueError")
    assert verdict(failed, rank(1)) is None
    assert verdict(failed, rank(1, status="failed", error="ValueError", exited=True)) is None
    assert verdict(failed, waiting(1)) == ("rank_failed", [0])
    assert verdict(dataclasses.replace(failed, exited=True), rank(1)) == ("rank_failed", [0])


def test_an_interrupted_job_gets_no_verdict():
    assert verdict(rank(0, Call(0, "barrier"), status="interrupted"), waiting(1)) is None


def test_who_left_and_who_stayed_is_decided_by_their_numbers():
    assert verdict(rank(0, status="left"), waiting(1), waiting(2)) == ("mismatch", [0])
    assert verdict(waiting(0), rank(1, status="left"), rank(2, status="left")) == ("mismatch", [0])


def test_idle_waiters_get_neither_a_warning_nor_the_default_limit():
    states = [rank(0, age=9999), waiting(1, stage="idle", limit=None, age=9999)]
    assert (diagnose(states), worth_a_warning(states, 60)) == (None, None)
    assert worth_a_warning([rank(0, age=61), waiting(1, age=61)], 60).culprits == [0]


def test_a_gate_opens_when_it_alone_is_in_the_way():
    assert release([waiting(0), rank(1, GATHER)]) == Release(1, unseen=True)
    assert release([waiting(0), rank(1, status="waiting")]) == Release(1)
    assert release([waiting(0), rank(1)]) is None
    assert release([waiting(0), waiting(1, Call(0, "barrier"))]) is None


def on_nccl(number, reached, in_flight, **fields):
    return rank(number, reached=reached, in_flight=in_flight, **{"stage": "train", "can_rescue": True} | fields)


def test_a_hang_on_the_devices_needs_no_limit_of_the_users_and_a_free_device_shows_the_culprit():
    hung = [on_nccl(number, 9, 2, age=2000) for number in range(3)]
    assert verdict(*hung) == ("stall", [0, 1, 2])
    assert "a device or the network" in diagnose(hung).advice
    assert verdict(*hung[:2], on_nccl(2, 7, 0, age=2000)) == ("stall", [2])
    assert verdict(*(on_nccl(number, 9, 0, age=2000) for number in range(3))) is None


def test_the_rescuer_is_the_rank_whose_device_is_free_even_if_it_is_the_culprit():
    def rescuer(*states):
        return choose_rescuer(Incident("rank_failed", [1], "train", "", "", ranks=states))[0]

    assert rescuer(on_nccl(0, 9, 1), on_nccl(1, 8, 0, status="failed")) == 1
    assert rescuer(on_nccl(0, 8, 0), on_nccl(1, 8, 0, status="failed")) == 1  # rank 0 is about to reduce gradients
    assert rescuer(on_nccl(0, 9, 0, status="waiting", at_gate=True), on_nccl(1, 8, 0, status="failed")) == 0
    assert rescuer(on_nccl(0, 9, None), on_nccl(1, 8, None, status="failed")) == 0


def test_a_rank_that_returned_with_a_backend_error_is_no_waiter():
    assert verdict(rank(0, status="left"), rank(1, GATHER, status="left", link_error=True)) is None


def in_group(number, group, made, **fields):
    """Waiting in the latest of the calls that it has `made` in each group."""
    call = Call(None, "all_reduce in a subgroup", group=group, number=made[group] - 1, site=GATHER.site)
    state = rank(number, status="waiting", groups=tuple(made.items()), **fields)
    return dataclasses.replace(state, collectives=(call,))


def test_a_member_that_went_past_a_subgroups_call_is_named_once_the_job_stands():
    def job(age):
        present = [in_group(number, "experts", {"experts": 1}, age=age) for number in (1, 3)]
        return [waiting(0, age=age), present[0], waiting(2, age=age, groups=(("experts", 0),)), present[1]]

    assert verdict(*job(age=5)) == ("mismatch", [2])
    assert verdict(*job(age=1)) is None


def test_a_chain_of_waits_across_groups_is_no_deadlock_and_ends_at_the_rank_that_runs():
    chain = [in_group(0, "a", {"a": 1}, age=2000), in_group(1, "b", {"a": 0, "b": 1}, age=2000)]
    assert verdict(*chain, rank(2, age=2000, groups=(("b", 0),))) == ("stall", [2])
    chain = [dataclasses.replace(state, stalled_for=10) for state in chain]
    assert verdict(*chain, in_group(2, "b", {"b": 1})) is None  # a slow transfer


def test_ranks_rescue_together_only_if_all_are_at_a_gate_with_the_same_calls_behind_them():
    def refusal(*states):
        return refuse_joint_rescue(Incident("mismatch", [1], "validation", "", "", ranks=states))

    at_gate = waiting(0, can_rescue=True)
    assert not refusal(at_gate, rank(1, status="failed", can_rescue=True))
    assert refusal(at_gate, rank(1, GATHER, status="failed", can_rescue=True))
    assert refusal(at_gate, rank(1, can_rescue=True))
    assert refusal(at_gate, rank(1, status="dead"))


def enqueued(number, unreached=0, **fields):
    """It has enqueued one collective, which no device has completed."""
    return rank(number, GATHER, **{"in_flight": 1, "unreached": unreached} | fields)


def test_a_rank_that_raised_in_the_same_collective_is_named_unless_the_wait_may_be_for_another():
    failed = enqueued(1, status="failed", error="RuntimeError")
    assert verdict(enqueued(0), failed) == ("rank_failed", [1])
    assert verdict(enqueued(0, age=1.5), failed) is None
    assert verdict(enqueued(0), dataclasses.replace(failed, stalled_for=1.5)) is None
    assert verdict(enqueued(0), failed, enqueued(2, unreached=1)) is None
    assert verdict(enqueued(0), failed, rank(2, in_flight=0)) is None


@pytest.mark.parametrize("seed", range(20))
def test_exactly_the_devices_that_have_not_come_to_the_collective_are_blamed(seed):
    rng = random.Random(seed)
    size, in_flight = rng.randint(2, 9), rng.randint(1, 5)
    stuck = sorted(rng.sample(range(size), rng.randint(1, size)))
    unreached = [in_flight if number in stuck else rng.randrange(in_flight) for number in range(size)]
    states = [enqueued(number, unreached[number], in_flight=in_flight, age=2000) for number in range(size)]
    assert verdict(*states) == ("stall", stuck)
    assert verdict(*(dataclasses.replace(state, stalled_for=1000) for state in states)) is None


def test_an_abort_on_nccl_is_no_proof_of_a_mismatch():
    vague = dataclasses.replace(GATHER, count=None)
    on_gloo = [waiting(0), rank(1, vague, status="dead", error="Aborted")]
    assert verdict(*on_gloo) == ("mismatch", [0, 1])
    assert verdict(*(dataclasses.replace(state, in_flight=1) for state in on_gloo)) == ("rank_lost", [1])


def test_a_rank_whose_device_has_failed_is_the_last_to_be_asked_for_a_rescue():
    failed = rank(1, status="failed", failure="device-assert", can_rescue=True, in_flight=0, stage="train")
    running = rank(0, can_rescue=True, in_flight=0, stage="train")
    assert choose_rescuer(Incident("rank_failed", [1], "train", "", "", ranks=(running, failed))) == (0, "")


def test_a_rank_whose_tensor_goes_to_the_other_backend_of_the_world_group_is_named():
    call = Call(None, "all_reduce", group="world on cpu", number=0, device="cpu")
    astray = dataclasses.replace(rank(1, status="waiting", groups=(("world on cpu", 1),)), collectives=(call,))
    assert verdict(enqueued(0), astray) == ("mismatch", [1])


@pytest.mark.parametrize("seed", range(40))
def test_a_warning_names_a_limit_exactly_if_the_job_is_stopped_there(seed):
    rng = random.Random(seed)
    is_set, is_awaited, own_timeout = rng.random() < 0.3, rng.random() < 0.5, rng.choice([0.0, 100.0])

    def after(seconds):
        fields = {"age": seconds, "limit": 30.0, "limit_set": is_set, "facts": Facts(timeouts=(own_timeout,) * 2)}
        return [rank(0, **fields), (waiting if is_awaited else rank)(1, **fields)]

    advice = worth_a_warning(after(10), 5).advice
    if is_set or is_awaited:
        limit = int(re.search(r"The limit is (\d+) s", advice)[1])
        assert (diagnose(after(limit - 1)), diagnose(after(limit + 1)).kind) == (None, "stall")
    else:
        assert 'nothing will stop the job. To have it stopped, set stage_timeouts["validation"]' in advice
        assert ("The limit is" in advice, diagnose(after(1e6))) == (False, None)
