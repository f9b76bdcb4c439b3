import random

import pytest

from lightning_ddp_guard.diagnosis.failures import NAMED, Blame, Strength
from tests.log_analysis import launchers
from tests.log_analysis.failures import COMPLETION, OOM, PRINTED, RAISED, last_error, rows
from tests.log_analysis.launchers import NOISE, PREFIXES, caught, failed_job, labelled, srun, steps, torchrun, traceback
from tests.log_analysis.samples import (
    FINISHED,
    GLOO_CLOSED,
    NO_ROUTE,
    SAVED,
    found,
    raised,
    started,
    verdicts,
    watchdog,
)

TIME_LIMIT = PRINTED["time-limit"][0] + "\n"
OOM_KILL = PRINTED["host-out-of-memory"][0] + "\n"
OWN = [row for row in rows(RAISED) if NAMED[row[0]].strength <= Strength.DEATH] + [(None, "KeyError: 'label'")]


@pytest.mark.parametrize("seed", range(20))
def test_consequences_and_noise_never_change_the_first_cause(seed):
    chance = random.Random(seed)
    for name, error in chance.sample(OWN, 6):
        culprit, logs = failed_job(chance, error)
        (verdict,) = verdicts(*logs)
        blamed = (culprit,) if name is None or NAMED[name].blame == Blame.RANK else ()
        assert (verdict.cause, verdict.suspects) == (name, blamed), logs
        assert culprit not in verdict.waiting
        assert not any(guess in str(verdict) for guess in ("silent", "ran out of batches", "sync_dist", "idle()"))


@pytest.mark.parametrize("seed", range(20))
def test_a_healthy_log_full_of_warnings_gets_no_verdict(seed):
    chance = random.Random(seed)
    survived = [caught(50), NO_ROUTE + steps(50, 2), f"NCCL WARN {COMPLETION}\n{steps(50, 2)}"]
    parts = [*chance.choices(NOISE, k=8), chance.choice(survived)]
    chance.shuffle(parts)
    log = started(4) + "".join(parts) + chance.choice(["", FINISHED])
    assert verdicts(labelled(chance.choice(PREFIXES).format(rank=0), log)) == [], log


@pytest.mark.parametrize(("name", "text"), rows(PRINTED) + rows(RAISED), ids=lambda value: value[:20])
def test_a_message_pasted_alone_is_known(name, text):
    assert [verdict.cause for verdict in verdicts(text)] == [name]


@pytest.mark.parametrize("way", SAVED)
def test_the_way_a_log_was_saved_does_not_change_its_cause(way):
    log = started(3) + raised(1, OOM) + watchdog(0) + watchdog(2) + torchrun(0, -6, [1, 2])
    assert found(SAVED[way](log)) == [("cuda-out-of-memory", (1,))]


def test_the_kind_still_says_how_the_failure_showed():
    assert verdicts(started(2) + raised(1, OOM) + watchdog(0))[0].kind == "nccl-timeout"
    assert verdicts(raised(1, OOM))[0].kind == "rank-ended"
    assert verdicts(TIME_LIMIT)[0].kind == "time-limit"


@pytest.mark.parametrize("launcher", launchers.LAUNCHERS)
@pytest.mark.parametrize(("status", "name"), [(-9, "killed"), (-11, "native-crash")])
def test_each_launchers_report_of_a_death(launcher, status, name):
    names_the_rank = launcher not in (launchers.deepspeed, launchers.accelerate)
    assert found(started(4) + launcher(2, status, [0, 1, 3])) == [(name, (2,) if names_the_rank else ())]


@pytest.mark.parametrize("launcher", [torchrun, srun, launchers.lightning, launchers.spawn])
@pytest.mark.parametrize(("error", "name"), [(OOM, "cuda-out-of-memory"), ("KeyError: 'label'", "rank-ended")])
def test_an_error_with_no_label_belongs_to_the_first_rank_that_exited(launcher, error, name):
    assert found(started(4) + traceback(error) + steps(1, 3) + launcher(2, 1, [0, 1, 3])) == [(name, (2,))]


def test_an_error_with_no_label_belongs_to_the_one_rank_that_did_not_wait():
    assert found(started(3) + traceback(OOM) + watchdog(0) + watchdog(2)) == [("cuda-out-of-memory", (1,))]


def test_sruns_tasks_are_nodes_when_it_starts_torchrun():
    node = labelled("1: ", traceback(OOM) + torchrun(6, 1, local=2))
    assert found(node + srun(1, 1)) == [("cuda-out-of-memory", (6,))]
    assert found(labelled("1: ", traceback(OOM)) + srun(1, 1)) == [("cuda-out-of-memory", (1,))]


def test_a_local_rank_is_no_rank_on_a_later_node():
    first_line = torchrun(6, -9, local=2).splitlines(keepends=True)[0]
    assert found(started(8, range(4, 8)) + first_line) == [("killed", ())]
    assert found(started(4) + first_line) == [("killed", (2,))]


@pytest.mark.parametrize(
    "heading",
    [
        "torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process 1 terminated with the following error:\n",
        "ray.train.WorkerGroupError: Training failed due to worker errors:\n[Rank 1 Error Snippet]:\n",
        "ray.train.TrainingFailedError: Training failed due to worker errors:\n[Rank 1]\n",
        "(TorchTrainer pid=400) - (ip=192.0.2.7, pid=501) world_rank=1, local_rank=1, node_rank=0\n"
        "ray.exceptions.RayTaskError(KeyError): ray::_RayTrainWorker__execute.get_next() (pid=501, ip=192.0.2.7)\n",
    ],
    ids=["spawn", "ray", "ray 2.47", "ray 2.9"],
)
def test_an_error_that_a_parent_passes_on(heading):
    (verdict,) = verdicts(heading + traceback("KeyError: 'label'"))
    assert (verdict.summary, verdict.suspects) == ("rank 1 raised KeyError: 'label'", (1,))


def test_a_workers_own_error_is_shown_and_not_its_wrapper():
    original = traceback("OSError: image file is truncated").replace("Traceback", "Original Traceback")
    (verdict,) = verdicts(
        labelled("[rank3]: ", traceback("OSError: Caught OSError in DataLoader worker process 0.") + original)
    )
    assert verdict.summary == "rank 3 raised OSError: image file is truncated"


def test_the_watchdog_names_its_rank_in_releases_with_no_label():
    line = "[E ProcessGroupNCCL.cpp:915] [Rank 2] NCCL watchdog thread terminated with exception: CUDA error: "
    log = started(4) + line + "uncorrectable ECC error encountered\n" + watchdog(0)
    assert found(log) == [("gpu-hardware", (2,))]


def test_slurm_explains_a_killed_worker_after_the_timeouts():
    log = started(3) + raised(1, RAISED["killed"][0]) + watchdog(0) + watchdog(2) + OOM_KILL
    assert found(log) == [("host-out-of-memory", (1,))]
    assert verdicts(log)[0].seen_at == "node0.log:11"


def test_a_kill_after_a_timeout_is_the_launchers():
    log = started(2) + watchdog(0) + "srun: error: gpu07: task 1: Killed\n"
    assert found(log) == [("nccl-timeout", (1,))]


def test_what_follows_the_schedulers_stop_is_no_failure():
    after = steps(5, 3) + raised(0, GLOO_CLOSED) + raised(1, RAISED["worker-died"][0]) + torchrun(1, -9)
    assert found(started(2) + TIME_LIMIT + after) == [("time-limit", ())]
    assert found(torchrun(1, -9), TIME_LIMIT) == [("time-limit", ())]


def test_a_job_that_hung_until_its_time_limit():
    assert found(started(2) + watchdog(0) + TIME_LIMIT) == [("nccl-timeout", (1,)), ("time-limit", ())]
    assert found(raised(1, OOM) + TIME_LIMIT) == [("cuda-out-of-memory", (1,)), ("time-limit", ())]


def test_a_requeued_job_that_finished_is_healthy():
    assert found(PRINTED["preempted"][0] + "\n" + started(2) + steps(1, 3) + FINISHED) == []


def test_an_error_that_was_survived_is_not_blamed_for_a_later_timeout():
    assert found(started(2) + caught(1) + watchdog(0)) == [("nccl-timeout", (1,))]


def test_a_warning_just_before_a_timeout_is_a_clue_and_its_rank_is_not_silent():
    (verdict,) = verdicts(started(2) + labelled("[rank1]: ", NOISE[0]) + watchdog(0))
    assert (verdict.cause, verdict.suspects) == (None, (1,))
    assert "ran out of memory" in " ".join(verdict.meaning)
    assert "silent" not in str(verdict)


def test_the_clocks_tell_whether_a_network_error_came_before_the_timeouts_of_another_file():
    def error(at):
        head = f"[rank1]:[E311 {at} ProcessGroupNCCL.cpp:1595] [PG ID 0 PG GUID 0(default_pg) Rank 1] Process group"
        return f"{head} watchdog thread terminated with exception: {last_error(COMPLETION)}\n"

    assert found(started(3) + watchdog(0), error("04:00:52"))[0] == ("infiniband", ())
    assert found(started(3) + watchdog(0), error("04:11:52"))[0][0] == "nccl-timeout"


def test_two_ranks_that_failed_differently_get_a_verdict_each():
    log = raised(2, RAISED["disk-full"][0]) + raised(0, OOM)
    assert found(log) == [("disk-full", (2,)), ("cuda-out-of-memory", (0,))]


@pytest.mark.parametrize("error", ["_pickle.UnpicklingError: invalid load key", OOM.replace("1.50", "524288.00")])
def test_garbage_in_an_exchange_of_objects(error):
    assert found(raised(1, error, "broadcast_object_list")) == [("mispaired-collectives", ())]


def test_a_status_alone_is_told_as_it_is():
    (verdict,) = verdicts(torchrun(1, 1, [0]))
    assert (verdict.kind, verdict.cause, verdict.suspects) == ("rank-ended", None, (1,))
    assert "does not show why" in verdict.summary


def test_vague_failures_are_told_only_when_nothing_else_is_known():
    cancelled = "slurmstepd: error: *** JOB 88 ON gpu07 CANCELLED AT 2026-03-11T04:11:00 ***\n"
    assert found(cancelled + raised(0, GLOO_CLOSED)) == [("cancelled", ())]
    assert found(srun(1, 1, [0])) == [("rank-ended", (1,))]
    assert found(raised(0, last_error("")) + torchrun(0, 1)) == [("nccl-error", ())]
    assert found(NO_ROUTE + raised(0, last_error("")) + torchrun(0, 1)) == [("unreachable-port", ())]


def test_nccls_own_reason_is_quoted():
    (verdict,) = verdicts(raised(0, last_error("Cuda failure 'initialization error'")))
    assert "NCCL: Cuda failure 'initialization error'" in verdict.rows[0][2]
    assert "NCCL error in" in verdicts(raised(0, last_error("")) + torchrun(0, 1))[0].rows[0][2]


def test_an_xid_explains_a_crashed_kernel():
    log = started(3) + raised(2, RAISED["cuda-kernel-fault"][0]) + watchdog(0) + PRINTED["gpu-hardware"][0]
    assert found(log) == [("gpu-hardware", (2,))]


def test_slurm_may_mark_every_task_as_out_of_memory():
    marked = "srun: error: gpu07: tasks 0-2: Out Of Memory\n"
    assert found(raised(1, RAISED["killed"][0]) + marked) == [("host-out-of-memory", (1,))]
    assert found(watchdog(0) + watchdog(1) + marked) == [("host-out-of-memory", (2,))]


def test_ray_names_a_dead_worker_by_its_pid():
    log = (
        "(TorchTrainer pid=400) - (node_id=ab12, ip=192.0.2.7, pid=503) world_rank=3, local_rank=1, node_rank=1\n"
        "(raylet) A worker died. Worker port: 10003 Worker PID: 503 Worker exit type: SYSTEM_ERROR Worker exit "
        "detail: Worker unexpectedly exits with a connection error code 2.\n"
    )
    assert found(log) == [("worker-died", (3,))]


def test_an_error_that_torchruns_summary_quotes():
    quote = launchers.entry(9, 1, 1) + "  error_file: /tmp/error.json\n  traceback : "
    assert found(torchrun(8, 1, local=0) + quote + traceback(OOM)) == [("cuda-out-of-memory", (9,))]


def test_a_connection_that_breaks_after_a_good_end_is_no_fault():
    assert found(started(2) + FINISHED + PRINTED["infiniband"][0]) == []


def chain(*errors):
    joint = "\nDuring handling of the above exception, another exception occurred:\n\n"
    return labelled("[rank1]: ", joint.join(map(traceback, errors)))


def test_a_chain_of_exceptions_is_told_from_its_first_to_its_last():
    (verdict,) = verdicts(chain("StopIteration", "ValueError: no more shards"))
    assert verdict.summary == "rank 1 raised StopIteration, then ValueError: no more shards"


def test_a_broken_pipe_follows_from_the_death_of_a_worker():
    reset = "ConnectionResetError: [Errno 104] Connection reset by peer"
    assert found(chain(reset, RAISED["killed"][0])) == [("killed", (1,))]
    assert found(chain(reset)) == [("rank-ended", (1,))]


def test_a_rank_that_the_guard_ended_is_left_to_its_report():
    assert found("Full report: ddp-guard explain ddp_guard/a\n" + torchrun(1, -9)) == [("guarded", ())]


def test_ray_lists_the_ranks_that_failed_alike_and_may_cut_their_traceback():
    frames = traceback(OOM).partition("\n")[2]
    log = f"ray.train.WorkerGroupError: Training failed due to worker errors:\n[Rank 0,3 Error Snippet]:\n{frames}"
    assert found(log + "[Rank 2 Error Snippet]:\n" + traceback(GLOO_CLOSED)) == [("cuda-out-of-memory", (0, 3))]


@pytest.mark.parametrize("host", ["localhost", "head-node", "gpu07"])
def test_a_host_before_the_label_is_no_part_of_an_error(host):
    error = traceback(last_error("Failed to CUDA calloc async 16 bytes"))
    log = labelled("[rank0]: ", error) + labelled("[rank1]: ", error)
    assert verdicts(labelled(f"{host}: ", log)) == verdicts(log)
