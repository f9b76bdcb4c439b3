"""offline="auto": the probe itself, and which servers it is pointed at."""

import json
import os
import socket
import sys
import threading
from unittest import mock

from lightning_ddp_guard.offline.probe import probe
from tests.offline.island import SILENT, Attempts, open_island, run_command, write_script
from tests.offline.sentry_server import Server

AUTO = """
    import json, os
    from lightning_ddp_guard import go_offline
    go_offline("auto")
    {then}
    print(json.dumps(dict(os.environ)))
"""


def probe_all_kinds():
    with (
        Server(lambda _: 404) as plain,
        Server(lambda _: (302, {"Location": "http://elsewhere.test/"})) as redirecting,
        Server(lambda _: 503) as gateway,
        socket.create_server(("127.0.0.1", 0)) as black_hole,
    ):
        urls = {
            "plain": plain.url,
            "redirecting": redirecting.url,
            "gateway": gateway.url,
            "black hole": f"http://127.0.0.1:{black_hole.getsockname()[1]}",
            "refused": "http://127.0.0.1:1",
            "no route": "https://192.0.2.1",
            "no name": "https://a.test",
            **{f"silent DNS {n}": f"https://host{n}.{SILENT}" for n in range(3)},
        }
        answered = probe({url: {} for url in urls.values()})
        # A silent look-up takes 10 s. That its thread is still at it shows that the verdict did not wait.
        abandoned = any(thread.name == "ddp-guard-probe" for thread in threading.enumerate())
        return {name for name, url in urls.items() if answered[url]}, abandoned


def test_only_an_http_answer_counts_and_nothing_holds_up_the_verdict():
    with open_island() as own:  # the silent look-ups go on asking after the verdict
        (answered, abandoned), attempts = own.call(probe_all_kinds)
    assert answered == {"plain", "redirecting"}
    assert "elsewhere.test" not in attempts.names
    assert abandoned


def probe_by_proxy():
    def forward(request):
        return {"http://open.test/": 404, "http://barred.test/": 403}.get(request.path, 502)

    with Server(forward) as proxy, Server() as near:
        address = proxy.url.replace("//", "//me:p%40ss@")
        urls = ["http://open.test", "http://barred.test", "http://down.test", "https://tunnel.test", near.url]
        with mock.patch.dict(os.environ, HTTP_PROXY=address, HTTPS_PROXY=address, NO_PROXY="127.0.0.1"):
            answered = probe({url: {} for url in urls})
        assert set(filter(answered.get, urls)) == {"http://open.test", near.url}
        assert {request.headers["Proxy-Authorization"] for request in proxy.requests} == {"Basic bWU6cEBzcw=="}
        assert "tunnel.test:443" in [request.path for request in proxy.requests]
        assert probe({"http://open.test": {"http_proxy": proxy.url}}) == {"http://open.test": True}


def test_behind_a_proxy_no_name_needs_to_resolve(island):
    assert island.call(probe_by_proxy)[1] == Attempts()


def test_a_job_that_uses_no_service_probes_nothing(island, tmp_path):
    (tmp_path / "huggingface_hub.py").touch()
    then = "import importlib.util, huggingface_hub; importlib.util.find_spec('wandb')"
    run = island.python(AUTO.format(then=then), tmp_path)
    assert run.attempts == Attempts()
    assert not {"WANDB_MODE", "HF_HUB_OFFLINE", "YOLO_OFFLINE"} & json.loads(run.out).keys()
    assert json.loads(run.out)["WANDB_ERROR_REPORTING"] == "false"


def decide_with_wandb_near(folder):
    child = "import subprocess, sys; subprocess.run([sys.executable, '-c', ''], check=True)"
    with Server() as server:
        env = {"WANDB_BASE_URL": server.url, "HF_ENDPOINT": "https://mirror.test"}
        done = run_command([sys.executable, write_script(AUTO.format(then=child), folder)], folder, env)
    return json.loads(done.stdout), done.stderr, len(server.requests)


def test_each_service_gets_its_own_verdict_and_children_inherit_it(island, tmp_path):
    (environ, printed, probes), attempts = island.call(decide_with_wandb_near, tmp_path)
    assert "WANDB_MODE" not in environ
    assert environ["HF_HUB_OFFLINE"] == "1"
    assert (probes, set(attempts.names)) == (1, {"mirror.test"})
    assert "no answer https://mirror.test" in " ".join(printed.split())


def test_a_tracker_imported_later_is_judged_before_it_reads_its_switch(island, tmp_path):
    (tmp_path / "clearml.py").write_text("import os; assert os.environ['CLEARML_OFFLINE_MODE'] == '1'")
    (tmp_path / "conf").write_text(
        "api {\n  # api_server: https://old.test\n  api_server: https://clearml.corp.test\n}"
    )
    run = island.python(AUTO.format(then="import clearml"), tmp_path, {"CLEARML_CONFIG_FILE": "conf"})
    assert set(run.attempts.names) == {"clearml.corp.test"}
    assert "clearml-task --import-offline-session" in run.err
