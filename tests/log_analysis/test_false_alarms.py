"""Words of failure that a job outlived, or that are not why it ended."""

import pytest

from tests.log_analysis.failures import OOM, PRINTED
from tests.log_analysis.launchers import chatter, labelled, steps, torchrun, traceback, uncaught
from tests.log_analysis.samples import FINISHED, NO_ROUTE, explained, found, raised, started, summaries, watchdog

NO_GPU = "E cuda_driver.cc:271] failed call to cuInit: no CUDA-capable device is detected\n"


@pytest.mark.parametrize(
    "line", [NO_GPU, NO_ROUTE, "job.sh: line 3: python: command not found", "NCCL WARN Call to ibv_reg_mr failed"]
)
def test_a_job_that_shows_no_steps_outlives_a_message_by_writing_on(line):
    assert found(f"{line}\n{chatter(600)}") == []
    assert found(f"{line}\n{chatter(5)}") != []
    assert "does not show why" not in summaries(f"{line}\n{chatter(600)}{torchrun(1, 1)}")[0]


def test_long_training_after_a_timeout_is_another_run():
    hung = started(2) + watchdog(1) + steps(1, 40)
    result = explained(hung + chatter(600))
    assert (result.verdicts, [run.summary for run in result.earlier_runs]) == ([], summaries(hung))
    assert summaries(hung + chatter(600) + torchrun(1, -6)) == summaries(hung)
    assert summaries(started(2) + watchdog(1) + chatter(600)) == summaries(hung)


def test_a_worker_that_dies_as_a_finished_job_shuts_down():
    died = "ERROR: DataLoader worker (pid 411) is killed by signal: Killed.\n"
    assert (found(FINISHED + died), found(died)) == ([], [("killed", ())])
    assert found(FINISHED + PRINTED["host-out-of-memory"][0]) == [("host-out-of-memory", ())]


def test_an_error_of_nccl_that_ended_no_process():
    noted = (
        "[rank1]:[E311 04:10:52.1 ProcessGroupNCCL.cpp:542] [Rank 1] Collective WorkNCCL(SeqNum=9, OpType=ALLREDUCE) "
        "raised the following async exception: NCCL error: unhandled system error, NCCL version 2.21.5\n"
    )
    assert found(noted + chatter(20)) == []
    assert found(noted + chatter(20) + torchrun(1, -6)) == [("nccl-error", ())]


def test_a_lack_that_a_rank_caught_does_not_hide_the_error_that_ended_it():
    log = "".join(f"[rank1]:{line}\n" for line in traceback(OOM).splitlines())
    log += chatter(20) + labelled("[rank1]: ", uncaught("KeyError: 3"))
    assert summaries(log) == ["a GPU ran out of memory on rank 1", "rank 1 raised KeyError: 3"]


def test_a_helper_that_the_script_kills():
    assert found(steps(1, 5) + "job.sh: line 9: 411 Killed   nvidia-smi -l 5\n") == []
    assert found(steps(1, 5) + "job.sh: line 9: 411 Killed   python train.py\n") == [("killed", ())]


def test_a_warning_of_no_gpu_does_not_explain_another_error():
    assert summaries(NO_GPU + raised(1, "KeyError: 3")) == ["rank 1 raised KeyError: 3"]
    both = raised(0, "RuntimeError: No CUDA GPUs are available") + raised(1, "KeyError: 3")
    assert found(both) == [("no-gpu", ()), ("rank-ended", (1,))]


def test_a_worker_that_ray_stops_after_verls_last_validation():
    died = "(raylet) A worker died or was killed while executing a task by an unexpected system error.\n"
    assert found("(TaskRunner pid=7) Final validation metrics: {}\n" + died) == []


def test_an_error_after_every_rank_has_timed_out_is_no_cause():
    hung = started(2) + watchdog(0, "ALLGATHER", sizes=(1, 2)) + watchdog(1) + chatter(20)
    assert summaries(hung + uncaught(OOM)) == ["ranks 0-1 timed out in collectives that do not match"]
    assert found(started(2) + watchdog(1) + chatter(20) + uncaught(OOM)) == [("cuda-out-of-memory", (0,))]


def test_one_process_on_one_gpu_is_rightly_alone():
    alone = started(1) + "LOCAL_RANK: 0 - CUDA_VISIBLE_DEVICES: [0]\n"
    assert found(alone) == []
    assert found(alone, alone) == found(alone.replace("[0]", "[0,1]")) == [("single-process", ())]


def test_a_command_that_was_not_found_in_a_job_whose_ranks_ran():
    missing = "job.sh: line 3: python: command not found\n"
    assert found(missing + labelled("[rank1]:", chatter(5))) == []
    assert found(missing + chatter(5)) == [("not-started", ())]


def test_a_logged_error_counts_if_the_file_ends_in_its_last_copy():
    copies = (traceback("KeyError: 3") + chatter(5)) * 4
    assert summaries(copies) == ["at least 4 processes raised KeyError: 3"]
    assert summaries(copies + chatter(20)) == []


def test_an_error_that_one_process_wraps_twice_is_counted_once():
    during = "\nDuring handling of the above exception, another exception occurred:\n\n"
    wrapped = "ValueError: the width of the model is no multiple of the number of its heads, in its attention"
    log = during.join([traceback("KeyError: 3"), traceback(wrapped), uncaught(f"{wrapped}, in its layer")])
    assert summaries(log) == [f"a process raised KeyError: 3, then {wrapped}"]
