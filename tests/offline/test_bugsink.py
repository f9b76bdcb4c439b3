"""Replay into Bugsink, a real Sentry-compatible server. `nox -s bugsink` installs it and runs this."""

import contextlib
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import time
import uuid

import pytest

from tests.offline.island import Attempts, run_command
from tests.offline.sentry_server import events

pytestmark = pytest.mark.bugsink

KEY = uuid.uuid4().hex
CONFIGURATION = """
from bugsink.settings.default import *
SECRET_KEY = "only for this test, on loopback, in a namespace of its own"
ALLOWED_HOSTS = ["127.0.0.1"]
SNAPPEA = {"TASK_ALWAYS_EAGER": True}
EMAIL_BACKEND = "django.core.mail.backends.dummy.EmailBackend"
BUGSINK = {"BASE_URL": "http://127.0.0.1:8000", "PHONEHOME": False, "INGEST_STORE_BASE_DIR": "%s", **%r}
"""
JOB = """
    import multiprocessing, os, sys
    from lightning_ddp_guard import go_offline
    go_offline()
    import sentry_sdk
    from lightning_ddp_guard.records.incident import Incident
    from lightning_ddp_guard.records.incident import Location
    from lightning_ddp_guard.reporting import events

    def rank(number):
        for step in range(5):
            sentry_sdk.capture_exception(ValueError(f"rank {number}, step {step}"))

    sentry_sdk.init(os.environ["JOB_DSN"])
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.map(rank, range(4))
    for culprit, line in ((0, 41), (1, 41), (1, 50)):
        incident = Incident("stall", [culprit], "data", f"rank {culprit} is stuck", "", Location("a.py", line))
        events.emit(events.of_incident(incident), "run", show=False)
    events.flush(60)
"""
_server = None


def start(folder, key, limits):
    global _server
    (folder / "bugsink_conf.py").write_text(CONFIGURATION % (folder / "ingest", limits))
    if not (folder / "db.sqlite3").exists():
        project = f"from projects.models import Project; Project.objects.create(name='job', sentry_key='{key}')"
        for arguments in (["migrate"], ["shell", "-c", project]):
            done = run_command(["bugsink-manage", *arguments], folder)
            assert done.returncode == 0, done.stderr
    with open(folder / "log", "a") as log:
        command = ["gunicorn", "--bind=127.0.0.1:8000", "bugsink.wsgi"]
        _server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    while _server.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", 8000)):
            return
        time.sleep(0.1)
    raise RuntimeError((folder / "log").read_text())


def stop():
    _server.terminate()
    _server.wait()


@contextlib.contextmanager
def bugsink(island, folder, **limits):
    island.call(start, folder, KEY, limits)
    try:
        yield
    finally:
        island.call(stop)


def stored(folder):
    with contextlib.closing(sqlite3.connect(folder / "db.sqlite3")) as database:
        return database.execute("select event_id, issue_id from events_event").fetchall()


def test_every_event_arrives_once(island, tmp_path, spool):
    assert shutil.which("bugsink-manage"), "Bugsink is not installed: run nox -s bugsink"
    home = tmp_path / "server"
    home.mkdir()

    def send(*options):
        command = [sys.executable, "-m", "lightning_ddp_guard.cli", "telemetry", "send", spool, *options]
        return island.run(command, tmp_path, check=False)

    assert island.python(JOB, tmp_path, {"JOB_DSN": f"http://{KEY}@127.0.0.1:8000/1"}).attempts == Attempts()
    spooled = events(spool)
    assert len(spooled) == 23
    first = min(spool.iterdir())
    first_bytes = first.read_bytes()

    with bugsink(island, home, MAX_EVENTS_PER_PROJECT_PER_5_MINUTES=10):
        wrong_key = send("--dsn", f"http://{uuid.uuid4().hex}@127.0.0.1:8000/1")
        assert (wrong_key.code, len(events(spool))) == (1, 23)
        assert "403" in wrong_key.out

        limited = send("--max-wait", "0")
        assert "429" in limited.out
        assert (limited.code, len(stored(home)), len(events(spool))) == (1, 10, 13)

    with contextlib.closing(sqlite3.connect(home / "db.sqlite3")) as database, database:
        database.execute("update projects_project set quota_exceeded_until = null")  # five minutes pass
    with bugsink(island, home):
        assert send().code == 0
        assert os.listdir(spool) == ["sent"]

        first.write_bytes(first_bytes)  # as if the sender had been killed between the answer and the removal
        again = send()
        assert again.code == 0, again.out

        huge = b'{"message":"%s"}' % (b"x" * 2**21)
        first.write_bytes(first_bytes.splitlines()[0] + b'\n{"type":"event","length":%d}\n%s\n' % (len(huge), huge))
        assert "413" in send().out
        assert os.listdir(spool / "rejected") == [first.name]

    assert sorted(event_id for event_id, _ in stored(home)) == sorted(event["event_id"] for event in spooled)
    issue_of = dict(stored(home))
    same_line, other_rank, other_line = (issue_of[event["event_id"]] for event in spooled[-3:])
    assert same_line == other_rank != other_line
