"""An incident, a snapshot and a spool of the first release open whole."""

import html
import json
import re
import shutil
from pathlib import Path

import pytest

from lightning_ddp_guard.records.codec import decode, encode
from lightning_ddp_guard.records.incident import Incident, Snapshot
from tests.cli.reports import ddp_guard
from tests.offline.sentry_server import Server


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).with_name("written_by_6cd20da"), tmp_path / "stored")


def printed(*arguments):
    result = ddp_guard(*arguments)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


def page_of(folder):
    printed("explain", folder, "--html", folder / "page.html")
    return html.unescape((folder / "page.html").read_text(encoding="utf-8"))


def assert_holds(found, written, place="the file"):
    """``found`` has every field of ``written``, with the same value. It may have further fields."""
    if isinstance(written, dict):
        for name, value in written.items():
            assert name in found, f"{place} has lost {name}"
            assert_holds(found[name], value, f"{place}.{name}")
    elif isinstance(written, list):
        assert len(found) == len(written), place
        for n, value in enumerate(written):
            assert_holds(found[n], value, f"{place}[{n}]")
    else:
        assert found == written, place


def test_the_incident_as_text_and_as_a_page(stored):
    written = json.loads((stored / "stopped" / "incident.json").read_text())
    wanted = [written[name] for name in ("kind", "summary", "advice", "where", "rescue")]
    wanted += [cell for row in written["rows"] for cell in row["cells"]]
    wanted += [f"#{written['divergence']}", "first divergence", "train.py:30", "node1"]
    wanted += [frame["code"] for rank in written["ranks"] for frame in rank["stack"]]
    for shown in (printed("explain", stored / "stopped", "--all"), page_of(stored / "stopped")):
        assert [text for text in wanted if text not in shown] == []
    assert printed("explain", stored / "stopped").startswith(f"ddp-guard: {written['summary']}   [mismatch]")


def test_every_field_of_the_incident_survives(stored):
    written = json.loads((stored / "stopped" / "incident.json").read_text())
    assert json.loads(printed("explain", stored / "stopped", "--json")) == written
    # That is the file passed through. These have been through the records.
    assert_holds(json.loads(printed("status", stored / "stopped", "--json"))["ranks"], written["ranks"])
    assert_holds(json.loads(encode(decode(Incident, json.dumps(written)))), written)
    assert f"the job was stopped: {written['summary']}" in printed("status", stored / "stopped")


def test_the_snapshot_as_text_and_as_a_page(stored):
    folder = stored / "waiting"
    for shown in (printed("status", folder), printed("explain", folder), page_of(folder)):
        assert re.search(r"Ranks 0-1 (are|were) waiting for rank 2", shown)  # the tense goes by the clock
        assert "training_step, train.py:20" in shown


@pytest.mark.parametrize("command", ["status", "explain"])
def test_every_field_of_the_snapshot_survives(stored, command):
    written = json.loads((stored / "waiting" / "status-0.json").read_text())
    assert_holds(json.loads(encode(decode(Snapshot, json.dumps(written)))), written)
    for rank in written["ranks"][:2]:
        rank["status"] = "waiting"  # in backward, which the ranks themselves cannot see
    shown = {name: written[name] for name in ("run", "world_size", "written", "ranks")}
    assert_holds(json.loads(printed(command, stored / "waiting", "--json")), shown | {"awaited": [2]})


def test_the_spool_is_listed(stored):
    assert printed("telemetry", "list", stored).splitlines() == ["https://sentry.test, project 1: 1 event (7.1 kB)"]


def test_the_spooled_event_arrives_whole(stored, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    (envelope,) = (stored / "telemetry").iterdir()
    event = json.loads(envelope.read_bytes().splitlines()[2])
    with Server() as server:
        assert ddp_guard("telemetry", "send", stored, "--dsn", server.dsn).exit_code == 0
    assert [request.event for request in server.requests] == [event]
