import pytest

from tests.cluster.conftest import incident_in
from tests.cluster.hosts import EXAMPLES, JOB, results

pytestmark = pytest.mark.cluster

TORCHRUN = ("python", "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1")


def test_the_example_trains_through_a_firewall(hosts):
    for host in hosts:
        host.firewall("drop", "29500, 20000-20100")
    jobs = [host.start(EXAMPLES / "torchrun.sh", "node0", number) for number, host in enumerate(hosts)]
    assert "trained on 2 ranks" in "".join(job.succeeds() for job in jobs)


def test_after_a_hang_the_second_attempt_starts_clean(hosts, tmp_path):
    elastic = ("--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400", "--rdzv-id=job")
    jobs = [
        host.start(*TORCHRUN, *elastic, JOB, "--fault=hang-once", DDP_GUARD_STAGE_TIMEOUTS="validation=5")
        for host in hosts
    ]
    for output in [job.succeeds() for job in jobs]:
        assert [result["world_size"] for result in results(output)] == [2]
        assert output.count("\nddp-guard: rank 1 has made no progress") == 1, output
    assert (incident_in(tmp_path)["kind"], incident_in(tmp_path)["culprits"]) == ("stall", [1])


def test_the_doctor_runs_under_torchrun(hosts):
    doctor = ("--master-addr=node0", "-m", "lightning_ddp_guard.cli", "doctor")
    jobs = [host.start(*TORCHRUN, f"--node-rank={number}", *doctor) for number, host in enumerate(hosts)]
    first, second = (job.succeeds() for job in jobs)
    assert "torchrun: fits Trainer(devices=1, num_nodes=2)" in first
    assert "counted 2 of 2 ranks" in first
    assert "counted" not in second
