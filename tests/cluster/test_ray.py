"""Real Ray on two hosts with one CPU each, behind a firewall that admits Ray's own ports and 20000-20100."""

import secrets
from importlib.util import find_spec

import pytest

from tests.cluster.conftest import incident_in, lack
from tests.cluster.hosts import EXAMPLES, JOB, line_at_fault, two_hosts

pytestmark = pytest.mark.cluster

RAY_JOB = JOB.with_name("ray_job.py")
NODE = (
    "--num-cpus=1",
    "--object-store-memory=100000000",
    "--node-manager-port=6380",
    "--object-manager-port=6381",
    "--runtime-env-agent-port=6382",
    "--dashboard-agent-grpc-port=6383",
    "--dashboard-agent-listen-port=6384",
    "--metrics-export-port=6385",
    "--min-worker-port=6400",
    "--max-worker-port=6499",
    "--disable-usage-stats",
)


@pytest.fixture(scope="module")
def head(root, tmp_path_factory):
    if not find_spec("ray"):
        lack("Ray is not installed")
    folder = tmp_path_factory.mktemp("ray")
    # Without this file Ray asks the clouds' metadata addresses which of them it runs on.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    token = secrets.token_hex(32)
    with two_hosts(folder) as hosts:
        for host in hosts:
            host.firewall("reject", "6379-6499, 20000-20100")
            host.sh("mount -t tmpfs tmpfs /mnt")  # a folder of the host's own, with a path short enough for sockets
            host.env.update(RAY_TMPDIR="/mnt", RAY_USAGE_STATS_ENABLED="0", RAY_DEDUP_LOGS="0")
            host.env.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)
        roles = (("--head", "--port=6379", "--include-dashboard=false"), ("--address=10.77.0.1:6379",))
        for host, role in zip(hosts, roles, strict=True):
            host.start("ray", "start", *role, f"--node-ip-address={host.address}", *NODE).succeeds()
        yield hosts[0]


def test_the_example_trains_through_the_firewall(head, tmp_path):
    assert "trained on 2 ranks" in head.start("python", EXAMPLES / "with_ray.py", cwd=tmp_path).succeeds()


def test_a_hang_is_named(head, tmp_path):
    output = head.start("python", RAY_JOB, "hang", cwd=tmp_path).fails()
    incident = incident_in(tmp_path)
    assert (incident["kind"], incident["culprits"], incident["stage"]) == ("stall", [1], "validation"), output
    assert incident["location"]["line"] == line_at_fault()
    assert incident["summary"] in output


def test_the_restart_recipe_resumes_from_the_rescue(head, tmp_path):
    output = head.start("python", EXAMPLES / "ray_restarts.py", tmp_path, cwd=tmp_path).succeeds()
    assert "rescue.ckpt (epoch 0, step 5)" in output
    assert "finished at step 32" in output


# Last, in case Ray is slow to free the CPUs of a start that failed.
def test_a_function_without_lightning_is_told_of_the_firewall_and_passes_it_with_port_range(head, tmp_path):
    assert "since no port_range is set" in head.start("python", RAY_JOB, "plain", cwd=tmp_path).succeeds()
    incident = incident_in(tmp_path)
    assert (incident["kind"], incident["culprits"]) == ("startup", [0, 1])
    assert "10.77.0.1" in incident["summary"]
    assert "10.77.0.2" in incident["summary"]
    for rank, listeners in enumerate((2, 1)):  # gloo's, and on rank 0 the store's
        total, *ports = map(int, (tmp_path / f"plain{rank}").read_text().split())
        assert total == 2
        assert [20000 <= port <= 20100 for port in ports if not 6400 <= port < 6500] == [True] * listeners
