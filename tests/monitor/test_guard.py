"""One Guard in this process, with no process group."""

import dataclasses
import json
import os
import threading

import pytest

from lightning_ddp_guard import GuardError, stage
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.monitor.guard import Config, Guard
from lightning_ddp_guard.records.incident import Incident
from lightning_ddp_guard.records.names import Kind
from lightning_ddp_guard.records.state import RankState
from lightning_ddp_guard.reporting import events


class Owner:
    value = "stock"


class Checkpoint:
    def __init__(self, save):
        self.save, self.passes_collectives = lambda run, **_: save(run), False

    def is_wanted(self):
        return True


def start(folder, **options):
    return Guard.start(Config(Settings(), 1800, str(folder), **options))


def test_close_takes_away_its_threads_patches_and_files(tmp_path):
    threads, guard = set(threading.enumerate()), start(tmp_path / "reports")
    guard.patches.set(Owner, "value", "patched")
    assert (Guard.current(), start(tmp_path)) == (guard, None)
    guard.close()
    assert (Guard.current(), Owner.value, set(threading.enumerate())) == (None, "stock", threads)
    assert not list(tmp_path.iterdir())


def test_a_stage_may_be_named_by_a_file_name_that_is_not_utf_8(tmp_path):
    guard = start(tmp_path)
    with stage(os.fsdecode(b"caf\xe9.jpg")):
        guard.note_progress()
    guard.close()
    assert guard.incident is None


def test_a_signal_with_no_fault_makes_the_guard_stand_aside(tmp_path):
    guard = start(tmp_path)
    guard.interrupt()
    guard.close(SystemExit(1))
    assert (guard.incident, guard.is_halted()) == (None, False)


def stopped(folder, save, **options):
    """Stop a job whose one rank can rescue, and return what it raised and what it wrote."""
    guard = start(folder, rescue=Checkpoint(save), **options)
    incident = Incident(Kind.FINDING, [0], "validation", "wrong", "mend it", ranks=(RankState(0, can_rescue=True),))
    with pytest.raises(GuardError) as raised:
        guard.stop(incident)
    guard.close(raised.value)
    return raised.value.incident, json.loads(next(folder.glob("*/incident.json")).read_text())


def test_the_report_is_on_disk_before_the_rescue_begins_and_an_outlet_hears_once(tmp_path, capsys, monkeypatch):
    heard = []
    monkeypatch.setattr(events, "OUTLETS", [*events.OUTLETS, heard.append])

    def save(run):
        (tmp_path / run / "rescue.ckpt").write_text(str(len(list(tmp_path.glob("*/incident.json")))))
        return "Training state saved."

    incident, written = stopped(tmp_path, save)
    assert next(tmp_path.glob("*/rescue.ckpt")).read_text() == "1"
    assert written["rescue"] == incident.rescue
    assert incident.rescue.startswith("Training state saved")
    assert [event.incident for event in heard] == [dataclasses.replace(incident, rescue="")]
    assert capsys.readouterr().err.count("ddp-guard: wrong") == 1


def test_a_rescue_that_fails_or_blocks_is_reported_and_holds_nothing_up(tmp_path):
    unblock = threading.Event()

    def fails(run):
        raise OSError("no space left")

    assert stopped(tmp_path / "a", fails)[1]["rescue"] == "No rescue checkpoint: no space left."
    _, written = stopped(tmp_path / "b", lambda run: unblock.wait(), rescue_limit=0.2)
    unblock.set()
    assert written["rescue"] == "No rescue checkpoint: it did not finish within 0.2 s."
