"""Real Sentry clients, with no route out. `nox -s sentry` runs these on each major release of sentry-sdk."""

import json
import stat
import subprocess
import sys
from pathlib import Path

import certifi
import pytest
import sentry_sdk
import urllib3
from sentry_sdk.envelope import Envelope

from tests.harness import guard_lines
from tests.offline.island import Attempts, run_command, write_script
from tests.offline.sentry_server import Server, events, messages

PRIVATE_CLIENT = """
    import logging, sys
    import sentry_sdk
    logging.basicConfig()
    client = sentry_sdk.Client("https://key@o1.ingest.example.test/5288891", default_integrations=False)
    if "offline" in sys.argv:
        from lightning_ddp_guard import go_offline
        go_offline()
    client.capture_event({"message": "the vendor's own"})
    client.flush(30)
"""


def test_a_private_client_retries_until_the_flag_is_given(island, tmp_path, spool):
    stock = island.python(PRIVATE_CLIENT, tmp_path)
    assert "Retrying (Retry(total=2" in stock.err
    assert "Name or service not known" in stock.err
    assert "/api/5288891/" in stock.err
    assert set(stock.attempts.names) == {"o1.ingest.example.test"}

    offline = island.run([sys.executable, "script.py", "offline"], tmp_path)
    assert "Retrying" not in offline.err
    assert offline.attempts == Attempts()
    assert messages(spool) == ["the vendor's own"]


def test_the_island_counts_connections_that_need_no_name(island, tmp_path):
    run = island.python("import socket; socket.socket().connect_ex(('192.0.2.1', 443))", tmp_path)
    assert run.attempts == Attempts(connections=1)


def test_every_client_is_spooled_whenever_it_was_made(island, tmp_path, spool):
    run = island.python(
        """
        import sentry_sdk
        from sentry_sdk.transport import HttpTransport
        from lightning_ddp_guard import go_offline

        class Derived(HttpTransport):
            pass

        sentry_sdk.init("https://one@a.test/1", traces_sample_rate=1.0)
        before = sentry_sdk.Client("https://two:secret@b.test:9000/prefix/2")
        go_offline()
        go_offline()
        sentry_sdk.capture_message("global, before")
        before.capture_event({"message": "private, before"})
        sentry_sdk.Client("https://three@c.test/3").capture_event({"message": "private, after"})
        sentry_sdk.Client("https://three@c.test/3", transport=Derived).capture_event({"message": "derived"})
        sentry_sdk.init("https://four@d.test/4")
        sentry_sdk.capture_message("global, after")
        """,
        tmp_path,
    )
    assert run.attempts == Attempts()
    stored = [Envelope.deserialize(path.read_bytes()) for path in sorted(spool.iterdir())]
    assert [(one.get_event()["message"], one.headers["dsn"]) for one in stored] == [
        ("global, before", "https://one@a.test/1"),
        ("private, before", "https://two:secret@b.test:9000/prefix/2"),
        ("private, after", "https://three@c.test/3"),
        ("derived", "https://three@c.test/3"),
        ("global, after", "https://four@d.test/4"),
    ]
    assert all(one.headers["event_id"] == one.get_event()["event_id"] for one in stored)
    assert not any("sent_at" in one.headers for one in stored)
    assert {stat.S_IMODE(path.stat().st_mode) for path in spool.iterdir()} == {0o600}
    assert run.err.count("offline mode") == 1


def test_a_crash_is_spooled_with_its_attachment_and_session(island, tmp_path, spool):
    run = island.python(
        """
        from lightning_ddp_guard import go_offline
        go_offline()
        import sentry_sdk
        sentry_sdk.init("https://key@a.test/1", release="1")
        if hasattr(sentry_sdk, "get_isolation_scope"):
            scope = sentry_sdk.get_isolation_scope()
            scope.start_session()
        else:
            scope = sentry_sdk.Hub.current.scope
            sentry_sdk.Hub.current.start_session()
        scope.add_attachment(bytes=bytes(range(256)), filename="state.bin")
        1 / 0
        """,
        tmp_path,
        check=False,
    )
    assert (run.code, run.attempts) == (1, Attempts())
    items = {item.type: item for path in spool.iterdir() for item in Envelope.deserialize(path.read_bytes()).items}
    assert items["attachment"].get_bytes() == bytes(range(256))
    assert items["event"].get_event()["exception"]["values"][0]["type"] == "ZeroDivisionError"
    assert "session" in items


def test_what_a_client_had_queued_is_spooled(island, tmp_path, spool):
    run = island.python(
        """
        import threading, sentry_sdk
        from lightning_ddp_guard import go_offline
        client, busy = sentry_sdk.Client("https://key@a.test/1"), threading.Event()
        client.transport._worker.submit(busy.wait)
        client.capture_event({"message": "queued"})
        go_offline()
        busy.set()
        client.flush(30)
        """,
        tmp_path,
    )
    assert (messages(spool), run.attempts) == (["queued"], Attempts())


def test_an_async_client_is_spooled(island, tmp_path, spool):
    from sentry_sdk import transport

    if not getattr(transport, "ASYNC_TRANSPORT_AVAILABLE", False):
        pytest.skip("this sentry-sdk has no async transport, or httpcore and anyio are missing")
    run = island.python(
        """
        import asyncio, sentry_sdk
        from lightning_ddp_guard import go_offline
        go_offline()
        async def main():
            client = sentry_sdk.Client("https://key@a.test/1", transport=sentry_sdk.transport.AsyncHttpTransport)
            client.capture_event({"message": "async"})
        asyncio.run(main())
        """,
        tmp_path,
    )
    assert (messages(spool), run.attempts) == (["async"], Attempts())


CHILDREN = """
    import multiprocessing, os, subprocess, sys

    def report(name, then=None):
        import sentry_sdk
        client = sentry_sdk.Client("https://key@a.test/1", default_integrations=False)
        client.capture_event({"message": f"{name} {os.environ['WANDB_MODE']}"})
        if then:
            start(then, f"{then} of {name}")
        os._exit(0)

    def start(method, *args, target=report):
        child = multiprocessing.get_context(method).Process(target=target, args=args)
        child.start()
        child.join()
        assert child.exitcode == 0

    if sys.argv[1:] == ["subprocess"] and __name__ == "__main__":
        report("subprocess")
    elif __name__ == "__main__":
        start("forkserver", target=int)  # the fork server is older than offline mode
        from lightning_ddp_guard import go_offline
        go_offline()
        start("fork", "fork")
        start("spawn", "spawn", "spawn")
        start("forkserver", "forkserver")
        os.mkdir("elsewhere")
        subprocess.run([sys.executable, os.path.abspath(__file__), "subprocess"], cwd="elsewhere", check=True)
"""


@pytest.mark.parametrize("flags", [(), ("-E",)], ids=["plain", "ignoring PYTHONPATH"])
def test_children_of_every_kind_are_covered(island, tmp_path, spool, flags):
    run = island.python(CHILDREN, tmp_path, flags=flags)
    names = ["fork", "forkserver", "spawn", "spawn of spawn", "subprocess"]
    assert messages(spool) == sorted(f"{name} offline" for name in names)
    assert run.attempts == Attempts()
    assert run.err.count("ddp-guard:") == 1


def test_a_child_whose_python_has_only_sentry_is_spooled(island, tmp_path, spool):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (packages,) = (tmp_path / "bare").glob("lib/*/site-packages")
    for module in (sentry_sdk, urllib3, certifi):
        (packages / module.__name__).symlink_to(Path(module.__file__).parent)
    child = """
import sentry_sdk
sentry_sdk.init("https://key@a.test/1")
for _ in range(3):
    sentry_sdk.capture_message("from afar")
"""
    source = f"""
        import subprocess
        from lightning_ddp_guard import go_offline
        go_offline(spool_mb=0.01)
        subprocess.run(["bare/bin/python", "-c", {child!r}], check=True)
    """
    run = island.python(source, tmp_path)
    assert (messages(spool), run.attempts) == (["from afar"] * 2, Attempts())
    (tally,) = spool.glob("dropped-*.json")
    assert json.loads(tally.read_text())["dropped"][0]["count"] == 1
    assert "Traceback" not in run.err


@pytest.mark.parametrize("offline", [True, "auto"])
def test_the_guards_own_log_records_make_no_events(island, tmp_path, offline):
    (tmp_path / "file").touch()
    source = f"""
        import logging, sentry_sdk
        from sentry_sdk.integrations.logging import LoggingIntegration
        from lightning_ddp_guard import go_offline
        logging.basicConfig()
        logging.getLogger("lightning_ddp_guard").setLevel(logging.DEBUG)
        go_offline({offline!r}, report_dir="file")
        sentry_sdk.init("https://key@a.test/1", integrations=[LoggingIntegration(event_level=logging.DEBUG)])
        sentry_sdk.capture_message("the only one")
    """
    run = island.python(source, tmp_path)
    assert run.err.count("DEBUG:lightning_ddp_guard:The spool could not be written") == 1
    assert "dropped 1 event because" in run.err


def test_drop_discards(island, tmp_path):
    run = island.python(
        """
        import sentry_sdk
        from lightning_ddp_guard import go_offline
        go_offline(sentry="drop")
        go_offline()  # keeps the choice
        sentry_sdk.init("https://key@a.test/1")
        sentry_sdk.capture_message("gone")
        """,
        tmp_path,
    )
    assert run.attempts == Attempts()
    assert not (tmp_path / "ddp_guard").exists()
    assert "discarded" in run.err
    assert "telemetry send" not in run.err


def with_a_server(source, folder):
    with Server() as server:
        done = run_command([sys.executable, write_script(source, folder), server.dsn], folder)
    assert done.returncode == 0, done.stderr
    return server.accepted, done.stderr


@pytest.mark.parametrize("call", ["go_offline(keep_online=['127.0.0.1'])", "go_offline('auto')"])
def test_a_server_on_the_premises_is_spared(island, tmp_path, spool, call):
    source = f"""
        import sys, sentry_sdk
        from lightning_ddp_guard import go_offline
        {call}
        for message, dsn in (("near", sys.argv[1]), ("far", "https://key@a.test/1")):
            client = sentry_sdk.Client(dsn, _experiments={{"transport_compression_algo": "gzip"}})
            client.capture_event({{"message": message}})
            client.capture_event({{"message": message}})
            client.flush(30)
    """
    (accepted, _), attempts = island.call(with_a_server, source, tmp_path)
    assert accepted == ["near", "near"]
    assert messages(spool) == ["far", "far"]
    assert set(attempts.names) == ({"a.test"} if "auto" in call else set())
    assert len(attempts.names) <= 4  # one look-up: two address families, with and without the search list


def test_a_full_disk_stops_nothing_and_the_loss_is_told(island, tmp_path):
    run = island.python(
        """
        import os, shutil, subprocess, sentry_sdk
        from lightning_ddp_guard import go_offline
        os.mkdir("disk")
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", "disk"], check=True)
        with open("disk/checkpoint", "wb") as file:
            file.write(bytes(64 * 1024))
        go_offline(report_dir="disk")
        sentry_sdk.init("https://key@a.test/1")
        for _ in range(5):
            sentry_sdk.capture_message("lost")
        os.remove("disk/checkpoint")
        sentry_sdk.capture_message("kept")
        shutil.copytree("disk/telemetry", "copy")
        """,
        tmp_path,
        before=["unshare", "--mount"],
    )
    assert run.err.count("may drop more") == 1
    assert "dropped 5 events because the spool could not be written: No space left on device" in run.err
    assert messages(tmp_path / "copy") == ["kept"]
    (tally,) = (tmp_path / "copy").glob("dropped-*.json")
    assert json.loads(tally.read_text())["dropped"][0]["count"] == 5
    assert len(list((tmp_path / "copy").iterdir())) == 2
    assert run.attempts == Attempts()


def test_a_flood_leaves_room_for_the_crash(island, tmp_path, spool):
    run = island.python(
        """
        import sentry_sdk
        from lightning_ddp_guard import go_offline
        go_offline(spool_mb=0.2)
        sentry_sdk.init("https://key@a.test/1")
        for _ in range(100):
            sentry_sdk.capture_message("flood", level="error")
        1 / 0
        """,
        tmp_path,
        check=False,
    )
    *flood, crash = events(spool)
    assert crash["exception"]["values"][0]["type"] == "ZeroDivisionError"
    assert sum(path.stat().st_size for path in spool.glob("*.envelope")) <= 200_000
    assert f"dropped {100 - len(flood)} events because the spool reached its cap of 0.2 MB" in run.err


def test_disable_switches_nothing(island, tmp_path):
    source = PRIVATE_CLIENT + "    import os; assert not {'WANDB_MODE', 'DO_NOT_TRACK'} & set(os.environ)"
    run = island.run([sys.executable, write_script(source, tmp_path), "offline"], tmp_path, {"DDP_GUARD_DISABLE": "1"})
    assert guard_lines(run.err) == []
    assert run.attempts.names
    assert not (tmp_path / "ddp_guard").exists()
