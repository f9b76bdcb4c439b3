"""The roll call and its stop, with threads for ranks, on a store that outlives its attempts as torchrun's does."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import TCPStore

from lightning_ddp_guard import GuardError
from lightning_ddp_guard.preflight.publisher import Publisher
from lightning_ddp_guard.preflight.records import Placement, startup_incident
from lightning_ddp_guard.preflight.rollcall import participant
from lightning_ddp_guard.preflight.rollcall.participant import RollCall
from lightning_ddp_guard.preflight.rollcall.process_group import watching_init


class Job(Publisher):
    """Keeps what the processes of one attempt report, and what they announce for the job."""

    def __init__(self, port, size, limit=60):
        self.port, self.size, self.limit = port, size, limit
        self.reported, self.heard = [], []
        self.has_reported = threading.Event()
        self.announce = self.heard.append
        super().__init__("")

    def report(self, incident, *, for_node, for_job):
        if for_node:
            self.reported.append(incident)
            self.has_reported.set()
        if for_job:
            self.announce(incident)
        return incident

    def attempt(self, ranks, part=RollCall.run):
        """Return None, or the culprits, for each process."""

        def take_part(rank):
            with RollCall(
                Placement(rank, self.size, "127.0.0.1", self.port, "gloo"), self, math.inf, self.limit
            ) as call:
                try:
                    return part(call)
                except GuardError as error:
                    return error.incident.culprits

        with ThreadPoolExecutor(len(ranks)) as pool:
            return list(pool.map(take_part, ranks))

    def assert_one_verdict(self, nodes):
        assert len(self.reported) == nodes
        assert [{incident.run} for incident in self.heard] == [{incident.run for incident in self.reported}]


@pytest.fixture
def port(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setattr(participant, "first_on_node", lambda topic: True)  # each thread stands for a node
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    yield store.port


def fault_of(call):
    return startup_incident([call.place.rank], "it cannot start", "Mend it.")


def test_no_attempt_is_misled_by_what_an_earlier_one_left(port):
    assert Job(port, 3).attempt([2, 1, 0]) == [None] * 3
    assert Job(port, 3, limit=0.2).attempt([0]) == [[1, 2]]  # last time's answers do not count
    assert Job(port, 3, limit=0.2).attempt([1]) == [[0]]  # nor does last time's verdict
    assert Job(port, 3).attempt([1, 1, 0]) == [[1]] * 3
    assert Job(port, 2).attempt([1, 0]) == [None] * 2  # an elastic job may come back smaller


def test_two_coordinators_find_each_other(port):
    assert Job(port, 2).attempt([0, 0]) == [[0], [0]]


def test_a_latecomer_is_told_of_a_stop(port):
    job = Job(port, 4)

    def part(call):
        if call.place.rank == 3:
            job.has_reported.wait(60)
        call.run()

    assert job.attempt([0, 1, 1, 3], part) == [[1]] * 4
    job.assert_one_verdict(nodes=4)


@pytest.mark.parametrize("faulty", [0, 2])
def test_a_process_that_withdraws_stops_the_others_with_its_own_incident(port, faulty):
    job = Job(port, 3)

    def part(call):
        if call.place.rank == faulty:
            call.withdraw(fault_of(call), patience=60)
        call.run()

    assert job.attempt([0, 1, 2], part) == [[faulty]] * 3
    job.assert_one_verdict(nodes=3)


def test_ranks_that_all_fail_in_init_process_group_agree_on_one_verdict(port):
    job, started = Job(port, 4), threading.Barrier(4)

    def part(call):
        call.run()
        started.wait(60)
        with watching_init(call, lambda error: fault_of(call)):
            raise RuntimeError("no backend")

    first, *others = job.attempt([0, 1, 2, 3], part)
    assert (len(first), others) == (1, [first] * 3)
    job.assert_one_verdict(nodes=4)


def test_rank_0_stays_until_another_rank_has_announced_its_verdict(port):
    job, started, order = Job(port, 2), threading.Barrier(2), []
    job.announce = lambda incident: (time.sleep(0.2), order.append("announced"))

    def part(call):
        call.run()
        started.wait(60)
        if call.place.rank == 0:
            job.has_reported.wait(60)
        call.stop(fault_of(call), patience=60)
        order.append("left")

    job.attempt([0, 1], part)
    assert order == ["announced", "left", "left"]


def test_an_error_that_nobody_can_explain_stays_the_scripts(port):
    job = Job(port, 2)

    def part(call):
        call.run()
        with pytest.raises(ZeroDivisionError), watching_init(call):
            raise ZeroDivisionError

    assert job.attempt([0, 1], part) == [None, None]
    assert job.reported == job.heard == []


def test_without_rank_0_every_node_reports_and_rank_1_announces(port):
    job = Job(port, 3, limit=0.1)
    assert job.attempt([1, 2]) == [[0], [0]]
    assert (len(job.reported), [state.rank for incident in job.heard for state in incident.ranks]) == (2, [1])
