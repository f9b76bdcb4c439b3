"""The rendezvous on an in-process store that still holds the keys of earlier attempts."""

import random
from dataclasses import dataclass

import pytest
from torch.distributed import HashStore

from lightning_ddp_guard.store.client import StoreClient
from lightning_ddp_guard.store.rendezvous import MEMBERS, Rendezvous


@dataclass(frozen=True)
class Greeting:
    token: str
    rank: int


def processes(store, size):
    return [Rendezvous(StoreClient("job", store)) for _ in range(size)]


def attempt(store, name, size, generator, steps=None):
    """Let the ranks take turns in a random order, and cut them off after `steps` turns. Returns what each received."""
    first, *_ = ranks = processes(store, size)
    received, members = {}, []
    while len(received) < size and steps != 0:
        steps = steps and steps - 1
        rank = generator.randrange(size)
        me = ranks[rank]
        if message := me.receive(str):
            received[rank] = (message, me.get("verdict", str), me.read("notes", str))
        elif rank:
            me.check_in(Greeting(me.token, rank))
        elif not first.round:
            first.open(Greeting(me.token, 0))
            first.put_first("verdict", name)
            first.post("notes", name)
        else:
            members += first.read(MEMBERS, Greeting, skip=len(members))
            assert {member.token for member in members} <= {process.token for process in ranks}
            if len(members) == size:
                first.send({member.token: f"{name} to {member.rank}" for member in members})
    return received


@pytest.mark.parametrize("seed", range(40))
def test_nothing_that_earlier_attempts_left_is_taken_for_this_ones(seed):
    generator, store = random.Random(seed), HashStore()
    for _ in range(generator.randint(1, 4)):
        attempt(store, "old", generator.randint(1, 6), generator, steps=generator.randint(1, 60))
    size = generator.randint(1, 6)
    assert attempt(store, "new", size, generator) == {n: (f"new to {n}", "new", ["new"]) for n in range(size)}


def test_a_rank_checks_in_once_to_each_round_and_to_none_before_there_is_one():
    first, second, other = processes(HashStore(), 3)
    assert (other.check_in("other"), other.receive(str)) == (False, None)
    for opener in (first, second):
        opener.open("opener")
        assert (other.check_in("other"), other.check_in("other")) == (True, False)
        assert opener.read(MEMBERS, str) == ["opener", "other"]
    assert first.current_round() == second.round != first.round


def test_the_first_value_stays_and_a_message_is_replaced():
    first, other = processes(HashStore(), 2)
    first.open("first")
    other.check_in("other")
    other.put_first("verdict", "early")
    first.put_first("verdict", "late")
    first.send({other.token: "listen"})
    first.send({other.token: "go"})
    assert (first.get("verdict", str), other.receive(str), first.receive(str)) == ("early", "go", None)


def test_a_list_is_read_in_parts_and_keeps_records_that_hold_line_breaks():
    [first] = processes(HashStore(), 1)
    first.open("first")
    for text in ("a\nb", "c\rd", "e"):
        first.post("notes", text)
    assert [first.read("notes", str, skip) for skip in (0, 2, 3)] == [["a\nb", "c\rd", "e"], ["e"], []]
    assert (first.count("notes"), first.count("nothing")) == (3, 0)
