"""What nodes tell each other, on a store in this process."""

import pytest
from msgspec.structs import replace
from torch.distributed import HashStore

from lightning_ddp_guard.monitor.node import reports
from lightning_ddp_guard.monitor.node.reports import NodeReport, RankObservation
from lightning_ddp_guard.monitor.watchdog.mailbox import StoreMailbox, aged, change, read
from lightning_ddp_guard.records.state import Call, Frame, RankState
from lightning_ddp_guard.store.client import StoreClient


@pytest.fixture
def client():
    return StoreClient("test", HashStore())


def test_a_report_survives_the_store(client):
    call = Call(3, "all_gather", "float32", 8, shape=(2, 2), site=Frame("caf\udce9.py", 4, user=True))
    states = [RankState(rank, stack=(Frame("a.py", rank),), collectives=(call,), limit=None) for rank in range(3)]
    report = NodeReport("address", [RankObservation(1, True, 0, -1, state) for state in states], 7, ["other"])
    reports.publish(client, 0, report)
    assert reports.fetch(client, 1) == [report]


def test_a_report_of_the_wrong_shape_is_refused(client):
    reports.publish(client, 0, {"keepalive": "address", "observations": [{"state": "pickle"}]})
    with pytest.raises(ValueError, match="observations"):
        reports.fetch(client, 1)


def test_a_change_to_the_mailbox_keeps_one_that_another_node_made_meanwhile(client):
    def pin(mailbox):
        if not mailbox.poll:
            change(client, lambda mailbox: replace(mailbox, poll=1))
        return replace(mailbox, notices={"stop": "1"})

    assert change(client, pin)
    assert read(client) == StoreMailbox(poll=1, notices={"stop": "1"})
    assert not change(client, lambda mailbox: None)


@pytest.mark.parametrize(
    ("is_open", "before", "gone", "after"),
    [
        (True, "waiting", False, "silent"),
        (True, "waiting", True, "dead"),
        (True, "dead", False, "dead"),
        (False, "left", True, "left"),
    ],
)
def test_a_node_that_does_not_answer_is_judged_by_its_last_report(is_open, before, gone, after):
    last = RankState(3, status=before, at_gate=True, can_rescue=True, arrived_ago=1.0)
    state = aged(RankObservation(1, is_open, 0, -1, last), 5.0, gone).state
    assert (state.status, state.stalled_for, state.arrived_ago, state.exited) == (after, 5.0, 6.0, gone)
    assert not state.at_gate
    assert not state.can_rescue
