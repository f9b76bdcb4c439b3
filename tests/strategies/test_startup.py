"""GuardedDDP's start-up on real processes. What needs real hosts is in tests/cluster."""

import os
import signal
import socket
import subprocess
import sys
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_ddp_guard import GuardedDDP, GuardError, GuardWarning
from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.preflight.checks import gpus
from lightning_ddp_guard.preflight.rollcall.coordinator import Coordinator
from lightning_ddp_guard.preflight.rollcall.participant import RollCall
from lightning_ddp_guard.reporting import events
from tests.harness import guard_lines, run_ranks, trainer
from tests.preflight.parts import needs_helper, unused_range

no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


def rank():
    return int(os.environ["RANK"])


def hurry():
    """Shorten the fixed waits, which only a real network needs in full. For a rank's process alone."""
    vars(TIMING).update(evident=0.5, init_poll=0.1, startup_answer=1.0, init_echo=0.5)


def setenv(monkeypatch, **variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.01)


def line_up():
    """Let the ranks start together however busy the machine is, so that short limits are safe."""
    Path(f"ready{rank()}").touch()
    wait_for(*(f"ready{other}" for other in range(int(os.environ["WORLD_SIZE"]))))


def validate(strategy=None, **options):
    """Return the world size and the guard's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = trainer(strategy=GuardedDDP(**strategy or {}), limit_val_batches=1, **options)
        run.validate(BoringModel(), verbose=False)
    return run.world_size, [str(warning.message) for warning in caught if warning.category is GuardWarning]


def listening():
    return {entry.laddr.port for entry in psutil.Process().net_connections() if entry.status == psutil.CONN_LISTEN}


def stopped(outcome, culprits, ranks):
    assert outcome.incident, outcome.output
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("startup", culprits), outcome.output
    assert outcome.errors == dict.fromkeys(ranks, "GuardError"), outcome.output
    return outcome.incident


def three_calls():
    calls = []
    run = RollCall.run
    RollCall.run = lambda self: (calls.append(self.place.rank), run(self))
    before = dict(os.environ)
    results = [validate(), validate(num_nodes=2)]
    dist.barrier()
    dist.destroy_process_group()
    results.append(validate(num_nodes=2, plugins=[FreshPort(int(before["SECOND_PORT"]))]))
    return results, len(calls), os.environ["GLOO_SOCKET_IFNAME"]


class FreshPort(LightningEnvironment):
    def __init__(self, port):
        super().__init__()
        self._main_port = port


def test_a_healthy_job_is_called_once_per_process_group_and_hears_nothing():
    outcome = run_ranks(three_calls, ranks=4, nodes=2, env={"SECOND_PORT": str(unused_range(1)[0])})
    assert outcome.values == [([(4, [])] * 3, 2, "lo")] * 4
    assert guard_lines(outcome.output) == []
    assert outcome.reports == []


def without(gone):
    line_up()
    if rank() != gone:
        validate({"warn_after": 0.3, "stage_timeouts": {"startup": 3}})


def test_an_absent_rank_is_named_on_every_node_in_a_warning_and_then_at_the_limit():
    outcome = run_ranks(without, 3, ranks=4, nodes=2)
    incident = stopped(outcome, [3], ranks=(0, 1, 2))
    assert incident["summary"] == "rank 3 (node1) has not joined the job"
    assert [state["status"] for state in incident["ranks"]] == ["waiting"] * 3 + ["absent"]
    for node in (outcome.outputs[0] + outcome.outputs[1], outcome.outputs[2]):
        assert node.count("ddp-guard: warning: ") == 1
        assert node.count("ddp-guard: rank 3 (node1) has not joined") == 1
    assert [Path(name).name for name in outcome.reports] == [incident["run"], "events.jsonl", "incident.json"]
    assert [event["event"] for event in outcome.events] == ["stall", "incident"]
    assert "recvValue failed" not in outcome.output


def no_master():
    if rank():
        validate({"stage_timeouts": {"startup": 0.5}})


def test_an_absent_rank_0_is_named_by_a_survivor():
    assert "Connection refused" in stopped(run_ranks(no_master), [0], ranks=[1])["summary"]


def late_with_another_torch():
    say = events.say
    events.say = lambda text: (say(text), Path("warned").touch())
    if rank():
        wait_for("warned")
        torch.__version__ = "2.4.0"
    return validate({"warn_after": 0.3, "stage_timeouts": {"startup": None}})


def test_a_late_rank_and_other_versions_get_warnings_and_the_job_runs():
    outcome = run_ranks(late_with_another_torch, nodes=2)
    (size, [warning]), other = outcome.values
    assert (size, other) == (2, (2, []))
    assert "torch 2.4.0" in warning.partition("on node0 (rank 0)")[2]
    assert "ddp-guard: warning: " in outcome.output


def as_node(nodes):
    line_up()
    os.environ["NODE_RANK"] = str(nodes[rank()])
    validate()


@pytest.mark.parametrize(("nodes", "twice"), [((0, 1, 1, 1), 1), ((0, 0), 0)])
def test_a_rank_that_is_claimed_twice_stops_everyone(nodes, twice):
    outcome = run_ranks(as_node, nodes, ranks=len(nodes), nodes=len(nodes))
    assert "claimed twice" in stopped(outcome, [twice], ranks=range(len(nodes)))["summary"]
    assert all("claimed twice" in output for output in outcome.outputs)


def frozen_master():
    vars(TIMING).update(startup_grace=0.5)
    if rank() == 0:
        Coordinator.release = lambda self: (Path("frozen").touch(), os.kill(os.getpid(), signal.SIGSTOP))
    line_up()
    try:
        validate({"stage_timeouts": {"startup": 60 if rank() == 0 else 1.5}})
    finally:
        Path("stopped").touch()
        os._exit(1)  # a thread is still blocked in the store


def test_a_frozen_master_does_not_hold_the_others(tmp_path):
    def thaw(pids):
        wait_for(tmp_path / "stopped")
        os.kill(pids[0], signal.SIGKILL)

    outcome = run_ranks(frozen_master, folder=tmp_path, meanwhile=thaw)
    assert (outcome.incident["culprits"], (tmp_path / "frozen").exists()) == ([0], True)
    assert outcome.incident["summary"].endswith("does not answer")


def late_twin():
    hurry()
    if rank() == 2:
        wait_for("started")
        os.environ["NODE_RANK"] = "1"
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    try:
        validate(num_nodes=2)
    except GuardError:
        Path("refused").touch()
        raise
    Path("started").touch()
    wait_for("refused")
    return validate(num_nodes=2)


def test_a_twin_that_comes_late_is_turned_away_and_the_job_goes_on():
    outcome = run_ranks(late_twin, ranks=3, nodes=3)
    assert "has already started" in stopped(outcome, [1], ranks=[2])["summary"]
    assert outcome.returned == {0: (2, []), 1: (2, [])}


def test_a_master_port_that_another_program_holds_is_named():
    with socket.create_server(("", 0)) as holder:
        outcome = run_ranks(without, 1, env={"MASTER_PORT": str(holder.getsockname()[1])})
    assert f"pid {os.getpid()}" in stopped(outcome, [0], ranks=[0])["summary"]


def without_node_rank():
    line_up()
    del os.environ["NODE_RANK"], os.environ["LOCAL_RANK"]
    validate()


def test_rank_without_node_rank_stops_the_master_too_with_the_value_to_set():
    outcome = run_ranks(without_node_rank, nodes=2)
    assert "NODE_RANK=1" in stopped(outcome, [1], ranks=(0, 1))["advice"]
    assert all(output.count("ddp-guard: the launcher") == 1 for output in outcome.outputs)


def one_node():
    del os.environ["NODE_RANK"], os.environ["LOCAL_RANK"]
    validate(num_nodes=1)


def test_a_world_size_that_the_trainer_ignores_stops_every_node():
    outcome = run_ranks(one_node, nodes=2)
    assert outcome.errors == {0: "GuardError", 1: "GuardError"}
    for node, output in enumerate(outcome.outputs):
        assert "num_nodes=2" in output
        assert f"NODE_RANK={node}" in output


def alone_in_a_shell():
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
        del os.environ[name]
    return validate(), validate()


def test_findings_come_once_and_the_job_runs():
    slurm = {"SLURM_JOB_NAME": "bash", "SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_GPUS_ON_NODE": "1"}
    [((size, first), (_, second))] = run_ranks(alone_in_a_shell, ranks=1, env=slurm).values
    assert size == 1
    codes = [text.split()[0] for text in first + second if text.startswith("[")]
    assert codes == ["[ddp-guard:launcher-ignored]", "[ddp-guard:gpu-unused]"]


def batch_script():
    hurry()
    validate(num_nodes=2)


def test_a_batch_script_without_srun_is_named_with_its_nodes():
    slurm = {"NTASKS": 2, "NTASKS_PER_NODE": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "NODELIST": "gpu[09-10]"}
    outcome = run_ranks(batch_script, ranks=1, env={f"SLURM_{name}": str(value) for name, value in slurm.items()})
    assert stopped(outcome, [1], ranks=[0])["summary"].startswith("rank 1 (gpu10) has not joined")
    assert "srun python" in outcome.incident["advice"]


def in_init(fault):
    line_up()
    hurry()
    if rank() == 0:
        vars(TIMING).update(startup_grace=0.5)
    else:
        dist.init_process_group = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL) if fault == "dies" else 1 / 0
    validate({"stage_timeouts": {"startup": 2 if fault == "dies" else 60}})


@pytest.mark.parametrize(("fault", "words"), [("dies", "fell silent"), ("raises", "ZeroDivisionError")])
def test_a_rank_that_fails_in_init_process_group_ends_the_one_that_is_blocked_there(fault, words):
    outcome = run_ranks(in_init, fault)
    assert (outcome.incident["culprits"], outcome.codes[0]) == ([1], 1)
    assert words in outcome.incident["summary"]
    assert outcome.errors.get(1) == ("ZeroDivisionError" if fault == "raises" else None)


def confined(ports):
    validate({"port_range": ports})
    dist.new_group(backend="gloo")
    with socket.create_server(("", 0)) as own:
        return listening() - {int(os.environ["MASTER_PORT"]), own.getsockname()[1]}, own.getsockname()[1]


@needs_helper
def test_gloo_listens_inside_port_range_and_the_scripts_own_sockets_do_not():
    low, high = unused_range(6)
    (first, own), (second, _) = run_ranks(confined, (low, high), nodes=2).values
    assert len(first) == len(second) == 2
    assert first | second <= set(range(low, high + 1))
    assert not low <= own <= high


@needs_helper
@pytest.mark.parametrize(("size", "words"), [(1, "too small"), (2, "used up")])
def test_a_range_that_cannot_serve_the_ranks_is_explained(size, words):
    ports = unused_range(size)
    with socket.create_server(("", ports[0])):
        outcome = run_ranks(confined, ports)
    assert words in stopped(outcome, [0], ranks=(0, 1))["summary"]


def two_listeners_a_rank(ports):
    hurry()
    line_up()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo,lo"
    validate({"port_range": ports})


@needs_helper
def test_a_range_that_runs_out_inside_the_backend_stops_every_rank():
    outcome = run_ranks(two_listeners_a_rank, unused_range(3))
    assert "is used up" in outcome.incident["summary"]
    assert outcome.codes == [1, 1]


def misnamed():
    if rank():
        os.environ["GLOO_SOCKET_IFNAME"] = "eth77"
    validate()


def test_an_interface_that_does_not_exist_is_named_with_those_that_do():
    incident = stopped(run_ranks(misnamed, nodes=2), [1], ranks=(0, 1))
    assert "eth77" in incident["summary"]
    assert "lo (127.0.0.1)" in incident["advice"]


def nccl():
    line_up()
    validate({"process_group_backend": "nccl"})


@no_gpu
def test_nccl_without_a_gpu_says_why():
    outcome = run_ranks(nccl, env={"CUDA_VISIBLE_DEVICES": ""})
    assert outcome.errors == {0: "GuardError", 1: "GuardError"}
    assert "CUDA_VISIBLE_DEVICES is empty" in outcome.incident["summary"]


def stock():
    del os.environ["NODE_RANK"]
    os.environ["MASTER_PORT"] = str(int(os.environ["SECOND_PORT"]) + rank())
    return validate({"port_range": "nonsense"}, num_nodes=1)


def test_disabled_it_trains_alone_as_stock_does():
    env = {"DDP_GUARD_DISABLE": "1", "SECOND_PORT": str(unused_range(2)[0])}
    assert run_ranks(stock, nodes=2, env=env).values == [(1, [])] * 2


def without_a_private_name():
    DDPStrategy.setup_distributed = lambda self: (self.set_world_ranks(), dist.init_process_group("gloo"))
    del DDPStrategy._get_process_group_backend
    RollCall.run = None
    return validate()


def test_without_a_private_name_of_lightnings_the_job_runs_unchecked_with_a_warning():
    for size, [warning] in run_ranks(without_a_private_name).values:
        assert (size, "_get_process_group_backend" in warning) == (2, True)


@no_gpu
def test_the_constructor_speaks_of_an_allocated_gpu_that_cannot_be_used(monkeypatch):
    setenv(monkeypatch, SLURM_JOB_ID="7", SLURM_JOB_GPUS="0,1", CUDA_VISIBLE_DEVICES="")
    with pytest.warns(GuardWarning, match="CUDA_VISIBLE_DEVICES is empty"):
        GuardedDDP()


@no_gpu
@pytest.mark.skipif(torch.backends.mps.is_available(), reason="Lightning takes MPS for a GPU")
def test_lightnings_own_error_for_a_missing_gpu_stays_and_gets_its_cause(monkeypatch):
    setenv(monkeypatch, SLURM_JOB_ID="7")
    with pytest.warns(GuardWarning, match="SLURM gave this job no GPU"), pytest.raises(MisconfigurationException):
        Trainer(accelerator="gpu", strategy=GuardedDDP())


@pytest.mark.filterwarnings("error::lightning_ddp_guard.GuardWarning")
def test_a_cpu_job_pays_nothing(monkeypatch):
    setenv(monkeypatch, SLURM_JOB_ID="7", CUDA_VISIBLE_DEVICES="0")
    monkeypatch.setattr(gpus, "examine", pytest.fail)
    assert Trainer(accelerator="cpu", strategy=GuardedDDP(), logger=False).strategy.root_device.type == "cpu"


def test_submitit_without_tasks_per_node_gets_the_right_value(tmp_path, monkeypatch):
    setenv(monkeypatch, SLURM_NTASKS="2", SLURM_NNODES="2", SUBMITIT_EXECUTOR="slurm")
    with pytest.warns(GuardWarning, match="tasks_per_node=1"), pytest.raises(GuardError) as raised:
        Trainer(accelerator="cpu", num_nodes=2, strategy=GuardedDDP(), default_root_dir=tmp_path)
    assert "tasks_per_node=1" in raised.value.incident.advice
    assert len(list(tmp_path.glob("ddp_guard/*/incident.json"))) == 1


def test_a_script_with_its_own_environment_may_leave_tasks_per_node_out(monkeypatch):
    setenv(monkeypatch, SLURM_NTASKS="2", SLURM_NNODES="2")
    run = Trainer(accelerator="cpu", strategy=GuardedDDP(), plugins=[LightningEnvironment()], logger=False)
    assert run.world_size == 1


def test_under_torchrun_the_fix_comes_before_lightnings_refusal(tmp_path, monkeypatch):
    setenv(monkeypatch, TORCHELASTIC_RUN_ID="x", WORLD_SIZE="4", LOCAL_WORLD_SIZE="2", RANK="0", LOCAL_RANK="0")
    run = Trainer(accelerator="cpu", devices=2, strategy=GuardedDDP(), default_root_dir=tmp_path, logger=False)
    with pytest.raises(GuardError) as raised:
        run.fit(BoringModel())
    assert "Trainer(devices=2, num_nodes=2)" in raised.value.incident.advice


def test_port_range_without_the_helper_gives_the_sysctl(monkeypatch):
    monkeypatch.setitem(sys.modules, "lightning_ddp_guard.preflight.network._bind", None)
    with pytest.raises(RuntimeError, match=r"net.ipv4.ip_local_port_range='20000 20100'"):
        GuardedDDP(port_range="20000-20100")
    assert GuardedDDP().process_group_backend is None


SCRIPT = """
import sys
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning_ddp_guard import GuardedDDP

if __name__ == "__main__":
    strategy = GuardedDDP(start_method=sys.argv[1])
    trainer = Trainer(accelerator="cpu", devices=2, strategy=strategy, fast_dev_run=True)
    trainer.fit(BoringModel())
    trainer.validate(BoringModel())
"""


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["popen", "spawn", "fork"])
def test_lightnings_own_launchers_start_cleanly(start_method, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    env = {**os.environ, "WORLD_SIZE": "1", "RANK": "0"}  # as some container images set them
    done = subprocess.run(
        [sys.executable, "train.py", start_method], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr
    assert guard_lines(done.stderr) == []


def as_sagemaker_documents():
    del os.environ["NODE_RANK"]
    size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    environment = LightningEnvironment()
    environment.world_size, environment.global_rank = lambda: size, lambda: rank
    run = trainer(strategy=GuardedDDP(cluster_environment=environment))
    run.limit_train_batches, run.limit_val_batches = 6, 0
    run.fit(BoringModel())
    return run.global_rank, run.global_step


def test_sagemakers_recipe_needs_no_node_rank():
    assert run_ranks(as_sagemaker_documents, nodes=2).values == [(0, 6), (1, 6)]
