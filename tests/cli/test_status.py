import json
import os
import socket
import subprocess
from dataclasses import replace

import pytest

from lightning_ddp_guard.records.state import Facts, Pace, RankState
from tests.cli.reports import RUN, ddp_guard, mismatch, refusal, save, snapshot


def waiting(rank, **fields):
    return RankState(rank, **{"status": "waiting", "stage": "train", "reached": 8, "arrived_ago": 30.0} | fields)


def late(rank, **fields):
    return RankState(rank, stage="data", epoch=2, batch=17, reached=7, stalled_for=31.0, **fields)


def status(path):
    return json.loads(ddp_guard("status", path, "--json").stdout)


def test_it_shows_each_rank_and_who_waits_for_whom(tmp_path):
    text = ddp_guard("status", save(tmp_path, snapshot([waiting(0), late(1), waiting(2)]))).stdout
    assert "is running" in text
    assert "Ranks 0, 2 are waiting for rank 1." in text
    assert "> rank 1 running data 2 17 31 s" in " ".join(text.split())


def test_it_shows_each_ranks_pace_and_the_page_plots_it(tmp_path):
    paces = [Pace(0.2, 0.001, 0.04), Pace(0.2, 0.15, 0.04)]
    folder = save(tmp_path, snapshot([RankState(rank, facts=Facts(pace=pace)) for rank, pace in enumerate(paces)]))
    text = " ".join(ddp_guard("status", folder).stdout.split())
    assert "data compute step" in text
    assert "1.0 ms 40 ms 200 ms" in text
    assert "150 ms 40 ms 200 ms" in text
    ddp_guard("explain", folder, "--html", tmp_path / "page.html")
    assert '<i class="data" style="width: 75.0%">' in (tmp_path / "page.html").read_text()


def test_a_rank_that_is_held_in_backward_is_waiting(tmp_path):
    held = RankState(0, hook="backward", reached=8, stalled_for=30.0)
    busy = RankState(2, reached=8, stalled_for=0.1)
    seen = status(save(tmp_path, snapshot([held, late(1), busy])))
    assert (seen["waiting"], seen["awaited"]) == ([0], [1])


def test_1024_ranks_fit_on_a_screen(tmp_path):
    states = [late(rank) if rank == 700 else waiting(rank) for rank in range(1024)]
    save(tmp_path, *(snapshot(states[at : at + 8], 1024) for at in range(0, 1024, 8)))
    text = ddp_guard("status", tmp_path).stdout
    assert len(text.splitlines()) < 10
    assert "waiting for rank 700." in text
    assert len(ddp_guard("status", tmp_path, "--all").stdout.splitlines()) > 1024


def test_an_older_snapshot_of_a_healthy_node_is_not_behind(tmp_path):
    ahead = waiting(1, reached=500, arrived_ago=0.01)
    save(tmp_path, snapshot([RankState(0, reached=400)], 2, age=4), snapshot([ahead], 2))
    assert status(tmp_path)["awaited"] == []


def test_a_node_that_stopped_writing_is_awaited(tmp_path):
    save(tmp_path, snapshot([waiting(0)], 2), snapshot([waiting(1, reached=5)], 2, age=300))
    seen = status(tmp_path)
    assert (seen["state"], seen["stale"], seen["awaited"], seen["waiting"]) == ("running", [1], [1], [0])


def test_ranks_without_a_snapshot_are_named(tmp_path):
    save(tmp_path, snapshot([waiting(0), waiting(1)], 4))
    assert status(tmp_path)["awaited"] == []
    assert "No snapshot of ranks 2-3" in ddp_guard("status", tmp_path).stdout


def test_an_old_snapshot_tells_where_the_ranks_were(tmp_path):
    text = ddp_guard("status", save(tmp_path, snapshot([waiting(0), late(1)], age=3 * 3600))).stdout
    assert "no longer running; last seen 3 h ago" in text
    assert "Rank 0 was waiting for rank 1." in text


def test_on_the_jobs_host_a_dead_process_shows_at_once(tmp_path):
    with subprocess.Popen(["true"]) as ended:
        pass
    here = {"host": socket.gethostname()}
    dead = late(1, pid=ended.pid, **here)
    seen = status(save(tmp_path, snapshot([waiting(0, pid=os.getpid(), **here), dead])))
    assert (seen["state"], seen["ranks"][1]["status"]) == ("running", "dead")
    assert status(save(tmp_path, snapshot([replace(dead, rank=0), dead])))["state"] == "ended"


def test_a_running_job_is_preferred_to_a_newer_one_that_failed(tmp_path):
    save(tmp_path / RUN, mismatch())
    assert status(tmp_path)["state"] == "incident"
    save(tmp_path / "20260101-000000-ffff", snapshot([late(0)]))
    assert status(tmp_path)["state"] == "running"


def test_an_incident_outranks_the_snapshots_beside_it(tmp_path):
    text = ddp_guard("status", save(tmp_path, mismatch(), snapshot([late(0)]))).stdout
    assert "[mismatch]" in text
    assert f"ddp-guard explain {tmp_path}" in text


@pytest.mark.parametrize(
    ("change", "cause"), [({"format": 7}, "newer"), ({"world_size": 10**12}, "damaged"), ({"period": "x"}, "damaged")]
)
def test_a_bad_snapshot_gets_one_line(tmp_path, change, cause):
    assert cause in refusal("status", save(tmp_path, replace(snapshot([late(0)]), **change)))


def test_bad_paths_get_one_line(tmp_path):
    assert "does not exist" in refusal("status", tmp_path / "missing")
    assert "no running job" in refusal("status", tmp_path)
    (tmp_path / "status-0.json").write_text('{"run": "2026')
    assert "truncated" in refusal("status", tmp_path)
    (tmp_path / "job.log").write_text("Epoch 3\n")
    assert "ddp-guard explain" in refusal("status", tmp_path / "job.log")
