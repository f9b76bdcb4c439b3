"""Which node announces a stall, with the nodes' looks at the ranks in a fixed order."""

from types import SimpleNamespace

import pytest

from lightning_ddp_guard.monitor.watchdog.stall_warning import StallWarning
from lightning_ddp_guard.records import encode
from lightning_ddp_guard.reporting import events
from tests.diagnosis.test_rules import rank, waiting


class Job:
    """Stands in for the exchange and the clock of every node."""

    def __init__(self):
        self.notices, self.lost, self.now, self.announced = {}, False, 0.0, []

    def node(self, index, generation=1):
        return StallWarning(SimpleNamespace(index=index, generation=generation, ranks=[]), self, 60, f"node {index}")

    def post(self, topic, notice, overwrite):
        self.notices[topic] = encode(notice)

    def emit(self, event, folder, announce, may_repeat):
        if announce:
            self.announced.append((folder, event.kind.value))


def stalled(seconds, **place):
    return [rank(0, age=seconds, **place), waiting(1, age=seconds)]


@pytest.fixture
def job(monkeypatch):
    job = Job()
    monkeypatch.setattr(events, "emit", job.emit)
    return job


@pytest.mark.parametrize(
    ("states", "generation", "is_new"),
    [
        pytest.param(stalled(99), 1, False, id="a look that was under way as it cleared"),
        pytest.param(stalled(199), 1, False, id="a step about as slow"),
        pytest.param(stalled(201), 1, True, id="twice as long"),
        pytest.param(stalled(61, hook="on_validation_end"), 1, True, id="another place"),
        pytest.param(stalled(61), 2, True, id="the next Trainer call"),
    ],
)
def test_another_node_does_not_announce_a_stall_that_has_cleared(states, generation, is_new, job):
    first = job.node(0)
    first.consider(stalled(70), job)
    job.now += 30
    first.check_cleared(job)
    job.node(1, generation).consider(states, job)
    assert job.announced == [("node 0", "stall"), ("node 0", "stall-cleared")] + [("node 1", "stall")] * is_new


def test_only_the_first_node_announces_a_stall_that_is_open_and_its_end(job):
    first, second, third = map(job.node, range(3))
    first.consider(stalled(70), job)
    second.consider(stalled(71), job)
    second.check_cleared(job)
    third.consider(stalled(72), job)
    first.check_cleared(job)
    assert job.announced == [("node 0", "stall"), ("node 0", "stall-cleared")]
