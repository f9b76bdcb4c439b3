import bz2
import gzip
import json
import lzma
import os
import random
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest

from lightning_ddp_guard.records.codec import encode
from lightning_ddp_guard.records.state import RankState
from lightning_ddp_guard.reporting import message
from tests.cli.reports import RUN, all_different, ddp_guard, mismatch, refusal, save, snapshot
from tests.log_analysis.samples import STALL, started, watchdog

CONTRACT = {
    "format": 1,
    "kind": "stall",
    "culprits": [1],
    "stage": "data",
    "summary": "rank 1 is stuck",
    "advice": "Look at the loader.",
    "location": {"file": "data.py", "line": 7},
    "ranks": [
        {
            "host": f"gpu{n}",
            "pid": 9,
            "stage": "data",
            "hook": None,
            "epoch": 0,
            "batch": 4,
            "stack": [],
            "collectives": [],
        }
        for n in range(2)
    ],
}


def written(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def test_text_starts_with_the_jobs_message_and_marks_the_divergence(tmp_path):
    text = ddp_guard("explain", save(tmp_path, mismatch())).stdout
    assert text.startswith(message.render(mismatch()))
    assert [line.split()[:2] for line in text.splitlines() if "first divergence" in line] == [
        ["#40", "all_gather"],
        ["#40", "broadcast"],
    ]
    assert "train.py:41 in on_validation_epoch_end" in text
    assert "rescue.ckpt" in text


@pytest.mark.parametrize("incident", [mismatch(1024, 700), all_different(1024)], ids=["alike", "all different"])
def test_text_stays_short_at_1024_ranks(tmp_path, incident):
    text = ddp_guard("explain", save(tmp_path, incident)).stdout
    assert len(text.splitlines()) < 80
    assert f"> rank {incident.culprits[0]} " in text


def test_all_leaves_nothing_out(tmp_path):
    text = ddp_guard("explain", save(tmp_path, all_different(40)), "--all").stdout
    assert all(f"hook{rank}," in text and f"train.py:{rank} in" in text for rank in range(40))


def test_json_is_the_file_with_fields_of_later_versions(tmp_path):
    data = json.loads(encode(mismatch())) | {"added_later": [1]}
    path = written(tmp_path / "incident.json", json.dumps(data))
    assert json.loads(ddp_guard("explain", path, "--json").stdout) == data


def test_the_contracts_fields_are_enough(tmp_path):
    written(tmp_path / "incident.json", json.dumps(CONTRACT))
    text = ddp_guard("explain", tmp_path).stdout
    assert all(part in text for part in ("rank 1 is stuck", "data.py:7", "> rank 1   gpu1"))
    assert ddp_guard("explain", tmp_path, "--html", tmp_path / "page.html").exit_code == 0
    assert "Look at the loader." in (tmp_path / "page.html").read_text()


def test_a_report_is_known_under_any_name_and_from_a_pipe(tmp_path):
    text = json.dumps(CONTRACT, indent=2, sort_keys=True)
    assert "[stall]" in ddp_guard("explain", written(tmp_path / "copy.txt", text.encode("utf-16"))).stdout
    assert "[stall]" in ddp_guard("explain", stdin=gzip.compress(text.encode())).stdout


@pytest.mark.parametrize("fenced", ["```json\n{}\n```\n", "\r\n```\r\n{}\r\n```", "~~~ json\n{}\n~~~\n\n"])
def test_a_markdown_fence_is_ignored(fenced):
    for padding in (0, 2**18):  # within one block, and longer
        result = ddp_guard("explain", "--json", stdin=fenced.format(json.dumps(CONTRACT) + "\n" * padding))
        assert json.loads(result.stdout) == CONTRACT
    assert "standard input:3" in ddp_guard("explain", stdin=fenced.lstrip().format("step\n" + watchdog(1))).stdout


def test_the_newest_run_is_chosen_by_its_name_and_telemetry_is_no_run(tmp_path):
    reports = tmp_path / "ddp_guard"
    save(reports / RUN, mismatch(culprit=2))
    save(reports / "20260101-000000-ffff", mismatch(culprit=0))  # written later, as by a copy
    (reports / "telemetry").mkdir()
    for path in (reports, tmp_path):
        assert json.loads(ddp_guard("explain", path, "--json").stdout)["culprits"] == [2]


def test_a_run_with_only_snapshots_shows_them_and_points_to_the_last_incident(tmp_path):
    older = save(tmp_path / "20260101-000000-ffff", mismatch())
    save(tmp_path / RUN, snapshot([RankState(0, stage="checkpoint")], age=600))
    text = ddp_guard("explain", tmp_path).stdout
    assert all(part in text for part in ("no incident", "checkpoint", f"ddp-guard explain {older}"))
    assert ddp_guard("explain", tmp_path, "--html", tmp_path / "page.html").exit_code == 0
    assert "no longer running" in (tmp_path / "page.html").read_text()


def test_users_text_cannot_steer_the_terminal(tmp_path):
    incident = replace(mismatch(), summary="\x1b[2J [bold]x[/bold] \ud800", ranks=(RankState(0, host="\x1b]0;a\x07"),))
    text = ddp_guard("explain", save(tmp_path, incident)).stdout
    assert "\\x1b[2J [bold]x[/bold] \\ud800" in text
    assert "\x1b" not in text


STORED = {
    "utf-8 with a mark": lambda log: log.encode("utf-8-sig"),
    "utf-16": lambda log: log.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be with no mark": lambda log: log.encode("utf-16-be"),
    "latin-1": lambda log: f"époque 3\n{log}".encode("latin-1"),
    "utf-16 appended to utf-8": lambda log: b"first run\n" + log.encode("utf-16-le"),
    "rotated while in use": lambda log: bytes(300_001) + log.encode(),
    "gzip": lambda log: gzip.compress(log.encode()),
    "gzip in two members": lambda log: gzip.compress(log[:999].encode()) + gzip.compress(log[999:].encode()),
    "gzip of utf-16": lambda log: gzip.compress(log.encode("utf-16")),
    "bzip2": lambda log: bz2.compress(log.encode()),
    "xz": lambda log: lzma.compress(log.encode()),
    "json lines": lambda log: "".join(json.dumps({"log": line}) + "\n" for line in log.splitlines()).encode(),
}


@pytest.mark.parametrize("way", STORED)
def test_a_log_is_read_however_it_is_stored(tmp_path, way):
    content = STORED[way](STALL)
    for result in (
        ddp_guard("explain", written(tmp_path / "job.out", content), "--json"),
        ddp_guard("explain", "-", "--json", stdin=content),
    ):
        assert [found["suspects"] for found in json.loads(result.stdout)["verdicts"]] == [[10]]


def test_several_logs_of_which_one_is_empty(tmp_path):
    logs = [written(tmp_path / f"{n}.log", log) for n, log in enumerate([started(3) + watchdog(0), "", watchdog(2)])]
    assert "rank 1 is the suspect" in ddp_guard("explain", *logs).stdout


def test_a_log_with_no_known_fault_is_not_called_healthy():
    result = ddp_guard("explain", stdin="Epoch 3 done\n")
    assert result.exit_code == 0
    assert "no known fault" in result.stdout
    assert "does not show that the job was healthy" in " ".join(result.stdout.split())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (encode(mismatch())[:900], "truncated"),
        ("[" * 100_000, "not JSON"),
        ("[]", "no valid `format`"),
        ('{"format": 2, "kind": {"reshaped": true}}', "format 2, newer"),
        ('{"format": 1}', "missing required field `kind`"),
        (json.dumps(CONTRACT | {"culprits": "1"}), "damaged"),
        (json.dumps(CONTRACT | {"ranks": [{"stalled_for": 10**400}]}), "damaged"),
        (random.Random(0).randbytes(5000), "not text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_incident_gets_one_line(tmp_path, content, cause):
    path = written(tmp_path / "incident.json", content)
    line = refusal("explain", tmp_path)
    assert str(path) in line
    assert cause in line


def test_an_incident_cut_anywhere_gets_one_line_under_any_name(tmp_path):
    whole = encode(mismatch())
    for end in [*range(1, 60), *range(60, len(whole), 997)]:
        assert "copy.json" in refusal("explain", written(tmp_path / "copy.json", whole[:end]))


@pytest.mark.parametrize("seed", range(5))
def test_odd_values_give_a_report_or_one_line(tmp_path, seed):
    chance = random.Random(seed)

    def spoil(node):
        key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if node[key] and isinstance(node[key], dict | list) and chance.random() < 0.8:
            spoil(node[key])
        else:
            node[key] = chance.choice([None, -1, 0, 10**30, float("nan"), float("inf"), "", "x", [], {}])

    for _ in range(30):
        data = json.loads(encode(chance.choice([mismatch(), snapshot(mismatch().ranks)])))
        spoil(chance.choice([data, data["ranks"]]))
        result = ddp_guard("explain", written(tmp_path / "incident.json", json.dumps(data)))
        assert (result.exit_code, len(result.stderr.splitlines())) in ((0, 0), (1, 1))


def test_a_huge_incident_is_refused_unread(tmp_path):
    os.truncate(written(tmp_path / "incident.json", encode(mismatch())), 2**33)
    assert "too large" in refusal("explain", tmp_path)


def test_other_bad_paths_get_one_line(tmp_path):
    assert "does not exist" in refusal("explain", tmp_path / "new\nline")
    assert "a healthy run leaves nothing" in refusal("explain", tmp_path)
    log = written(tmp_path / "job.log", STALL)
    assert f"{tmp_path}/*.log" in refusal("explain", tmp_path)
    assert "on its own" in refusal("explain", log, tmp_path)
    packed = gzip.compress(STALL.encode())
    assert "truncated" in refusal("explain", written(tmp_path / "cut.gz", packed[:-99]))
    assert "cannot be read" in refusal("explain", written(tmp_path / "bad.gz", packed[:20] + bytes(50) + packed[70:]))
    with zipfile.ZipFile(tmp_path / "rescue.ckpt", "w") as checkpoint:
        checkpoint.writestr("data/0", random.Random(0).randbytes(9000))
    assert "not text" in refusal("explain", tmp_path / "rescue.ckpt")
    assert "cannot be written" in refusal("explain", log, "--html", log / "page.html")


def test_the_page_never_replaces_a_log(tmp_path):
    first, second = written(tmp_path / "0.log", STALL), written(tmp_path / "1.log", STALL)
    assert "left alone" in refusal("explain", "--html", first, second)
    assert first.read_text() == STALL


def test_no_torch_is_imported_and_a_real_pipe_is_read(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "lightning_ddp_guard.cli"]
    folder = save(tmp_path, mismatch())
    for arguments in (["explain", folder, "--html", tmp_path / "page.html"], ["status", folder], ["explain"]):
        done = subprocess.run([*command, *arguments], input=STALL, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "click" in imported
        assert not imported & {"torch", "lightning", "numpy", "rich", "typer"}
    assert "rank 10 is the suspect" in done.stdout


def test_ctrl_c_exits_with_130(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("lightning_ddp_guard.cli.explain._read_report", interrupt)
    assert ddp_guard("explain", tmp_path).exit_code == 130


@pytest.mark.parametrize(("redirection", "cause"), [("<&-", "standard input is closed"), (">/dev/full", "No space")])
def test_a_stream_that_fails_gets_one_line_and_a_status(redirection, cause):
    report = "" if "<" in redirection else Path(__file__).parents[1] / "compatibility/written_by_6cd20da/stopped"
    script = f'"$0" -m lightning_ddp_guard.cli explain ${{1:+"$1"}} {redirection}'
    done = subprocess.run(["sh", "-c", script, sys.executable, report], capture_output=True, text=True, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert cause in done.stderr
