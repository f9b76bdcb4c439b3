import base64
import json
import random
import sys
import types

import pytest

from lightning_ddp_guard.offline.hosts import origin, parse_hosts, spared
from lightning_ddp_guard.offline.mode import Mode, OfflineRequest, merge
from lightning_ddp_guard.offline.summary import summarise
from lightning_ddp_guard.offline.switches.loaded import turn
from lightning_ddp_guard.offline.switches.plan import plan
from lightning_ddp_guard.offline.switches.services import SERVICES, SWITCHES
from tests.offline.island import ROOT

MODE = Mode("/my runs/telemetry")
SERVERS = {service.module: service.server.public() for service in SERVICES}


@pytest.mark.parametrize("seed", range(50))
def test_the_users_variables_are_never_touched_and_a_second_plan_changes_nothing(seed):
    rng = random.Random(seed)
    users = {name: rng.choice([switch.value, "mine", ""]) for name, switch in SWITCHES.items() if rng.random() < 0.3}
    servers = [server for server in SERVERS.values() if server]
    environ, ours = dict(users), ()
    for _ in range(3):
        rng.shuffle(servers)
        verdicts = dict(zip(servers, (True, False, False), strict=False))
        mode = Mode("", auto=rng.random() < 0.5, keep_online=parse_hosts(servers[4:]), ours=ours, verdicts=verdicts)
        outcome = plan(mode, environ, SERVERS)
        environ = {name: value for name, value in environ.items() if name not in outcome.released} | outcome.variables
        ours = outcome.mode.ours
        assert environ == users | outcome.variables
        assert not users.keys() & outcome.variables.keys()
        again = plan(outcome.mode, environ, SERVERS)
        assert (again.variables, again.released) == (outcome.variables, set())


def test_a_library_that_is_loaded_is_switched_by_its_own_settings_unless_it_is_too_late(monkeypatch):
    def load(name, **attributes):
        monkeypatch.setitem(sys.modules, name, module := types.SimpleNamespace(**attributes))
        return module

    resets, hub_offline = [], SWITCHES["HF_HUB_OFFLINE"]
    hub = load("huggingface_hub.constants", HF_HUB_OFFLINE=False)
    transformers = load("transformers.utils.hub", _is_offline_mode=False)
    load("huggingface_hub.utils._http", reset_sessions=lambda: resets.append(hub.HF_HUB_OFFLINE))
    for on in (True, False):
        assert (turn(hub_offline, on=on), hub.HF_HUB_OFFLINE, transformers._is_offline_mode) == ("", on, on)
    assert resets == [True, False]
    load("huggingface_hub.constants")
    assert "is not known" in turn(hub_offline, on=True)

    ultralytics = load("ultralytics.utils", ONLINE=True)
    assert (turn(SWITCHES["YOLO_OFFLINE"], on=True), ultralytics.ONLINE) == ("", False)

    setup = load("wandb.sdk.wandb_setup", _singleton=None)
    assert turn(SWITCHES["WANDB_ERROR_REPORTING"], on=True) == ""
    setup._singleton = types.SimpleNamespace(_connection=object())
    assert "has already started" in turn(SWITCHES["WANDB_ERROR_REPORTING"], on=True)


def test_the_summary_gives_upload_commands_for_what_is_installed_and_offline():
    text = summarise(
        plan(MODE._replace(announced=MODE.folder), {"NEPTUNE_MODE": "async"}, SERVERS), {"wandb", "neptune"}
    )
    assert "wandb sync" in text
    assert "ddp-guard telemetry send '/my runs/telemetry'" in text
    assert "neptune sync" not in text
    assert "comet upload" not in text


def test_the_docs_list_every_switch():
    page = (ROOT / "docs" / "offline.md").read_text()
    assert [name for name, switch in SWITCHES.items() if f"`{name}={switch.value}`" not in page] == []


def test_later_requests_keep_earlier_options():
    first = merge(None, OfflineRequest(True, "drop", ("a.test",), "/chosen", 5), "/default")
    assert merge(first, OfflineRequest("auto"), "/default") == first
    assert (first.folder, first.auto) == ("/chosen/telemetry", False)
    assert not merge(merge(None, OfflineRequest("auto"), None), OfflineRequest(True), None).auto


def test_a_remote_report_dir_leaves_the_spool_under_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert merge(None, OfflineRequest(report_dir="s3://bucket/x"), "gs://y").folder == str(
        tmp_path / "ddp_guard/telemetry"
    )


@pytest.mark.parametrize(
    ("hosts", "url", "expected"),
    [
        ("corp.test", "https://key@sentry.corp.test/1", True),
        (["*.CORP.test"], "https://key@Sentry.Corp.Test./1", True),
        ("a.test, b.test", "http://b.test:9000", True),
        (["https://key@a.test:9000/1"], "https://a.test:9000", True),
        (["a.test:443"], "https://a.test", True),
        (["[::1]:9000"], "http://key@[::1]:9000/1", True),
        (["a.test:9000"], "https://a.test", False),
        (["corp.test"], "https://notcorp.test", False),
        (["corp.test"], "https://corp.test@other.test/1", False),
        (["corp.test"], "file:./mlruns", False),
        ([], "https://a.test", False),
    ],
)
def test_which_hosts_are_spared(hosts, url, expected):
    assert spared(url, parse_hosts(hosts)) is expected


def test_an_origin_holds_no_secret():
    assert origin("HTTPS://key:secret@A.test:9000/path/1?token=x") == "https://a.test:9000"


def test_servers_are_found_where_their_libraries_look(tmp_path, monkeypatch):
    def found(name):
        return next(service.server for service in SERVICES if service.module == name).locate()

    def token(**fields):
        return base64.b64encode(json.dumps(fields).encode()).decode()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", environ := {"HOME": str(tmp_path)})
    environ |= {"COMET_API_KEY": "plain", "NEPTUNE_API_TOKEN": "ANONYMOUS"}
    assert {name: found(name) for name in SERVERS} == SERVERS

    environ |= {"COMET_API_KEY": "key*" + token(baseUrl="https://c.test/").rstrip("=")}
    environ |= {"NEPTUNE_API_TOKEN": token(api_address="https://n.test")}
    (tmp_path / ".config/wandb").mkdir(parents=True)
    (tmp_path / ".config/wandb/settings").write_text("[default]\r\nbase_url = http://w.test:8080\r\n")
    assert [found(name) for name in ("comet_ml", "neptune", "wandb")] == [
        "https://c.test",
        "https://n.test",
        "http://w.test:8080",
    ]
    environ["WANDB_BASE_URL"] = "https://variable.test"
    assert found("wandb") == "https://variable.test"
