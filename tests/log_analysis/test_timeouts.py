import pytest

from tests.log_analysis.launchers import entry, steps, torchrun, uncaught
from tests.log_analysis.samples import GLOO_CLOSED, GLOO_TIMEOUT, STALL, raised, started, told, verdicts, watchdog


def only(*logs):
    (found,) = verdicts(*logs)
    return found


def said(points):
    return " ".join(points)


def test_the_silent_rank_is_the_suspect():
    found = only(STALL)
    assert (found.kind, found.suspects, found.world_size) == ("nccl-timeout", (10,), 12)
    assert found.waiting == (*range(10), 11)
    assert "10 min in ALLGATHER" in found.summary
    assert "compute()" in said(found.meaning)


def test_the_logs_of_several_nodes_are_one_job():
    logs = started(4, [0, 1]) + watchdog(0) + watchdog(1), started(4, [2, 3]) + watchdog(2)
    assert only(*logs).suspects == only("".join(logs)).suspects == (3,)


def test_one_ranks_log_accuses_nobody():
    found = only(watchdog(5, "ALLGATHER", sizes=(2, 16)))
    assert (found.waiting, found.world_size, found.suspects) == ((5,), 8, ())
    assert "suspect" not in found.summary
    assert "all nodes" in said(found.advice)


@pytest.mark.parametrize(
    ("waiting", "suspects"),
    [((0, 2), (1,)), ((0, 2, 3), (1,)), (range(1, 8), (0,)), ((1,), ()), ((0, 3), ()), (range(4, 8), ())],
)
def test_in_a_job_of_unknown_size_only_a_few_silent_ranks_among_many_are_suspects(waiting, suspects):
    found = only("".join(map(watchdog, waiting)))
    assert (found.world_size, found.suspects) == (None, suspects)
    assert found.summary.endswith("is the suspect" if suspects else "the log does not show who was absent")


@pytest.mark.parametrize("setting", ["local_world_size=4", "world_size=1"])
def test_a_nodes_size_or_an_arguments_default_is_not_the_jobs(setting):
    assert only(f"{setting}\n" + watchdog(0) + watchdog(1) + watchdog(2)).world_size is None


@pytest.mark.parametrize("setting", ["world_size=4", "WORLD_SIZE=4", "using world size: 4,", "Num processes: 4"])
def test_a_script_may_give_the_size(setting):
    assert only(f"{setting}\n" + watchdog(0) + watchdog(1) + watchdog(2)).suspects == (3,)


def test_silence_accuses_no_rank_whose_file_is_missing():
    logs = [started(4, [rank]) + watchdog(rank) for rank in range(3)]
    assert (only(*logs).suspects, only(*logs, started(4, [3])).suspects) == ((), (3,))
    assert "Xid" not in str(only(*logs))
    assert only(started(4, [0, 1]) + watchdog(0, seq=1) + watchdog(1, seq=1)).cause is None


def test_silence_accuses_no_rank_that_only_the_launcher_mentions():
    assert only("world_size=2\n" + watchdog(0) + torchrun(0, -6, others=[1])).suspects == ()


def test_an_error_with_no_rank_is_of_the_one_rank_that_did_not_wait():
    assert only(started(2, [1]) + uncaught("KeyError: 3") + watchdog(1)).suspects == (0,)
    assert only(uncaught("KeyError: 3") + watchdog(1)).suspects == ()


def test_a_rank_that_waits_alone_may_have_made_the_extra_call():
    assert "rank 0 made a call that the others skip" in said(only(started(4) + watchdog(0)).meaning)


def test_an_unknown_size_is_admitted():
    found = only(watchdog(0) + watchdog(1))
    assert (found.suspects, found.world_size) == ((), None)
    assert "How many ranks" in said(found.cannot_tell)


def test_when_every_rank_waits_nobody_is_blamed():
    found = only(started(2) + watchdog(0) + watchdog(1))
    assert found.suspects == ()
    assert "network" in said(found.meaning)


@pytest.mark.parametrize("odd", [{"op": "BROADCAST"}, {"sizes": (7, 7)}])
def test_different_calls_at_one_number_are_a_mismatch(odd):
    assert only(started(3) + watchdog(0, **odd) + watchdog(1) + watchdog(2)).suspects == (0,)
    even = only(started(2) + watchdog(0, **odd) + watchdog(1))
    assert even.suspects == (0, 1)
    assert "do not match" in even.summary


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"op": "SEND"}, {"op": "RECV"}),
        ({"op": "GATHER", "sizes": (4, 8)}, {"op": "GATHER", "sizes": (4, 0)}),
        ({"op": "BROADCAST", "group": 1}, {"group": 2}),
    ],
)
def test_calls_that_rightly_differ_are_no_mismatch(first, second):
    assert only(started(2) + watchdog(0, **first) + watchdog(1, **second)).suspects == ()


def test_a_rank_within_a_subgroup_is_not_taken_for_a_global_one():
    found = only(started(8) + watchdog(6, "ALLGATHER", sizes=(4, 8), member=0, group=3))
    assert (found.waiting, found.world_size) == ((6,), 8)
    assert "subgroup" in said(found.cannot_tell)


def test_a_dump_signal_tells_the_absent_from_the_waiting():
    found = only(started(5) + watchdog(1) + told(1, 9120, 9120) + told(0, 9120, 9119) + told(2, 9119, 9119))
    assert (found.waiting, found.suspects) == ((0, 1), (2,))


def test_a_rank_that_raised_is_named_with_its_error():
    found = only(started(4) + raised(2, "torch.OutOfMemoryError: CUDA out of memory.") + watchdog(0))
    assert found.suspects == (2,)
    assert found.rows[0] == ("rank 2", "suspect", "raised torch.OutOfMemoryError: CUDA out of memory. (model.py:41)")


def test_a_logged_exception_proves_nothing_if_the_job_goes_on():
    logged = raised(1, "ValueError: bad image, skipped").replace("[rank1]:", "1:")
    assert verdicts(started(2) + logged + steps(1, 5)) == []


def test_lines_that_ray_folded_make_silence_worthless():
    found = only(started(3) + watchdog(0) + watchdog(1).replace("out.\n", "out. [repeated 2x across cluster]\n"))
    assert "suspect" not in found.summary
    assert "RAY_DEDUP_LOGS" in said(found.cannot_tell)


@pytest.mark.parametrize(
    ("op", "sizes", "suggests", "idle"),
    [
        ("BROADCAST", (1, 1), "server", True),
        ("ALLREDUCE", (1, 1), "sync_dist", True),
        ("ALLREDUCE", (6_553_600, 6_553_600), "gradient", False),
        ("_ALLGATHER_BASE", (4096, 8192), "sharded", False),
    ],
)
def test_what_the_operation_suggests(op, sizes, suggests, idle):
    found = only(started(2) + watchdog(1, op, sizes=sizes))
    assert suggests in said(found.meaning)
    assert ("idle()" in said(found.advice)) == idle


def test_sync_dist_is_suggested_only_to_lightning():
    assert "sync_dist" not in str(only("nRanks 2 nNodes 1\n" + watchdog(1)))


@pytest.mark.parametrize("op", ["ALLREDUCE", "ALLGATHER", "BROADCAST"])
@pytest.mark.parametrize("seq", [1, 9120])
def test_no_guess_at_why_a_rank_stayed_away_when_none_did(op, seq):
    found = only(started(3) + "".join(watchdog(rank, op, seq, (1, 3 if op == "ALLGATHER" else 1)) for rank in range(3)))
    assert not any(guess in str(found) for guess in ("batches", "sync_dist", "idle()", "compute()"))
    assert ("NCCL_P2P_DISABLE" in said(found.advice)) == (found.cause == "first-collective") == (seq == 1)


def test_a_first_collective_is_not_blamed_on_the_gpus_while_a_rank_is_missing_or_in_a_subgroup():
    assert only(started(3) + watchdog(1, seq=1) + watchdog(2, seq=1)).cause is None
    assert only(started(2) + watchdog(0, seq=1, group=4) + watchdog(1, seq=1, group=4)).cause is None


def test_idle_is_not_suggested_when_the_source_itself_waits():
    assert "idle()" not in str(only(started(3) + watchdog(0, "BROADCAST") + watchdog(1, "BROADCAST")))


@pytest.mark.parametrize("odd", ["_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE", "ALLGATHER_INTO_TENSOR_COALESCED"])
def test_gathers_of_different_parameters_are_a_skipped_module(odd):
    usual = "".join(watchdog(rank, "_ALLGATHER_BASE", sizes=(50_000, 150_000)) for rank in (0, 2))
    found = only(started(3) + usual + watchdog(1, odd, sizes=(70_000, 210_000)))
    assert (found.kind, found.cause, found.suspects) == ("nccl-timeout", "skipped-module", (1,))
    assert only(started(3) + usual + watchdog(1)).cause is None


@pytest.mark.parametrize(
    "report",
    [
        "[E ProcessGroupNCCL.cpp:566] [Rank 1] Watchdog caught collective operation timeout: "
        "WorkNCCL(OpType=BROADCAST, Timeout(ms)=1800000) ran for 1803170 milliseconds before timing out.",
        "[E ProcessGroupNCCL.cpp:828] [Rank 1] Watchdog caught collective operation timeout: "
        "WorkNCCL(SeqNum=51, OpType=BROADCAST, TensorShape=[4, 8], Timeout(ms)=1800000) ran for 1800921 milliseconds",
        "RuntimeError: [Rank 1] Caught collective operation timeout: WorkNCCL(SeqNum=51, OpType=BROADCAST, "
        "Timeout(ms)=1800000) ran for 1800004 milliseconds before timing out.",
        "[rank1]: torch.distributed.DistBackendError: [Rank 1] Work WorkNCCL(SeqNum=51, OpType=BROADCAST, NumelIn=1, "
        "NumelOut=1, Timeout(ms)=1800000) timed out in blocking wait.",
    ],
)
def test_the_formats_of_other_releases(report):
    assert only(started(2) + report).summary == "rank 1 waited 30 min in BROADCAST; rank 0 is the suspect"


def test_a_report_that_was_cut_off_gives_no_wrong_size():
    found = only(watchdog(3, "ALLGATHER", sizes=(1, 128)).partition("8, Timeout")[0])
    assert (found.waiting, found.world_size) == ((3,), None)


def test_gloo_gives_the_call_and_the_line():
    found = only(started(3) + raised(0, GLOO_TIMEOUT, "barrier") + raised(2, GLOO_CLOSED, "barrier"))
    assert (found.kind, found.waiting, found.suspects) == ("gloo-timeout", (0, 2), (1,))
    assert found.rows[0] == ("rank 0", "timed out", "barrier, model.py:41")


def test_a_launchers_label_serves_where_torch_gives_none():
    assert only(started(3) + f"0: {GLOO_TIMEOUT}\n2: {GLOO_TIMEOUT}\n").suspects == (1,)


def test_a_report_with_no_rank_accuses_nobody():
    found = only(started(2) + GLOO_TIMEOUT)
    assert found.waiting == ()
    assert "suspect" not in found.summary


def test_monitored_barrier_names_the_late():
    error = "RuntimeError: [Rank 0]: Ranks 2, 3 failed to pass monitoredBarrier in 5000 ms"
    assert only(started(5) + raised(0, error)).suspects == (2, 3)


def test_a_killed_rank_is_blamed_and_not_those_that_the_launcher_stopped():
    exits = "".join(
        f"  rank      : {rank} (local_rank: {rank})\n  exitcode  : {code} (pid: 441{rank})\n"
        for rank, code in enumerate([1, -9, -15])
    )
    found = only(raised(0, GLOO_CLOSED) + exits)
    assert (found.kind, found.waiting, found.suspects) == ("rank-ended", (0,), (1,))
    assert only("[rank: 3] Child process with PID 4411 terminated with code -9. Forcefully").suspects == (3,)


def test_gloos_abort_on_sizes():
    found = only("  what():  [enforce fail at pair.cc:456] op.preamble.length <= op.nbytes. 32 vs 16\n")
    assert found.summary == "a rank was sent 32 bytes where it expected 16"


def test_the_set_up_of_nccl_waits_for_rank_0():
    error = (
        "RuntimeError: [2] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value "
        "store by key '0', but store->get('0') got error: "
    )
    slow, gone = only(started(4) + error + "Socket Timeout"), only(started(4) + error + "Connection reset by peer")
    assert (slow.kind, slow.suspects, gone.kind, gone.suspects) == ("nccl-timeout", (0,), "rank-ended", (0,))
    assert "stage(" in said(slow.advice)
    in_subgroup = only(started(8) + raised(6, error + "Socket Timeout"))
    assert "the first rank of its group" in said(in_subgroup.meaning)
    assert "rank 0" not in said([*in_subgroup.meaning, *in_subgroup.advice])


def test_a_job_that_shows_progress_is_no_server():
    assert "idle()" not in str(only(started(2) + "Map: 9%| | 280/2969 [29:55<4:48:08]\n" + watchdog(1)))


@pytest.mark.parametrize("others", [(9121,), (9119,), (9121, 9121, 9121)])
def test_a_mismatch_holds_wherever_the_other_ranks_stand(others):
    ahead = "".join(watchdog(rank, seq=seq) for rank, seq in enumerate(others, start=2))
    found = only(started(2 + len(others)) + ahead + watchdog(0) + watchdog(1, "BROADCAST"))
    assert found.suspects == (0, 1)
    assert "different calls as collective number 9120" in said(found.meaning)


def test_timeouts_in_several_groups_are_told_as_such():
    big = {"sizes": (6_553_600, 6_553_600)}
    found = only(
        started(3) + watchdog(0, group=1, **big) + watchdog(1, group=2, member=0) + watchdog(2, group=3, member=0)
    )
    assert (found.summary, found.suspects) == ("ranks 0-2 timed out in 3 different process groups", ())
    assert [row[2].split(", ")[1] for row in found.rows] == ["group 1", "group 2", "group 3"]
    assert not any(guess in str(found) for guess in ("gradient", "Xid", "P2P"))


def test_calls_are_compared_within_a_group_only_where_the_log_names_it():
    def in_group(rank, op):
        return watchdog(rank, op, group=1 + rank // 2, member=rank % 2)

    log = (
        started(4)
        + in_group(0, "BROADCAST")
        + in_group(1, "BROADCAST")
        + in_group(2, "REDUCE")
        + in_group(3, "ALLREDUCE")
    )
    assert only(log).suspects == (2, 3)
    assert only(log.replace("PG GUID", "")).suspects == ()


def test_a_rank_whose_lines_are_hidden_was_waiting_too_if_it_aborted_with_the_others():
    log = started(3) + watchdog(0) + torchrun(1, -6, others=[2]) + entry(0, 0, -6)
    assert (only(log).waiting, only(log).suspects) == ((0, 1), (2,))


def test_ranks_outside_a_small_subgroup_are_not_accused():
    pair = watchdog(0, member=0, group=1) + watchdog(4, member=1, group=1)
    found = only(started(8) + pair + "".join(told(rank, 7, 7) for rank in range(8)))
    assert (found.waiting, found.suspects) == ((0, 4), ())
    assert found.rows[1:] == (("ranks 1-3, 5-7", "no report"),)


def test_the_one_rank_that_waits_in_no_subgroup_is_the_suspect():
    waits = "".join(watchdog(rank, member=rank // 2, group=1 + rank % 2) for rank in (0, 2, 3))
    assert only(started(4) + waits).suspects == (1,)


def test_the_flight_recorders_stack_gives_the_line_of_the_call():
    stack = (
        "[rank0]:[E311 04:10:52.2 ProcessGroupNCCL.cpp:732] Stack trace of the failed collective: \n"
        "#0 barrier from /opt/env/site-packages/torch/distributed/distributed_c10d.py:4969\n"
        "#1 save from /home/ada/birds/model.py:41\n"
        "#2 <module> from /home/ada/birds/train.py:88\n"
    )
    found = only(watchdog(0) + stack + watchdog(1))
    assert found.rows[0] == ("rank 0", "timed out", "ALLREDUCE, number 9120, 1 in, 1 out, model.py:41")
    assert "Which line" not in said(found.cannot_tell)


def test_torchruns_own_log_gives_the_size_of_the_job():
    found = only("I0311 04:00:00.1 400 api.py:539]   global_world_sizes=[2, 2]\n" + watchdog(0) + watchdog(1))
    assert found.world_size == 2
    assert "logs of all nodes" not in said(found.advice)
