"""Notifications, sent to a local server in a namespace with no route out."""

import importlib.util
import sys

import pytest

from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.reporting import events, notify
from tests.offline.island import Attempts, open_island, run_command, write_script
from tests.reporting.inbox import inbox

needs_apprise = pytest.mark.skipif(not importlib.util.find_spec("apprise"), reason="needs apprise")

JOB = """
    import dataclasses, os, sys, warnings
    from lightning_ddp_guard import _deadlines, go_offline
    from lightning_ddp_guard.records import Finding, Incident
    from lightning_ddp_guard.reporting import events, notify
    events.TIMING = dataclasses.replace(events.TIMING, notification=100)
    server, stuck = sys.argv[1], Incident("stall", [1], "data", "rank 1 is stuck", "Look.", retry=True)
"""


@pytest.fixture(scope="module")
def island():
    with open_island() as opened:
        yield opened


def with_an_inbox(source, folder):
    with inbox() as (url, messages):
        done = run_command([sys.executable, write_script(JOB + source, folder), url], folder)
    assert done.returncode == 0, done.stderr
    return messages, done.stderr


@needs_apprise
def test_each_event_but_a_finding_is_sent_once_and_a_silent_server_holds_up_neither_that_nor_the_exit(island, tmp_path):
    source = """
    os.environ["DDP_GUARD_NOTIFY"] = f"{server}/, json://127.0.0.1:1/ {server}/"
    events.emit_finding(Finding("keys-differ", "Other keys.", "Log the same."), "run")
    events.emit(events.of_stall(stuck, "rank 1 is late"), "run")
    events.emit(events.of_stall(stuck, "another node's copy"), "run", announce=False)
    events.emit(events.of_cleared_stall([1], 70), "run")
    for _ in range(2):
        events.emit(events.of_incident(stuck), "run", may_repeat=True)
    events.emit(events.of_resume("a.ckpt", "resuming"), "run")
    events.flush(100)
    events.TIMING = dataclasses.replace(events.TIMING, notification=0.3)
    notify.use((f"{server}/silent?rto=9999",))
    events.emit(events.of_resume("a.ckpt", "resuming"), "run")
    events.flush(9999)
    """
    (messages, errors), attempts = island.call(with_an_inbox, source, tmp_path)
    assert [each["title"].split()[1] for each in messages] == ["stall", "stall-cleared", "incident", "resumed"]
    assert messages[2]["type"] == "failure"
    assert all(part in messages[2]["message"] for part in ("rank 1 is stuck", "A restart can help.", "Folder: run"))
    assert (errors.count("a notification did not reach json://."), attempts) == (4, Attempts())


@needs_apprise
def test_offline_mode_holds_back_all_but_those_for_a_host_that_is_kept_online(island, tmp_path):
    source = """
    go_offline(keep_online="127.0.0.1")
    notify.use((server, "jsons://hooks.test/a", "ntfy://topic"))
    events.emit(events.of_incident(stuck), "run")
    events.flush(100)
    """
    (messages, errors), attempts = island.call(with_an_inbox, source, tmp_path)
    assert (len(messages), errors.count("held back"), attempts) == (1, 2, Attempts())


def refusal_of(value):
    with pytest.raises(ValueError) as refused:
        Settings.read(notify=value)
    return str(refused.value)


@needs_apprise
@pytest.mark.parametrize("value", ["slak://hush/a/b", "hush", ["json://a.test", "slack://hush"], True, 5])
def test_a_bad_url_is_refused_and_not_quoted(island, value):
    text, attempts = island.call(refusal_of, value)
    assert "in notify is not one that Apprise can use" in text
    assert ("hush" in text, attempts) == (False, Attempts())


def test_it_is_off_unless_asked_for_and_only_then_needs_apprise(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    assert Settings.read().notify == ()
    monkeypatch.setenv("DDP_GUARD_NOTIFY", "json://a.test")
    assert [Settings.read(notify=off).notify for off in ([], "", False, "off")] == [()] * 4
    assert "lightning-ddp-guard[notify]" in refusal_of(None)


def test_users_text_mentions_nobody_and_has_no_secret():
    mentions = ["@everyone", "@channel", "<!here>", "<@U123>", "<#C1>", "<users/all>", "<at>", "@**all**"]
    text = " ".join([*mentions, "in <module>: a @ b"])
    _, body = notify.compose(events.of_resume("", f"{text} ftp://a:hush@b \udce9"))
    assert [mention for mention in mentions if mention in body] == []
    assert f"{text} ftp://a:***@b \\udce9" in body.replace("\u200b", "")
