import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness import free_port, run_command

EXAMPLES = Path(__file__).parent.parent / "examples"
pytestmark = pytest.mark.slow


def test_quickstart(tmp_path):
    outcome = run_command([sys.executable, EXAMPLES / "quickstart.py"], tmp_path)
    assert outcome.codes == [0], outcome.output


def test_server(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    requests = "1 2 3 4\nhello\n0 0 0 1\n"
    served = subprocess.check_output([*torchrun, EXAMPLES / "server.py"], input=requests, text=True, cwd=tmp_path)
    assert served.splitlines()[-3:] == ["[10.0, 10.0, 20.0, 20.0]", "send 4 numbers", "[1.0, 1.0, 2.0, 2.0]"]
    assert list(tmp_path.iterdir()) == []


def test_the_sharded_language_model_has_the_perplexity_of_one_process_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", f"--master-port={free_port()}"]
    outcome = run_command([*torchrun, EXAMPLES / "sharded_lm.py"], tmp_path)
    assert outcome.codes == [0], outcome.output
    together, alone = (float(line.split()[-1]) for line in outcome.output.splitlines() if line.startswith("Perplexity"))
    assert together == pytest.approx(alone, rel=1e-4)
    assert together < 30  # of 256 for an untrained model


def test_an_unedited_script_ends_on_the_unbroken_runs_weights_after_a_kill(tmp_path):
    def weights(*before, **env):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=2"]
        outcome = run_command(
            [*before, *torchrun, f"--master-port={free_port()}", EXAMPLES / "unedited.py"], tmp_path, env
        )
        assert outcome.codes == [0], outcome.output
        return re.search("Weights after 30 steps: .*", outcome.output)[0], outcome.output

    unbroken, _ = weights(NO_FAULT="1")
    resumed, output = weights(sys.executable, "-m", "lightning_ddp_guard.cli", "run", "--resume", "--")
    assert resumed == unbroken
    assert "Killing rank 1 at step 15" in output
    assert "Back at step 15" in output


def test_a_hydra_job_that_is_preempted_and_then_killed_ends_as_the_unbroken_one(tmp_path):
    pytest.importorskip("hydra")

    def ending(*arguments):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=2"]
        command = [*torchrun, f"--master-port={free_port()}", EXAMPLES / "hydra_job.py", *arguments]
        outcome = run_command(command, tmp_path, {"DDP_GUARD_REPORT_DIR": ""}, timeout=280)
        assert outcome.codes == [0], outcome.output
        return re.search("Weights .*", outcome.output)[0], outcome.output

    resumed, output = ending()
    assert "pre-empted by SIGTERM at step" in output and "rescue.ckpt (epoch 5, step 55)" in output, output
    assert int(re.search(r"best epoch=(\d)", resumed)[1]) < 5  # so it was saved before the last restart
    assert not list(tmp_path.glob("outputs/*/*/ddp_guard/resume"))
    assert resumed == ending("faults=false")[0]


def test_uneven_webdataset_shards_give_the_weights_of_one_process(tmp_path):
    pytest.importorskip("webdataset")
    outcome = run_command([sys.executable, EXAMPLES / "uneven_shards.py"], tmp_path)
    assert outcome.codes == [0], outcome.output
    assert float(re.search(r"After 87 steps, .* by (\S+)", outcome.output)[1]) < 1e-5
    assert re.findall(r"\[ddp-guard:(.*?)\]", outcome.output) == ["uneven-batches", "batch-skipped"]
