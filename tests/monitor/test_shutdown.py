"""The shutdown machine under seeded interleavings of deaths, freezes, signals, rescues and a lost store."""

import functools
import threading

import pytest

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.monitor.shutdown.executor import Executor
from lightning_ddp_guard.monitor.shutdown.machine import State, step
from lightning_ddp_guard.monitor.shutdown.vocabulary import Action, StopEvent, StopPhase
from tests.monitor.simulated_job import HORIZON, NEVER, SHORT, Job

SEEDS = range(500)
UNHURRIED = (StopPhase.WATCHING, StopPhase.STANDING_ASIDE, StopPhase.CLOSED, StopPhase.GONE)


@functools.cache
def jobs():
    return [(seed, Job(seed).run()) for seed in SEEDS]


def survives(rank):
    return rank.freezes_at == NEVER and rank.state.phase is StopPhase.GONE


def undisturbed(job):
    """Nothing is lost while the job stops, though ranks may raise, be signalled, or be stuck."""
    return job.store_lost_at == NEVER and all(rank.dies_at == rank.freezes_at == NEVER for rank in job.ranks)


def test_every_rank_that_can_run_goes():
    for seed, job in jobs():
        assert job.now < HORIZON, seed
        assert not [rank.number for rank in job.ranks if job.runs(rank)], seed


def test_a_rank_that_is_stuck_is_ended_with_status_1():
    stuck = [(seed, rank) for seed, job in jobs() for rank in job.ranks if rank.is_stuck and survives(rank)]
    assert len(stuck) > 50
    assert [seed for seed, rank in stuck if rank.status != 1] == []


def test_no_rank_is_let_go_before_there_is_a_report():
    assert sum(len(job.releases) for _, job in jobs()) > 1000
    assert [seed for seed, job in jobs() if not all(reported for reported, _ in job.releases)] == []


def test_there_is_one_report_and_one_notification_however_many_nodes_find_the_fault():
    stopped = [(seed, job) for seed, job in jobs() if undisturbed(job) and job.releases]
    assert sum(len(job.nodes) > 1 for _, job in stopped) > 20
    assert [seed for seed, job in stopped if (len(job.writers), job.notified) != (1, 1)] == []


def test_a_rank_stands_in_for_a_lost_reporter_and_never_overwrites_its_report():
    stand_ins = 0
    for seed, job in jobs():
        reporters = {node.notices["stop"][0] for node in job.nodes if "stop" in node.notices}
        assert len(job.writers - reporters) <= 1, seed
        assert job.report in reporters or not job.writers & reporters, seed
        stand_ins += job.report is not None and job.report not in reporters
    assert stand_ins > 10


def test_a_node_prints_once_before_any_of_its_ranks_is_let_go():
    for seed, job in jobs():
        for node in job.nodes:
            assert node.printed == 1 if "over" in node.notices else node.printed <= 1, seed


def test_no_rank_is_let_go_during_a_rescue_that_can_succeed():
    rescued = 0
    for seed, job in jobs():
        rescuer = None if job.rescuer is None else job.ranks[job.rescuer]
        is_able = rescuer and survives(rescuer) and rescuer.returns_at == NEVER and job.save_takes < SHORT.rescue
        if is_able and job.store_lost_at == NEVER:
            assert all(saved for _, saved in job.releases), seed
            rescued += job.saved
    assert rescued > 50


def test_the_report_is_on_disk_before_any_rank_begins_a_rescue():
    rescues = [(seed, job) for seed, job in jobs() if undisturbed(job) and job.report_before_rescue is not None]
    assert sum(job.rescuer != job.report for _, job in rescues) > 30
    assert [seed for seed, job in rescues if not job.report_before_rescue] == []


def test_with_no_fault_nothing_is_halted_printed_or_ended():
    for seed in range(100):
        job = Job(seed, faulty=False).run()
        assert all(rank.state.phase is StopPhase.GONE and rank.status is None for rank in job.ranks), seed
        assert job.report is None
        assert not any(node.halted or node.printed for node in job.nodes)


def settle(events, state=None, now=0.0):
    state, done = state or State(), []
    while (result := step(state, events, now, TIMING))[0] != state:
        state = result[0]
        done += result[1]
    return state, done


def test_a_signal_alone_is_lightnings_to_handle():
    assert settle({StopEvent.SIGNAL}) == (State(StopPhase.STANDING_ASIDE), [])


def test_a_signal_after_a_death_waits_for_the_verdict_but_not_for_ever():
    doubting, _ = settle({StopEvent.SIGNAL, StopEvent.PEER_DEAD})
    assert doubting == State(StopPhase.DOUBTING, TIMING.doubt)
    assert settle({StopEvent.SIGNAL, StopEvent.FAULT, StopEvent.NO_STORE}, doubting)[0].phase is StopPhase.COLLECTING
    assert settle({StopEvent.SIGNAL}, doubting, now=TIMING.doubt + 1)[0].phase is StopPhase.STANDING_ASIDE


def test_a_rank_that_raised_stays_longer_where_only_its_device_may_be_free():
    assert settle({StopEvent.RAISED})[0] == State(StopPhase.LINGERING, TIMING.linger)
    assert settle({StopEvent.RAISED, StopEvent.MAY_RESCUE})[0] == State(StopPhase.LINGERING, TIMING.linger_to_rescue)
    assert settle({StopEvent.RAISED, StopEvent.MAY_RESCUE, StopEvent.SIGNAL})[0].phase is StopPhase.CLOSED


def test_the_reporter_writes_the_report_before_it_rescues():
    alone = {StopEvent.FAULT, StopEvent.NO_STORE, StopEvent.REPORTS, StopEvent.RESCUES, StopEvent.TASK_DONE}
    state, done = settle(alone)
    assert state.phase is StopPhase.RELEASED
    assert done.index(Action.HALT) < done.index(Action.WRITE_REPORT) < done.index(Action.SAVE_CHECKPOINT)


def test_a_rank_that_returned_well_does_not_exit_0_from_a_stopped_job():
    events = {StopEvent.EXITING, StopEvent.STOP, StopEvent.OVER, StopEvent.ENDED_WELL}
    assert settle(events, State(StopPhase.CLOSED)) == (State(StopPhase.GONE), [Action.EXIT])


@pytest.mark.parametrize("phase", [phase for phase in StopPhase if phase not in UNHURRIED])
def test_a_phase_that_waits_for_others_is_left_at_its_deadline(phase):
    assert step(State(phase, deadline=1.0), set(), 2.0, TIMING)[0].phase is not phase


def test_the_executor_goes_on_past_an_action_that_fails_or_blocks(caplog):
    done, unblock = [], threading.Event()

    def fails():
        raise OSError("the pipe is gone")

    actions = {Action.PRINT: fails, Action.WRITE_REPORT: unblock.wait, Action.POST_OVER: lambda: done.append("over")}
    executor = Executor(
        lambda: dict.fromkeys([StopEvent.FAULT, StopEvent.NO_STORE, StopEvent.REPORTS], True), actions, TIMING
    )
    with caplog.at_level("DEBUG", "lightning_ddp_guard"):
        executor.advance(0.0)
        assert (executor.phase, done) == (StopPhase.WRITING, [])
        executor.advance(TIMING.task + 1)
        executor.advance(2 * TIMING.task + 2)
    unblock.set()
    assert done == ["over"]
    assert "the pipe is gone" in caplog.text
