"""The roll call itself, with threads for ranks, on a store that outlives its attempts as torchrun's does."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import TCPStore

from lightning_ddp_guard import GuardError
from lightning_ddp_guard.preflight.records import Seat
from lightning_ddp_guard.preflight.rollcall import RollCall
from lightning_ddp_guard.preflight.voice import Voice


class Silent(Voice):
    def report(self, incident, **_):
        return incident


@pytest.fixture
def port():
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    yield store.port


def attempt(port, size, ranks, limit=60):
    """Return None, or the culprits, for each process."""

    def take_part(rank):
        with RollCall(Seat(rank, size, "127.0.0.1", port, "gloo"), Silent(""), math.inf, limit) as call:
            try:
                return call.run()
            except GuardError as error:
                return error.incident.culprits

    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(take_part, ranks))


def test_no_attempt_is_misled_by_what_an_earlier_one_left(port):
    assert attempt(port, 3, [2, 1, 0]) == [None] * 3
    assert attempt(port, 3, [0], limit=0.2) == [[1, 2]]  # last time's answers do not count
    assert attempt(port, 3, [1], limit=0.2) == [[0]]  # nor does last time's verdict
    assert attempt(port, 3, [1, 1, 0]) == [[1]] * 3
    assert attempt(port, 2, [1, 0]) == [None] * 2  # an elastic job may come back smaller


def test_two_leaders_find_each_other(port):
    assert attempt(port, 2, [0, 0]) == [[0], [0]]
