"""The stream of events and its outlets, in this process."""

import contextlib
import dataclasses
import json
import logging
import os
import sys
import threading
import warnings

import fsspec
import pytest

from lightning_ddp_guard import GuardWarning
from lightning_ddp_guard.records import Finding, Incident, Kind
from lightning_ddp_guard.reporting import events, outlets
from tests.cli.reports import ddp_guard, mismatch, refusal, save

FINDING = Finding("keys-differ", "The ranks logged other keys.", "Log the same.", ranks=(1,))
INCIDENT = Incident(Kind.STALL, [1], "data", "rank 1 is stuck", "Look.")
STALL, CLEARED = events.of_stall(INCIDENT, "rank 1 is late"), events.of_cleared_stall([1], 70)


def lines(folder):
    events.flush(60)
    return [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]


@contextlib.contextmanager
def root_handlers(*handlers):
    """In place of pytest's own, which would keep logging.lastResort quiet."""
    before, logging.root.handlers = logging.root.handlers, list(handlers)
    try:
        yield
        events.flush(60)
    finally:
        logging.root.handlers = before


@pytest.mark.parametrize("action", ["default", "always", "ignore", "error"])
def test_a_finding_reaches_each_outlet_once_whatever_the_filters(action, tmp_path, caplog, capsys):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        with pytest.raises(GuardWarning) if action == "error" else contextlib.nullcontext():
            events.emit_finding(FINDING, str(tmp_path))
    (line,) = lines(tmp_path)
    assert (line["event"], line["code"], line["ranks"], line["run"]) == ("finding", "keys-differ", [1], tmp_path.name)
    assert caplog.record_tuples == [("lightning_ddp_guard", logging.WARNING, str(FINDING))]
    assert capsys.readouterr().err == f"\n{FINDING}\n"
    assert [str(each.message) for each in caught] == [str(FINDING)] * (action in ("default", "always"))


def test_a_filter_that_names_the_finding_ignores_it(tmp_path, caplog, capsys):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\[ddp-guard:keys-differ")
        events.emit_finding(FINDING, str(tmp_path))
        assert (list(tmp_path.iterdir()), caplog.records, capsys.readouterr().err) == ([], [], "")
        warnings.resetwarnings()
        warnings.filterwarnings("ignore", ".*")
        events.emit_finding(FINDING, str(tmp_path))
    assert len(lines(tmp_path)) == 1


def test_the_terminal_has_one_copy_with_no_handler_and_with_one_that_writes_there(tmp_path, capsys):
    with root_handlers():
        events.emit(STALL, str(tmp_path))
    assert capsys.readouterr().err == "rank 1 is late\n"
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("%(levelname)s %(message)s"))
    with root_handlers(handler):
        events.emit(STALL, str(tmp_path))
    assert capsys.readouterr().err == "WARNING rank 1 is late\n"
    handler.setLevel(logging.ERROR)
    with root_handlers(handler):
        events.emit(STALL, str(tmp_path))
    assert capsys.readouterr().err == "rank 1 is late\n"


def test_a_handler_that_is_stuck_does_not_keep_an_incident_from_the_terminal(tmp_path, capsys):
    handler = logging.StreamHandler(sys.stderr)
    with root_handlers(handler), handler.lock:
        events.emit(events.of_incident(INCIDENT), str(tmp_path))
        assert "rank 1 is stuck" in capsys.readouterr().err


def test_users_text_stays_text(tmp_path):
    path = os.fsdecode(b"caf\xe9 100%s {0}\x1b[2J\n.ckpt")
    handler = logging.FileHandler(tmp_path / "own.log", encoding="utf-8")
    with contextlib.closing(handler), root_handlers(handler):
        events.emit(events.of_resume(path, path), str(tmp_path), show=False)
    assert [line["checkpoint"] for line in lines(tmp_path)] == [path]
    assert (tmp_path / "own.log").read_text() == "ddp-guard: caf\\udce9 100%s {0}\\x1b[2J\n.ckpt\n"


def test_a_blocked_disk_holds_up_neither_the_caller_nor_the_other_outlets(tmp_path, monkeypatch):
    unblock, heard, makedirs = threading.Event(), threading.Event(), os.makedirs
    monkeypatch.setattr(os, "makedirs", lambda *args, **kwargs: unblock.wait(60) and makedirs(*args, **kwargs))
    monkeypatch.setattr(events, "OUTLETS", [lambda event: heard.set()])
    for event in (STALL, CLEARED, STALL):
        events.emit(event, str(tmp_path))
    assert heard.wait(60)
    assert not list(tmp_path.iterdir())
    unblock.set()
    assert [line["event"] for line in lines(tmp_path)] == ["stall", "stall-cleared", "stall"]


def test_a_full_disk_costs_only_the_line(tmp_path, caplog):
    (tmp_path / "events.jsonl").symlink_to("/dev/null/none")
    events.emit(events.of_incident(INCIDENT), str(tmp_path), may_repeat=True)
    events.flush(60)
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    (tmp_path / "events.jsonl").unlink()
    (tmp_path / "events.jsonl").write_text('{"event":"fin')
    outlets.to_file(dataclasses.replace(STALL, folder=str(tmp_path)))
    assert json.loads((tmp_path / "events.jsonl").read_text().splitlines()[1])["event"] == "stall"


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_an_event_that_another_process_has_announced_is_only_printed(scheme, tmp_path, caplog, capsys):
    folder, told = f"{scheme}{tmp_path}/run", [STALL, CLEARED, STALL, events.of_incident(INCIDENT)]
    for event in told:
        events.emit(event, folder, may_repeat=True)
        events.emit(event, folder, may_repeat=True)
    events.flush(60)
    with fsspec.open(f"{folder}/events.jsonl") as file:
        assert [json.loads(line)["event"] for line in file] == [event.kind for event in told]
    assert caplog.messages == [event.message for event in told]
    assert capsys.readouterr().err.count("rank 1 is stuck") == 2


def test_a_server_that_is_out_of_reach_leaves_the_file_on_this_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    events.emit(STALL, "nowhere://bucket/run")
    assert len(lines(tmp_path / "ddp_guard" / "run")) == 1


@pytest.mark.parametrize("scheme", ["", "memory://"])
@pytest.mark.parametrize("command", ["explain", "status"])
def test_the_commands_point_at_the_events_of_a_run_that_left_nothing_else(command, scheme, tmp_path):
    folder = f"{scheme}{tmp_path}/20990101-000000-abcd"
    events.emit(STALL, folder)
    events.flush(60)
    for named in (folder, os.path.dirname(folder)):
        assert f"{folder}/events.jsonl" in refusal(command, named)


def test_explain_does_not_take_the_events_for_a_log_with_no_fault(tmp_path):
    events.emit(events.of_incident(INCIDENT), str(tmp_path))
    events.flush(60)
    assert "name its folder" in refusal("explain", tmp_path / "events.jsonl")


def test_a_run_with_only_events_does_not_hide_an_earlier_incident(tmp_path):
    save(tmp_path, incident := mismatch())
    events.emit(STALL, f"{tmp_path}/20990101-000000-abcd")
    events.flush(60)
    assert incident.summary in ddp_guard("explain", tmp_path).output
