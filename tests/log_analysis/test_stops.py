import pytest

from tests.log_analysis import launchers
from tests.log_analysis.failures import PRINTED, RAISED
from tests.log_analysis.launchers import deepspeed, labelled, srun, steps, torchrun, traceback, uncaught
from tests.log_analysis.samples import FINISHED, NO_ROUTE, found, raised, started, summaries, verdicts, watchdog

CANCELLED = "slurmstepd: error: *** STEP 88.0 ON gpu07 CANCELLED AT 2026-03-11T04:11:00 ***\n"


@pytest.mark.parametrize("launcher", [torchrun, deepspeed, launchers.lightning])
@pytest.mark.parametrize(("status", "name"), [(-15, "cancelled"), (-2, "interrupted"), (-1, "hang-up")])
def test_a_signal_that_ended_the_first_process_came_from_outside(launcher, status, name):
    assert found(started(2) + steps(1, 5) + launcher(1, status, [0])) == [(name, ())]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("Killed", "killed"),
        ("Terminated", "cancelled"),
        ("[rank: 0] Received SIGTERM: 15", "cancelled"),
        ("*** SIGTERM received at time=17 on cpu 3 ***", "cancelled"),
    ],
)
def test_the_last_word_of_a_shell_or_of_lightning(line, name):
    assert found(steps(1, 5) + line + "\n") == [(name, ())]


def test_the_launchers_sigterm_is_no_stop_from_outside():
    assert found("[rank: 0] Received SIGTERM: 15\n" + torchrun(1, 1, [0])) == [("rank-ended", (1,))]


def test_ctrl_c_and_what_it_breaks():
    log = raised(0, "KeyboardInterrupt") + raised(1, "BrokenPipeError: [Errno 32] Broken pipe")
    assert found(log) == [("interrupted", ())]
    outlived = uncaught("KeyboardInterrupt") + steps(1, 30)
    assert (found(outlived), found(outlived + uncaught("KeyboardInterrupt"))) == ([], [("interrupted", ())])


def test_what_a_cancelled_job_raises_is_no_cause():
    assert found(CANCELLED + raised(1, "ValueError: closed file") + srun(1, 1)) == [("cancelled", ())]


def test_mpi_cancels_the_step_itself():
    log = PRINTED["mpi-abort"][0] + "\n" + CANCELLED + "srun: error: gpu07: tasks 0-1: Killed\n"
    assert found(log) == [("mpi-abort", ())]
    assert summaries(labelled("[rank1]: ", uncaught("KeyError: 3")) + log) == ["rank 1 raised KeyError: 3"]


def test_a_pool_that_was_killed_for_memory():
    log = raised(1, RAISED["worker-died"][-1], "x") + torchrun(1, 1) + PRINTED["host-out-of-memory"][0]
    assert found(log) == [("host-out-of-memory", (1,))]


@pytest.mark.parametrize(
    "line",
    [
        "train.py: error: argument --rate: expected one argument",
        "/env/bin/python: can't open file '/home/ada/tran.py': [Errno 2] No such file or directory",
        "job.sh: line 9: torchrun: command not found",
    ],
)
@pytest.mark.parametrize("report", ["", torchrun(0, 2), srun(0, 2)], ids=["alone", "torchrun", "srun"])
def test_a_program_that_did_not_start(line, report):
    assert summaries(f"{line}\n{report}") == [f"the program did not start ({line})"]
    assert verdicts(f"{line}\n{steps(1, 3)}") == verdicts(f"{steps(1, 3)}{FINISHED}{line}\n") == []


def test_a_rank_that_died_before_it_joined():
    short = "torch.distributed.DistStoreError: Timed out after 1801 seconds waiting for clients. 1/2 clients joined."
    log = started(2, [0]) + traceback("yaml.YAMLError: twice") + "waiting\n" * 30 + uncaught(short)
    assert summaries(log) == ["a process raised yaml.YAMLError: twice"]


def test_an_exit_with_no_traceback_shows_the_last_complaint():
    complaint = "04:10:52 ERROR no shard in /data\n"
    assert summaries(complaint + torchrun(1, 3)) == [
        "rank 1 exited with status 3, after the job printed: ERROR no shard in /data"
    ]
    assert "does not show why" in summaries(complaint + steps(1, 3) + torchrun(1, 3))[0]


def test_an_abort_with_no_exception_shows_the_last_words_of_the_runtime():
    words = "terminate called without an active exception"
    assert summaries(f"{words}\n" + torchrun(1, -6)) == [f"rank 1 ended by SIGABRT, after the job printed: {words}"]
    assert summaries(steps(1, 3) + f"{words}\n") == []


def test_an_exit_that_names_no_rank_names_its_host():
    log = labelled("gpu07: ", steps(1, 3).lstrip()) + labelled("gpu08: ", deepspeed(0, 3))
    assert summaries(log) == ["a process on gpu08 exited with status 3, and this log does not show why"]


def test_an_error_that_comes_from_a_peer_is_told_if_nothing_else_is_known_and_blames_nobody():
    (verdict,) = verdicts(labelled("[rank1]: ", uncaught("torch.distributed.DistStoreError: wait timeout")))
    told = "rank 1 raised torch.distributed.DistStoreError: wait timeout"
    assert (verdict.summary, verdict.suspects) == (f"{told}, and this log does not show the failure behind it", ())
    assert "Fix" not in verdict.advice[0]


def test_a_helper_that_the_script_stops_is_no_stop():
    assert found(steps(1, 5) + "job.sh: line 9: 411 Terminated   nvidia-smi -l 5\n") == []
    assert found(FINISHED + "Terminated\n") == []
    assert found(steps(1, 5) + "job.sh: line 9: 411 Terminated   python train.py\n") == [("cancelled", ())]


def test_ranks_that_outlive_a_stop_time_out_because_of_it():
    assert found(started(2) + "Terminated\n" + watchdog(1)) == [("cancelled", ())]


def test_a_rank_that_died_is_why_nobody_can_connect_to_it():
    log = raised(0, "ValueError: no group", "get_rank").replace("[rank0]: ", "") + "waiting\n" * 30 + NO_ROUTE
    assert summaries(log) == ["a process raised ValueError: no group"]


def test_rays_driver_only_misses_a_worker_that_died():
    died = "(raylet) A worker died or was killed while executing a task by an unexpected system error.\n"
    assert found(uncaught("ray.exceptions.ActorUnavailableError: The actor is unavailable") + died) == [
        ("worker-died", ())
    ]


def test_the_first_rank_that_a_signal_ended_is_shown_but_not_accused():
    (verdict,) = verdicts(started(2) + steps(1, 5) + torchrun(1, -15))
    assert (verdict.rows, verdict.suspects) == ((("rank 1", "failed", "a process ended by SIGTERM"),), ())
