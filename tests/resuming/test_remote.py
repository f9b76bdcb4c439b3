"""A report_dir on S3: a real MinIO, in a network namespace with no route out."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

import pytest

from tests.harness import run_ranks
from tests.offline.island import open_island
from tests.resuming import jobs
from tests.resuming.test_finding import FAULT, sharded_fit

pytestmark = [
    pytest.mark.s3,
    pytest.mark.skipif(not shutil.which("minio") or not find_spec("s3fs"), reason="needs minio and s3fs"),
]
URL = "s3://bucket/job/ddp_guard"
ENV = {
    "AWS_ACCESS_KEY_ID": "tester",
    "AWS_SECRET_ACCESS_KEY": "a password",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9000",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DDP_GUARD_REPORT_DIR": URL,
}


@pytest.fixture(scope="module")
def island():
    with open_island() as opened:
        yield opened


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], env=os.environ | ENV, capture_output=True, text=True)


def ddp_guard(*arguments):
    done = python("-m", "lightning_ddp_guard.cli", *arguments)
    return done.stdout + done.stderr


@contextlib.contextmanager
def minio(folder):
    env = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "a password", "MINIO_UPDATE": "off"}
    command = ["minio", "server", "--quiet", "--address=127.0.0.1:9000", str(folder / "disk")]
    with subprocess.Popen(command, env=os.environ | env | {"MINIO_BROWSER": "off"}) as server:
        try:
            deadline = time.monotonic() + 60
            while (made := python("-c", "import s3fs; s3fs.S3FileSystem().mkdir('bucket')")).returncode:
                assert time.monotonic() < deadline, made.stderr
            yield server
        finally:
            server.kill()


def in_a_new_pod(folder, job, *args, **options):
    shutil.rmtree(folder / "pod", ignore_errors=True)
    (folder / "pod").mkdir()
    return run_ranks(job, *args, folder=folder / "pod", env=ENV, **options)


def fault_and_resume(folder):
    with minio(folder):
        broken = in_a_new_pod(folder, jobs.fit, FAULT).output
        left = sorted(path.name for path in folder.glob("pod/ddp_guard/*/*.*"))
        told = [ddp_guard("explain", "s3://bucket/job"), ddp_guard("status", URL), ddp_guard("explain", f"{URL}/no")]
        resumed = in_a_new_pod(folder, jobs.fit)
        again = in_a_new_pod(folder, jobs.fit)
        in_a_new_pod(folder, sharded_fit, "fsdp2", "validation")
        shards = in_a_new_pod(folder, sharded_fit, "fsdp2", None)
        return broken, left, told, resumed, again, shards, run_ranks(sharded_fit, "fsdp2", None).values


def test_the_report_and_the_rescue_outlive_the_pod(island, tmp_path):
    (broken, left, told, resumed, again, shards, unbroken_shards), _ = island.call(fault_and_resume, tmp_path)
    assert f"Training state saved: {URL}/" in broken
    assert f"ddp-guard explain {URL}/" in broken
    assert left == []
    assert "rank 1 raised ValueError" in told[0]
    assert f"ddp-guard explain {URL}/" in told[1]
    assert f"{URL}/no does not exist" in told[2]
    assert f"resuming from {URL}/" in resumed.output
    assert "starting afresh" in again.output
    assert [state for state, _ in resumed.values] == [state for state, _ in again.values]
    assert f"resuming from {URL}/" in shards.output
    assert shards.values == unbroken_shards


def fit_and_exit():
    """A request that never returns keeps its thread, which the harness would take for a leak."""
    jobs.fit()
    os._exit(0)


def fit_as_the_server_fails(pid, number):
    jobs.Net.on_train_start = lambda _: os.kill(pid, number)
    jobs.fit(FAULT)


def with_a_bad_server(folder, number):
    with minio(folder) as server:
        broken = in_a_new_pod(folder, fit_as_the_server_fails, server.pid, number, timeout=150)
        rescues = list(folder.glob("pod/ddp_guard/*/rescue.ckpt"))
        resumed = run_ranks(fit_and_exit, folder=folder / "pod", env=ENV, timeout=150)
        return broken, rescues, resumed, ddp_guard("explain", URL)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["down", "too slow"])
def test_if_the_server_fails_the_local_copy_stays_and_the_message_says_where(number, island, tmp_path):
    (broken, rescues, resumed, told), _ = island.call(with_a_bad_server, tmp_path, number)
    assert broken.errors == {0: "GuardError", 1: "ValueError"}, broken.output
    (rescue,) = rescues
    assert f"It stays in {rescue.parent}" in broken.output
    assert f"Training state saved: {rescue.relative_to(tmp_path / 'pod')} on " in broken.output
    assert rescue.with_name("incident.json").exists()
    assert resumed.codes == [0, 0], resumed.output
    assert "rescue.ckpt (epoch 1, step 4)" in resumed.output
    assert f"{URL} cannot be read" in told


def without_a_server(folder):
    return in_a_new_pod(folder, jobs.fit, timeout=150)


def test_a_new_pod_that_cannot_reach_the_server_stops_and_does_not_start_afresh(island, tmp_path):
    outcome, _ = island.call(without_a_server, tmp_path)
    assert outcome.errors == {0: "GuardError", 1: "GuardError"}, outcome.output
    assert "this job's checkpoint index cannot be read" in outcome.output
    assert "EndpointConnectionError" in outcome.output
    assert "starting afresh" not in outcome.output
