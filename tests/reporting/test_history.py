"""A job's history, from folders that are made up."""

import json
import random
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import fsspec
import pytest

from lightning_ddp_guard.records import RankState
from lightning_ddp_guard.reporting import history
from lightning_ddp_guard.reporting.attempts import read_attempts
from tests.cli.reports import ddp_guard, mismatch, save, snapshot

DUSK = datetime(2026, 3, 10, 22, tzinfo=timezone(timedelta(hours=-7)))


def event(kind, at, **fields):
    return {"event": kind, "time": (DUSK + timedelta(seconds=at)).isoformat(), "summary": kind} | fields


def attempt(parent, start, *events, end=None):
    folder = parent / f"{DUSK + timedelta(seconds=start):%Y%m%d-%H%M%S}-abcd"
    folder.mkdir(parents=True)
    (folder / "events.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in events))
    if end is not None:
        (folder / "end.json").write_text(json.dumps(event("", end, summary="finished", has_finished=True)))
    return folder


def times(folder):
    return dict(history.time_table(read_attempts(folder)))


@pytest.mark.parametrize("seed", range(20))
def test_the_time_is_divided_as_it_was_spent(seed, tmp_path):
    rng, clock, step, start, earlier = random.Random(seed), 0, 0, 0, []
    pace, spent = rng.randint(1, 5), dict.fromkeys(["repeated steps", "stalls", "restarts"], 0)
    for left in reversed(range(rng.randint(2, 5))):
        events = [event("resumed", clock, step=step, earlier=list(earlier))] if earlier else []
        steps, stall, restart = rng.randint(10, 900), rng.randint(60, 600), rng.randint(20, 900)
        clock, step = clock + steps * pace + stall, step + steps
        spent["stalls"] += stall
        events += [event("stall", clock - 9), event("stall-cleared", clock - 1, seconds=stall)]
        if not left:
            last = attempt(tmp_path / "last", start, *events, end=clock)
            break
        events.append(event(rng.choice(["incident", "preempted"]), clock, step=step, seconds=3))
        earlier.append(str(attempt(tmp_path / rng.choice(["last", "elsewhere"]), start, *events)))
        lost = rng.randrange(steps)
        clock, step, start = clock + restart, step - lost, clock + restart - 5
        spent["restarts"] += restart
        spent["repeated steps"] += lost * pace
    divided = {name: sum(parts) for name, parts in history.divide_time(read_attempts(last.parent)).items()}
    assert divided == pytest.approx(spent | {"training": step * pace})


def test_what_the_files_cannot_tell_is_unknown(tmp_path):
    killed = save(attempt(tmp_path, 0), snapshot([RankState(0)], age=600))
    attempt(tmp_path, 100, event("resumed", 110, earlier=[str(killed), "/go\0ne/20260310-210000-abcd"]))
    text = ddp_guard("explain", tmp_path).stdout
    assert "3 attempts. The last: ended with no incident; when and why is unknown" in text
    assert "killed from outside" in text
    assert (times(tmp_path)["repeated steps"], times(tmp_path)["restarts"]) == ("unknown", "unknown")
    assert times(tmp_path)["training"].endswith("and an unknown part")


def test_a_stall_that_stops_the_job_is_no_training(tmp_path):
    stall = replace(mismatch(), kind="stall", ranks=(RankState(1, stalled_for=90),))
    save(attempt(tmp_path, 0, event("stall", 70), event("incident", 100, step=10)), stall)
    attempt(tmp_path, 110, event("resumed", 120, step=8), end=150)
    assert times(tmp_path) == {
        "training": "38 s",
        "repeated steps": "2 s (2 steps)",
        "stalls": "90 s",
        "restarts": "20 s",
    }


def test_the_snapshot_of_a_preempted_attempt_does_not_hide_the_incident(tmp_path):
    save(attempt(tmp_path, 0, event("incident", 5)), incident := mismatch())
    save(attempt(tmp_path, 10, event("resumed", 11), event("preempted", 15)), snapshot([RankState(0)], age=600))
    text = ddp_guard("explain", tmp_path).stdout
    assert (incident.advice in text, "killed from outside" in text) == (True, False)


def test_the_attempts_of_earlier_jobs_are_left_out(tmp_path):
    attempt(tmp_path, 0, event("resumed", 1), end=5)
    attempt(tmp_path, 10, event("incident", 11))
    first = attempt(tmp_path, 20, event("incident", 21))
    assert len(read_attempts(tmp_path)) == 2
    last = attempt(tmp_path, 30, event("resumed", 31, earlier=[str(first)]))
    assert [each.run for each in read_attempts(tmp_path)] == [first.name, last.name]


def test_damaged_lines_are_skipped_and_users_text_stays_text_also_from_a_url(tmp_path):
    odd = [
        [],
        {"event": "resumed"},
        event("stall", 1, time="2026-03-10T22:00:00"),
        event("stall-cleared", 1, seconds=-1),
    ]
    folder = attempt(tmp_path, 0, *odd, event("resumed", 2, summary="<b>\x1b ftp://a:hush@b"), end=9)
    with (folder / "events.jsonl").open("a") as file:
        file.write('{"event":"inc')
    fsspec.filesystem("memory").put(str(folder), str(folder), recursive=True)
    text = ddp_guard("explain", tmp_path).stdout
    assert "2026-03-10 22:00:02   <b>\\x1b ftp://a:***@b\n  2026-03-10 22:00:09   finished" in text
    assert ddp_guard("explain", f"memory://{tmp_path}").stdout == text
    assert len(json.loads(ddp_guard("explain", tmp_path, "--json").stdout)["attempts"][0]["events"]) == 1
    ddp_guard("explain", tmp_path, "--html", tmp_path / "page.html")
    assert "&lt;b&gt;\\x1b ftp://a:***@b" in (tmp_path / "page.html").read_text()
