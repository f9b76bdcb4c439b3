"""Secrets stay out of what is written, and all else stays in. Every secret here is made up."""

import json
import random
from dataclasses import replace

import pytest

from lightning_ddp_guard.monitor.node.notices import Failure
from lightning_ddp_guard.records import Frame, RankState, decode, encode, redaction
from lightning_ddp_guard.records.redaction import redact, redact_json
from lightning_ddp_guard.reporting import events, folder
from tests.cli.reports import ddp_guard, mismatch, save, snapshot

SECRET = "Zq7" * 12
SHAPES = [
    "sftp://ada:{}@host/data",
    "redis://:{}@host:6379",
    "postgres://ada:p@{}@host/db",
    "s3://ID:a/{}@bucket/key",
    "https://{}@git.example/repo",
    "https://b.example/a.tar?X-Amz-Date=1&X-Amz-Signature={}&part=2",
    "https://b.example/a?sv=2020&sig={}",
    "Max retries exceeded with url: /v1/x?access_token={} (Caused by",
    "https://hooks.slack.com/services/T0/B0/{}",
    "Authorization: Bearer {}",
    "{{'Authorization': 'Basic {}'}}",
    'download(url, key="{}")',
    "login(api_key='{}')",
    'os.environ["HF_TOKEN"] = "{}"',
    '{{"password": "a {}"}}',
    "host=db password={} port=1",
    "['tool', '--auth-token={}']",
    "AWS_SECRET_ACCESS_KEY={}",
    'GuardedDDP(notify="slack://{}/b/c")',
    "hf_{}",
    "ghp_{}",
    "xoxb-{}",
    "sk-proj-{}",
    "eyJhbGciOiJI.eyJ{}.c2ln",
]
HARMLESS = [
    "https://example.org:8080/users/@ada?page=2",
    "abfs://container@account.dfs.core.windows.net/run",
    'self.log(key="validation_accuracy_top")',
    'sorted(rows, key="loss")',
    'Tokenizer(pad_token="<pad>", unk_token="[UNK]")',
    "login(token=token)",
    "outputs/max_tokens=512,lr=0.1/epoch=3-step=40.ckpt",
    "KeyError: 'token'",
    "hf_hub_download(task-with-a-rather-long-name)",
]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_secret_is_masked_wherever_it_stands_and_the_rest_is_kept(shape):
    rng = random.Random(shape)
    for _ in range(10):
        before, after = rng.choice(HARMLESS) + rng.choice(" \n\t"), rng.choice(" \n") + rng.choice(HARMLESS)
        text = before + shape.format(SECRET) + after
        masked = redact(text)
        assert "Zq7" not in masked
        assert masked.startswith(before) and masked.endswith(after)
        assert redact(masked) == masked
        assert json.loads(redact_json(json.dumps({"a": [text, 1, '\\"']}))) == {"a": [masked, 1, '\\"']}


def test_the_value_of_a_secret_variable_is_masked_but_no_path_or_word(monkeypatch):
    for name, value in {"WANDB_API_KEY": SECRET, "DB_PASSWORD": "train", "A_CREDENTIALS": "/home/ada/a.json"}.items():
        monkeypatch.setenv(name, value)
    assert redact(f"{SECRET} train /home/ada/a.json") == "*** train /home/ada/a.json"


def test_a_long_error_is_masked_before_it_is_cut():
    error = OSError("x" * 260 + f" sftp://ada:{SECRET}@host")
    assert Failure.of(error, 0, False, ()).error.endswith("sftp://ada:***@host")


def test_no_file_log_record_or_page_has_it(tmp_path, caplog):
    url = f"https://b.example/a?x=1&token={SECRET}"
    state = RankState(1, error=url, stack=(Frame("a.py", 1, "f", f'get(key="{SECRET}")', user=True),))
    incident = replace(mismatch(), kind="stall", summary=url, ranks=(state,))
    save(tmp_path, incident, snapshot([state]))
    for event in (events.of_incident(incident), events.of_resume(url, url)):
        events.emit(event, str(tmp_path))
    events.flush(60)
    written = [path.read_text() for path in tmp_path.iterdir()]
    (older := tmp_path / "incident.json").write_text(encode(incident))
    (log := tmp_path / "job.log").write_text(
        f'Traceback (most recent call last):\n  File "a.py", line 1\nOSError: {url}\n'
    )
    for path in (older, log):
        written += [ddp_guard("explain", path, *flags).stdout for flags in ([], ["--json"])]
        ddp_guard("explain", path, "--html", tmp_path / "page.html")
        written.append((tmp_path / "page.html").read_text())
    assert [("token=***" in text, "Zq7" in text) for text in (*written, caplog.text)] == [(True, False)] * 10


def test_a_path_under_the_jobs_own_folders_is_stored_without_its_password_and_opens_with_todays(monkeypatch):
    monkeypatch.setattr(redaction, "_logins", {})
    folder.report_dir("sftp://ada:old@host/reports", 'ftp://ada:o"ld@store/run')
    stored = encode(["sftp://ada:old@host/reports/a.ckpt", 'ftp://ada:o"ld@store/run/b.ckpt', "ftp://bo:x@far/c.ckpt"])
    assert "ld@" not in stored
    folder.report_dir("sftp://ada:new@host/reports", 'ftp://ada:n"ew@store/run')
    paths = ["sftp://ada:new@host/reports/a.ckpt", 'ftp://ada:n"ew@store/run/b.ckpt', "ftp://bo:x@far/c.ckpt"]
    assert decode(list[str], stored) == decode(list[str], stored.encode()) == paths
