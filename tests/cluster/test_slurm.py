"""Real SLURM on two hosts. Its packages are unpacked under $SLURM_ROOT, and laid over /usr inside the hosts only."""

import json
import os
import re
import shutil
import stat
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cluster.conftest import incident_in, lack
from tests.cluster.hosts import EXAMPLES, JOB, assert_no_python_is_left, eventually, line_at_fault, results, two_hosts

pytestmark = pytest.mark.cluster

SRUN = ("srun", "--nodes=2", "--ntasks-per-node=1")
CONFIG = """
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
ReturnToService=2
GresTypes=gpu
NodeName=node[0-1] Sockets=1 CoresPerSocket=2 RealMemory=4000 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture(scope="module")
def cluster(root, tmp_path_factory):
    packages = os.environ.get("SLURM_ROOT", "")
    if not Path(packages, "usr/sbin/slurmd-wlm").exists():
        lack("SLURM_ROOT does not name the unpacked SLURM packages")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu0\n")
    os.mknod(folder / "gpu0", stat.S_IFCHR | 0o600, os.makedev(1, 7))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    (folder / "links/sbin").mkdir(parents=True)
    for name in ("slurmctld", "slurmd", "slurmstepd"):  # under any other name they ignore GRES
        (folder / "links/sbin" / name).symlink_to(f"{name}-wlm")
    with two_hosts(folder) as hosts:
        for host in hosts:
            host.sh(f"mount -t overlay overlay -o lowerdir={folder}/links:{packages}/usr:/usr /usr")
            host.env["SLURM_CONF"] = str(folder / "slurm.conf")
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
        daemons = [hosts[0].start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)]
        eventually((folder / "munge.socket").exists, lambda: daemons[0].output)
        daemons += [hosts[0].start("slurmctld", "-D")]
        daemons += [host.start("slurmd", "-D", "-N", host.name) for host in hosts]

        def idle():
            sinfo = hosts[0].start("sinfo", "--noheader", "--format=%D %t")
            return sinfo.code == 0 and sinfo.output.strip() == "2 idle"

        eventually(idle, lambda: "\n".join(daemon.output for daemon in daemons), 60)
        yield hosts


@pytest.fixture
def run(cluster, tmp_path):
    """Start a command on the first node, in a folder that holds the examples. No job may outlive the test."""
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    yield lambda *command, **env: cluster[0].start(*command, cwd=tmp_path, **env)
    try:
        eventually(lambda: not cluster[0].sh("squeue --noheader").strip(), "a job is still in the queue", 30)
        assert_no_python_is_left(cluster)
    finally:
        cluster[0].sh("scancel --partition=all")


def batch(run, folder, *options):
    """Return the job's last state and its log. sbatch's own --wait polls too seldom."""
    job = run("sbatch", "--parsable", "--output=job.log", *options).succeeds().strip()

    def ended():
        state = run("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}").succeeds().strip()
        return state in ("COMPLETED", "FAILED") and state

    return eventually(ended, "the job goes on", 240), (folder / "job.log").read_text()


def test_srun_trains_and_an_idle_gpu_is_a_finding(run):
    output = run(*SRUN, "--gres=gpu:1", "python", JOB).succeeds()
    assert [result["world_size"] for result in results(output)] == [2, 2]
    assert output.count("[ddp-guard:gpu-unused] 1 GPU was allocated") == 1


def test_the_sbatch_example_passes_the_doctor_and_trains(run, tmp_path):
    state, output = batch(run, tmp_path, "slurm.sbatch")
    assert state == "COMPLETED", output
    assert "2 ranks on node0, node1 met at node0:29500" in output
    assert "trained on 2 ranks" in output
    assert "ddp-guard:" not in output


@pytest.fixture
def submitit():
    if not find_spec("submitit"):
        lack("submitit is not installed")


def test_the_submitit_example_trains(run, submitit):
    first, second = json.loads(run("python", "with_submitit.py").succeeds().partition("val_loss per task:")[2])
    assert first == second < 0.01


def test_submitit_without_tasks_per_node_is_told_the_right_value(run, submitit, tmp_path):
    script = tmp_path / "with_submitit.py"
    script.write_text(script.read_text().replace("tasks_per_node=devices, ", ""))
    assert "GuardError" in run("python", script).fails()
    assert "Add tasks_per_node=1" in "".join(log.read_text() for log in tmp_path.glob("submitit_logs/*.err"))


def test_a_dead_node_is_named(run, tmp_path):
    dies = f'[ "$SLURM_NODEID" = 1 ] && exit 1; exec python {JOB}'
    output = run(*SRUN, "--job-name=train", "sh", "-c", dies, DDP_GUARD_STAGE_TIMEOUTS="startup=3").fails()
    assert "ddp-guard: rank 1 (node1) has not joined the job" in output
    assert "srun python" not in output
    assert incident_in(tmp_path)["culprits"] == [1]


def test_a_missing_srun_is_named_long_before_the_limit(run, tmp_path):
    state, output = batch(run, tmp_path, *SRUN[1:], f"--wrap=python {JOB}")
    assert state == "FAILED"
    assert "it was started without srun" in incident_in(tmp_path)["summary"], output


def test_tasks_that_a_shell_hides_from_lightning_are_a_finding(run):
    output = run(*SRUN, "bash", "-c", f"python {JOB} --num-nodes=1").succeeds()
    assert [result["world_size"] for result in results(output)] == [1, 1]
    assert output.count("[ddp-guard:launcher-ignored]") == 2
    assert "--job-name" in output


def test_a_missing_gpu_is_named(run):
    assert "SLURM gave this job no GPU" in run(*SRUN, "python", JOB, "--accelerator=gpu").fails()


def test_a_validation_hang_on_one_node_ends_the_job_on_both(run, tmp_path):
    output = run(*SRUN, "python", JOB, "--fault=hang", DDP_GUARD_STAGE_TIMEOUTS="validation=5").fails()
    incident = incident_in(tmp_path)
    assert (incident["kind"], incident["culprits"], incident["stage"]) == ("stall", [1], "validation"), output
    assert incident["location"] == {"file": str(JOB), "line": line_at_fault()}
    assert output.count(f"ddp-guard: {incident['summary']}") == 2


def test_the_requeue_recipe_ends_on_the_unbroken_runs_weights(run, cluster, tmp_path):
    script = EXAMPLES.parent / "unedited.py"
    unbroken = run(*SRUN, "python", script, NO_FAULT=1).succeeds()
    job = run("sbatch", "--parsable", "--output=job.log", "requeue.sbatch", script).succeeds().strip()

    def has_completed():
        state = cluster[0].sh(f"squeue --noheader --states=all --format=%T --jobs={job}").strip()
        if state == "PENDING":  # SLURM would hold a requeued job back for two minutes
            time.sleep(1)  # slurmd refuses a credential from the second in which it has revoked the job's last
            cluster[0].start("scontrol", "update", f"JobId={job}", "StartTime=now").code  # noqa: B018
        assert state not in ("FAILED", "CANCELLED"), (tmp_path / "job.log").read_text()
        return state == "COMPLETED"

    eventually(has_completed, lambda: (tmp_path / "job.log").read_text(), 240)
    output = (tmp_path / "job.log").read_text()
    assert "Back at step 15" in output
    assert re.search("Weights after 30 steps: .*", unbroken)[0] in output
    assert "made no Trainer" not in output
