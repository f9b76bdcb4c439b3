import random

import pytest

from lightning_ddp_guard.reporting import page, verdicts
from tests.log_analysis.failures import OOM, PRINTED
from tests.log_analysis.launchers import LAUNCHERS, accelerate, labelled, steps, torchrun, uncaught
from tests.log_analysis.samples import FINISHED, GLOO_CLOSED, explained, found, raised, started, summaries, watchdog


def banner(at):
    return f"W0311 {at} 400 run.py:793] Setting OMP_NUM_THREADS environment variable for each process to be 1\n"


def earlier(*logs):
    return [run.summary for run in explained(*logs).earlier_runs]


def any_run(chance):
    size = chance.choice([2, 3, 8])
    endings = [
        FINISHED,
        steps(4, 30),
        watchdog(0),
        raised(1, OOM),
        uncaught(f"KeyError: {chance.choice('abc')}") + chance.choice(LAUNCHERS)(1, 1),
        chance.choice(LAUNCHERS)(0, -9),
        PRINTED["time-limit"][0] + "\n",
    ]
    return started(size) + steps(1, 3) + chance.choice(endings)


@pytest.mark.parametrize("seed", range(30))
def test_each_run_in_a_file_is_judged_as_if_it_were_alone(seed):
    chance = random.Random(seed)
    *before, last = [any_run(chance) for _ in range(chance.randrange(2, 5))]
    log = "".join([*before, last])
    assert (found(log), summaries(log)) == (found(last), summaries(last))
    assert earlier(log) == [(summaries(run) or ["no known fault"])[0] for run in before]


def test_the_ranks_of_an_earlier_run_are_not_silent_in_the_last():
    assert found(started(8) + watchdog(7) + started(2) + watchdog(0)) == [("nccl-timeout", (1,))]


def test_earlier_runs_are_listed_in_every_form():
    result = explained(started(2) + raised(1, "KeyError: '<b>'") + started(2) + FINISHED)
    assert "no known fault in the last run in node0.log" in verdicts.render(result)
    assert "run 1, node0.log:1-10: rank 1 raised KeyError: '<b>'" in verdicts.render(result)
    assert "run 1, node0.log:1-10: rank 1 raised KeyError: &#39;&lt;b&gt;" in page.of_logs(result)


def test_only_the_latest_of_many_runs_are_listed():
    runs = explained((started(2) + watchdog(0)) * 50).earlier_runs
    assert [run.number for run in runs] == list(range(30, 50))


def test_the_last_runs_of_several_files_are_one_job():
    logs = (
        started(2, [0]) + raised(0, OOM) + started(2, [0]) + watchdog(0),
        started(2, [1]) + watchdog(1) + started(2, [1]),
    )
    assert found(*logs) == [("nccl-timeout", (1,))]


def test_torchs_clock_tells_another_nodes_log_from_another_run():
    first = banner("04:00:00") + raised(1, OOM) + torchrun(1, 1)
    assert found(first + banner("04:00:01") + raised(2, GLOO_CLOSED)) == [("cuda-out-of-memory", (1,))]
    assert earlier(first + banner("04:30:00")) == ["a GPU ran out of memory on rank 1"]


def test_each_node_may_print_its_own_first_line():
    assert earlier(banner("04:00:00") * 4 + started(4) + steps(1, 30) + watchdog(0)) == []
    assert earlier(started(4, [0, 1]) + uncaught("KeyError: 3") + started(4, [2])) == []


def test_a_banner_that_the_launcher_flushed_as_it_ended_starts_no_run():
    ended = steps(1, 30) + accelerate(0, -9)
    flushed = "****\nSetting OMP_NUM_THREADS environment variable for each process to be 1\n****\n"
    assert (found(ended + flushed), earlier(ended + flushed)) == ([("killed", ())], [])
    assert (found(ended + flushed + steps(1, 3)), earlier(ended + flushed + steps(1, 3))) == ([], summaries(ended))


def test_a_second_summary_from_one_host_is_another_run():
    first, second = uncaught("KeyError: 3") + torchrun(0, 1), uncaught("OSError: gone")
    assert summaries(first + second + torchrun(1, 1)) == ["rank 1 raised OSError: gone"]
    assert earlier(first + second + torchrun(9, 1, local=1, host="gpu08")) == []


@pytest.mark.parametrize("launcher", ["torchrun", "python -m torch.distributed.run", "accelerate launch"])
def test_a_command_after_torchruns_summary_starts_another_run(launcher):
    failed, command = raised(1, OOM) + torchrun(1, 1), f"{launcher} --standalone train.py"
    assert (found(f"{failed}+ {command}\n"), earlier(f"{failed}+ {command}\n")) == ([], summaries(failed))
    for line in (f"This failed: {command}", f"+ {command} --node_rank 1"):
        assert found(f"{failed}{line}\n") == [("cuda-out-of-memory", (1,))]


def test_a_rank_that_has_ended_and_speaks_again_is_another_run():
    log = raised(1, OOM) + torchrun(1, 1) + raised(1, "KeyError: 3")
    assert (summaries(log), earlier(log)) == (["rank 1 raised KeyError: 3"], ["a GPU ran out of memory on rank 1"])


def test_training_long_after_the_launchers_report_is_another_run_unless_there_are_other_nodes():
    assert found(torchrun(1, -9) + steps(1, 40)) == []
    assert found(labelled("1: ", torchrun(9, -9, local=1)) + steps(1, 40)) == [("killed", (9,))]


@pytest.mark.parametrize(
    "ending", ["run.sh: line 1: 411 Segmentation fault  python a.py\n", "Killed\n", raised(0, OOM)]
)
def test_training_long_after_a_process_has_ended_is_no_fault(ending):
    assert found(steps(1, 3) + ending + steps(1, 40)) == []


def test_only_rank_0s_abort_ends_the_progress():
    assert found(started(2) + watchdog(0) + steps(1, 40)) == []
    assert found(started(2) + watchdog(1) + steps(1, 40)) == [("nccl-timeout", (0,))]


@pytest.mark.parametrize("signal", [1, 2, 15])
def test_training_long_after_torchrun_has_ended_on_a_signal_is_another_run(signal):
    told = f"W0311 04:10:52.118000 400 api.py:719] Received {signal} death signal, shutting down workers\n"
    ended = uncaught(f"torch.distributed.elastic.multiprocessing.api.SignalException: Process 400 got signal: {signal}")
    assert (found(told + ended + steps(1, 40)), earlier(told + ended + steps(1, 40))) == ([], summaries(told + ended))
    assert found(told + steps(1, 40) + ended) == found(told + ended) != []


def test_a_command_that_failed_before_the_labelled_job_is_not_its_cause():
    helper = uncaught("ModuleNotFoundError: No module named 'yaml'")
    job = labelled("0: ", raised(0, "StopIteration", "get_rank")) + labelled("1: ", watchdog(1))
    assert summaries(helper + job) == ["rank 0 raised StopIteration"]
    assert earlier(helper + job) == ["a process raised ModuleNotFoundError: No module named 'yaml'"]


def test_an_error_with_no_label_after_the_launch_is_the_jobs():
    log = banner("04:00:00") + uncaught("KeyError: 3") + labelled("[default0]:", raised(0, GLOO_CLOSED))
    assert earlier(log) == []
    assert "raised KeyError: 3" in summaries(log)[0]


def test_a_ranks_first_line_that_was_flushed_at_exit_starts_no_run():
    ended, flushed = accelerate(0, -9), "| distributed init (rank 0): env://\n"
    assert (found(ended + flushed), earlier(ended + flushed)) == ([("killed", ())], [])
    for log in (ended + flushed + steps(1, 3), flushed + ended + flushed):
        assert (found(log), earlier(log)) == ([], summaries(ended))


def test_a_command_after_an_interrupt_starts_another_run():
    told = "W0311 04:10:52.118000 400 api.py:719] Received 2 death signal, shutting down workers\n"
    log = told + "$ torchrun --standalone train.py\n" + steps(1, 3)
    assert (found(log), earlier(log)) == ([], summaries(told))


TRACKED = "wandb: Tracking run with wandb version 0.21.0\n"
TRACKER_CLOSED = "wandb: Find logs at: wandb/run-20260311_041052-a1b2c3d4/logs\n"


def test_a_tracker_that_opens_again_after_an_error_starts_another_run():
    first = banner("04:00:00") + TRACKED + raised(1, OOM) + TRACKER_CLOSED + torchrun(1, 1)
    second = TRACKED + uncaught("KeyError: 3") + TRACKER_CLOSED
    log = first + second + TRACKED
    assert (found(log), earlier(log)) == ([], summaries(first) + summaries(second))
    assert summaries(first + second) == summaries(second)


@pytest.mark.parametrize(
    "before",
    [
        TRACKED + uncaught("KeyError: 3"),
        banner("04:00:00") + TRACKED + uncaught("KeyError: 3") + TRACKER_CLOSED,
        TRACKED + raised(1, "KeyError: 3") + TRACKER_CLOSED,
        TRACKED + steps(1, 30) + TRACKER_CLOSED,
    ],
)
def test_a_tracker_of_a_late_rank_or_of_the_next_trial_starts_no_run(before):
    assert (found(before + TRACKED), earlier(before + TRACKED)) == (found(before), [])
