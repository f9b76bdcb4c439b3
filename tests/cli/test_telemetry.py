"""Every destination here is a server of the test's own, on loopback."""

import json
import os
import signal
import subprocess
import sys
import threading
from datetime import datetime, timezone

import pytest
from click.testing import CliRunner

from lightning_ddp_guard.cli import app
from lightning_ddp_guard.offline import links
from lightning_ddp_guard.offline.mode import Mode
from lightning_ddp_guard.offline.sentry import replay
from tests.offline.sentry_server import Server, messages, put


@pytest.fixture(autouse=True)
def _direct_and_quick(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(replay, "_PAUSES_S", (0, 0))


@pytest.fixture
def server():
    with Server() as running:
        yield running


def telemetry(*arguments):
    result = CliRunner().invoke(app, ["telemetry", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


def fill(folder, dsn, names):
    return [put(folder, name, dsn) for name in names]


def test_each_event_goes_to_its_own_destination_once(tmp_path, server):
    spool = tmp_path / "ddp_guard" / "telemetry"
    fill(spool, server.dsn, "ab")
    put(spool, "c", f"http://other:hush@127.0.0.1:{server.server_port}/prefix/8", sent_at="2020-01-01T00:00:00Z")
    code, listing = telemetry("list", tmp_path)
    assert (code, server.requests) == (0, [])
    assert f"{server.url}, project 7: 2 events" in listing

    code, output = telemetry("send", tmp_path / "ddp_guard")
    assert (code, server.accepted, os.listdir(spool)) == (0, ["a", "b", "c"], ["sent"])
    assert f"Sending to {server.url}/prefix, project 8: 1 event" in output
    assert "2/2" in output
    assert "hush" not in listing + output
    last = server.requests[-1]
    assert last.path == "/prefix/api/8/envelope/"
    assert "sentry_key=other" in last.headers["X-Sentry-Auth"]
    sent_at = json.loads(last.body.splitlines()[0])["sent_at"].replace("Z", "+00:00")
    assert abs(datetime.now(timezone.utc) - datetime.fromisoformat(sent_at)).total_seconds() < 300
    assert (telemetry("send", spool)[0], len(server.requests)) == (0, 3)


def test_what_was_sent_is_set_aside_and_can_be_sent_again_as_the_output_says(tmp_path, server):
    fill(tmp_path, server.dsn, "ab")
    output = telemetry("send", tmp_path)[1]
    assert (messages(tmp_path), messages(tmp_path / "sent")) == ([], ["a", "b"])
    for text in (output, telemetry("list", tmp_path)[1]):
        assert f"ddp-guard telemetry send {tmp_path / 'sent'}" in text and f"rm -r {tmp_path / 'sent'}" in text
    assert (telemetry("send", tmp_path / "sent")[0], server.accepted) == (0, list("abab"))
    assert (messages(tmp_path / "sent"), len(list((tmp_path / "sent").rglob("*")))) == (["a", "b"], 2)


def test_dsn_replaces_every_trace_of_the_old_destination(tmp_path, server):
    put(tmp_path, "a", "http://oldkey@127.0.0.1:1/1", trace={"public_key": "oldkey"})
    put(tmp_path, "b", None)
    assert "No valid DSN: 1 event" in telemetry("list", tmp_path)[1]
    assert telemetry("send", tmp_path, "--dsn", server.dsn)[0] == 0
    assert server.accepted == ["a", "b"]
    assert b"oldkey" not in server.requests[0].body


@pytest.mark.parametrize("command", ["list", "send"])
def test_an_empty_spool_is_success_and_a_wrong_path_is_not(tmp_path, command):
    code, output = telemetry(command, tmp_path)
    assert (code, "Nothing to send" in output) == (0, True)
    for folder in (tmp_path / "telemtry", tmp_path / "ddp_guard" / "telemetry"):
        code, output = telemetry(command, folder)
        assert (code, "does not exist" in output) == (2, True)
    assert os.listdir(tmp_path) == []


def test_the_folder_that_the_summary_named_leads_to_the_trainers_also_in_a_copy(tmp_path, server):
    named, true = tmp_path / "job/ddp_guard/telemetry", tmp_path / "job/root/ddp_guard/telemetry"
    put(true, "a", server.dsn)
    links.lead_to(str(true), Mode(str(true), announced=str(named)))
    copy = (tmp_path / "job").rename(tmp_path / "copy")
    code, output = telemetry("send", copy / "ddp_guard/telemetry")
    assert (code, len(server.requests), "1 sent" in output) == (0, 1, True)
    (copy / "root").rename(copy / "gone")
    assert "which does not exist" in telemetry("list", copy)[1]


def test_the_wandb_runs_that_wait_are_listed_with_their_command(tmp_path):
    spool = tmp_path / "root/ddp_guard/telemetry"
    linked, synced, beside = (
        tmp_path / f"{at}/wandb/offline-run-{n}" for n, at in enumerate(["my logs", *["root"] * 2])
    )
    for run in (linked, synced, beside):
        run.mkdir(parents=True)
        (run / "run-a.wandb").touch()
    (synced / "run-a.wandb.synced").touch()
    links.lead_to(str(linked), Mode(str(spool)))
    for folder in (spool, spool.parent, tmp_path / "root"):
        assert f"2 wandb runs wait. To upload:\n  wandb sync '{linked}' {beside}\n" in telemetry("list", folder)[1]


@pytest.mark.parametrize("dsn", ["", "sentry.test/1", "https://sentry.test/1", "https://k@h.test", "https://k@h:x/1"])
def test_a_bad_dsn_sends_nothing(tmp_path, server, dsn):
    put(tmp_path, "a", server.dsn)
    assert (telemetry("send", tmp_path, "--dsn", dsn)[0], server.requests, messages(tmp_path)) == (2, [], ["a"])


def test_a_damaged_file_is_set_aside_and_the_rest_is_sent(tmp_path, server):
    _, cut, _ = fill(tmp_path, server.dsn, "abc")
    cut.write_bytes(remains := cut.read_bytes()[:-9])
    (tmp_path / "notes.txt").touch()
    (tmp_path / ".being-written.envelope").touch()
    assert "cut short" in telemetry("list", tmp_path)[1]
    assert cut.exists()

    code, output = telemetry("send", tmp_path)
    assert (code, server.accepted) == (1, ["a", "c"])
    assert f"{cut.name} is damaged: its event is cut short" in output
    assert (tmp_path / "damaged" / cut.name).read_bytes() == remains
    assert sorted(os.listdir(tmp_path)) == [".being-written.envelope", "damaged", "notes.txt", "sent"]
    assert telemetry("send", tmp_path)[0] == 0


def test_what_was_dropped_is_told_until_the_spool_is_sent(tmp_path, server):
    put(tmp_path, "a", server.dsn)
    for writer in "xy":
        rows = [{"reason": "the disk was full", "type": "event", "count": 2}]
        (tmp_path / f"dropped-{writer}.json").write_text(json.dumps({"format": 1, "dropped": rows}))
    for command in ("list", "send"):
        assert "dropped 4 events because the disk was full" in telemetry(command, tmp_path)[1]
    assert os.listdir(tmp_path) == ["sent"]


def test_413_is_never_retried(tmp_path, server):
    server.script = lambda request: (413, {}, b"too big\x1b[2J") if request.event["message"] == "b" else 200
    fill(tmp_path, server.dsn, "abc")
    code, output = telemetry("send", tmp_path)
    assert (code, server.accepted, messages(tmp_path / "rejected")) == (1, ["a", "c"], ["b"])
    assert "413 too big\\x1b" in output
    assert (telemetry("send", tmp_path)[0], len(server.requests)) == (0, 3)


def test_429_is_waited_out_while_other_categories_go_on(tmp_path, server):
    server.script = lambda _: 200 if server.requests else (429, {"X-Sentry-Rate-Limits": "2:error:key"})
    fill(tmp_path, server.dsn, "ab")
    put(tmp_path, "trace", server.dsn, kind="transaction")
    code, output = telemetry("send", tmp_path)
    order = [json.loads(request.body.splitlines()[2])["message"] for request in server.requests]
    assert (code, order) == (0, ["a", "trace", "a", "b"])
    stamps = [datetime.fromisoformat(json.loads(r.body.splitlines()[0])["sent_at"][:-1]) for r in server.requests]
    assert (stamps[2] - stamps[0]).total_seconds() >= 2
    assert "--max-wait" not in output


@pytest.mark.parametrize(
    ("answer", "requests", "message"),
    [
        ((429, {"Retry-After": "3600"}), 1, "3600 s"),
        ((200, {"Content-Type": "text/html"}, b"<html>Log in"), 3, "login page"),
        ((302, {"Location": "/elsewhere"}), 1, "302"),
        (403, 1, "403"),
        (500, 9, "500"),
    ],
)
def test_what_was_not_accepted_is_kept(tmp_path, server, answer, requests, message):
    server.script = lambda _: answer
    fill(tmp_path, server.dsn, "abcde")
    code, output = telemetry("send", tmp_path)
    assert (code, len(server.requests), messages(tmp_path)) == (1, requests, list("abcde"))
    assert message in output


def test_neither_a_dead_server_nor_a_fatal_envelope_holds_back_the_rest(tmp_path, server):
    server.script = lambda request: 500 if request.event["message"] == "b" else 200
    put(tmp_path, "a", "http://key@127.0.0.1:1/1")
    fill(tmp_path, server.dsn, "bc")
    code, output = telemetry("send", tmp_path)
    assert (code, server.accepted, messages(tmp_path)) == (1, ["c"], ["a", "b"])
    assert "Connection refused" in output


def test_a_proxy_is_used(tmp_path, server, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("http_proxy", server.url)
    put(tmp_path, "a", "http://key@127.0.0.1:1/1")
    assert telemetry("send", tmp_path)[0] == 0
    assert server.requests[0].path == "http://127.0.0.1:1/api/1/envelope/"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_send_goes_on_where_it_stopped(tmp_path, server, number):
    reached, released = threading.Event(), threading.Event()

    def hold_the_third(request):
        if request.event["message"] == "c" and not reached.is_set():
            reached.set()
            released.wait(60)
            return 503
        return 200

    server.script = hold_the_third
    fill(tmp_path, server.dsn, "abcd")
    # A test run that was started in the background inherits SIGINT as ignored.
    start = "import signal; signal.signal(2, signal.default_int_handler); import lightning_ddp_guard.cli.__main__"
    sender = subprocess.Popen([sys.executable, "-c", start, "telemetry", "send", tmp_path], stderr=subprocess.PIPE)
    try:
        assert reached.wait(60)
        code, output = telemetry("send", tmp_path)
        assert (code, "another ddp-guard telemetry send" in output) == (1, True)
    finally:
        sender.send_signal(number)
        errors = sender.communicate(timeout=60)[1]
        released.set()
    assert sender.returncode == (130 if number == signal.SIGINT else -number)
    assert b"Traceback" not in errors
    assert messages(tmp_path) == ["c", "d"]
    assert (telemetry("send", tmp_path)[0], server.accepted) == (0, list("abcd"))
