"""`ddp-guard run`, on real commands."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.harness import free_port, run_command

RUN = [sys.executable, "-m", "lightning_ddp_guard.cli", "run"]


def run(folder, source, *options, env=None):
    (folder / "script.py").write_text(textwrap.dedent(source))
    return run_command([*RUN, *options, "--", sys.executable, "script.py"], folder, env)


def test_the_status_is_passed_on_a_users_sitecustomize_runs_and_no_trainer_is_told(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("OURS = 7")
    source = "import sitecustomize, sys; assert 'torch' not in sys.modules; sys.exit(sitecustomize.OURS)"
    paths = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    outcome = run(tmp_path, source, "--offline", env={"PYTHONPATH": paths, "TMPDIR": str(tmp_path / "site")})
    assert outcome.codes == [7], outcome.output
    assert "the command made no Trainer" in outcome.output
    assert not list(tmp_path.glob("site/.ddp-guard*"))


def test_a_death_by_a_signal_is_passed_on(tmp_path):
    assert run(tmp_path, "import os; os.kill(os.getpid(), 15)").codes == [-15]


def test_each_launch_has_a_token_of_its_own_unless_it_is_given_one(tmp_path):
    command = [*RUN, "--", "sh", "-c", "echo token=$DDP_GUARD_LAUNCH"]
    outputs = [run_command(command, tmp_path, {"DDP_GUARD_LAUNCH": given}).output for given in ("", "", "outer")]
    first, second, kept = (re.search(r"token=(\w+)", output)[1] for output in outputs)
    assert first != second
    assert kept == "outer"


COUNTS = """
import signal, sys
signal.signal(signal.SIGUSR1, lambda *_: print("once", flush=True))
signal.signal(signal.SIGUSR2, lambda *_: sys.exit(3))
print("ready", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to ddp-guard", "to the whole job"])
def test_the_command_gets_a_signal_once(send):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen([*RUN, "--", sys.executable, "-c", COUNTS], start_new_session=True, **pipes) as job:
        assert job.stdout.readline() == "ready\n"
        send(job.pid, signal.SIGUSR1)
        assert job.stdout.readline() == "once\n"
        os.kill(job.pid, signal.SIGUSR2)  # it is passed on after any second SIGUSR1
        assert (job.stdout.read(), job.wait()) == ("", 3)


@pytest.mark.parametrize(
    ("arguments", "env", "status", "words"),
    [
        (["--", "no-such-program"], {}, 127, "command not found"),
        (["--", "true"], {"DDP_GUARD_RESUME": "maybe"}, 2, "Unknown value for DDP_GUARD_RESUME"),
    ],
)
def test_bad_input_is_refused_before_the_command_starts(arguments, env, status, words, tmp_path):
    outcome = run_command([*RUN, *arguments], tmp_path, env)
    assert outcome.codes == [status]
    assert words in outcome.output


TRAINERS = """
import lightning.pytorch as new, pytorch_lightning as old
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning_ddp_guard import TrainSyncCheck, ValSyncCheck
from lightning_ddp_guard.strategies.ddp import GuardedDDP
from pytorch_lightning.demos.boring_classes import BoringModel as OldModel

class Mine(new.strategies.DDPStrategy):
    pass

def show(name, trainer, model):
    trainer.validate(model, verbose=False)
    checks = sum(isinstance(each, ValSyncCheck | TrainSyncCheck) for each in trainer.callbacks)
    adapter = getattr(trainer.strategy, "_guard_adapter", None)
    print(name, adapter and (adapter.settings.resume, adapter.settings.warn_after), checks)

options = dict(accelerator="cpu", devices=1, limit_val_batches=1, logger=False, enable_progress_bar=False)
show("named", new.Trainer(strategy="ddp", **options), BoringModel())
show("old", old.Trainer(strategy="ddp", **options), OldModel())
show("mine", new.Trainer(strategy=Mine(), **options), BoringModel())
show("guarded", new.Trainer(strategy=GuardedDDP(warn_after=9), callbacks=[ValSyncCheck()], **options), BoringModel())
cli = LightningCLI(BoringModel, run=False, args=["--trainer.strategy=ddp"], trainer_defaults=options)
show("cli", cli.trainer, cli.model)
show("single", new.Trainer(**options), BoringModel())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "resume", "checks"), [("--resume --train-check", True, 2), ("--no-val-check", False, 0)]
)
def test_every_kind_of_trainer_is_guarded_once(option, resume, checks, tmp_path):
    outcome = run(tmp_path, TRAINERS, *option.split())
    assert outcome.codes == [0], outcome.output
    expected = [f"{name} ({resume}, 60.0) {checks}" for name in ("named", "old", "mine", "cli")]
    assert {*expected, f"guarded ({resume}, 9.0) {max(checks, 1)}", "single None 0"} <= set(outcome.output.splitlines())
    assert outcome.output.count("not guarded, because its strategy is SingleDeviceStrategy") == 1
    assert "made no Trainer" not in outcome.output


HANGS = """
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

class Model(BoringModel):
    def on_validation_epoch_end(self):
        if self.global_rank == 1:
            self.all_gather(1.0)

if __name__ == "__main__":
    Trainer(accelerator="cpu", devices=2, strategy="STRATEGY", limit_val_batches=1, logger=False).validate(Model())
"""


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "ddp_spawn"])
def test_a_hang_is_named_in_the_processes_that_the_command_starts(strategy, tmp_path):
    outcome = run(tmp_path, HANGS.replace("STRATEGY", strategy))
    assert outcome.codes != [0]
    assert outcome.incident["location"]["line"] == 8, outcome.output


FABRIC = """
import torch
from lightning.fabric import Fabric

fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
fabric.launch()
print("launched", flush=True)
model = fabric.setup_module(torch.nn.Linear(1, 1))
for step in range(5):
    fabric.backward(model(torch.ones(1)).sum())
    if (fabric.global_rank, step) == (1, 2):
        fabric.barrier()
"""


@pytest.mark.slow
def test_fabric_is_guarded_and_hears_at_the_start_that_it_cannot_be_resumed(tmp_path):
    outcome = run(tmp_path, FABRIC, "--resume")
    assert outcome.codes != [0]
    assert (outcome.incident["culprits"], outcome.incident["location"]["line"]) == ([1], 12), outcome.output
    assert outcome.output.count("--resume cannot act") == 1
    assert "nothing was guarded" not in outcome.output


FORKS = """
import os, sys, torch, torch.distributed as dist
from torch.distributed import init_process_group

def work(rank, port, fault):
    init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    if rank == fault:
        raise ValueError("corrupt sample")
    dist.barrier()

for port, fault in zip(os.environ["PORTS"].split(), (None, 1)):
    torch.multiprocessing.start_processes(work, (port, fault), nprocs=2, start_method="fork")
    print("ended well", flush=True)
"""


@pytest.mark.slow
def test_ranks_that_the_script_forks_end_well_or_are_named_with_their_error(tmp_path):
    outcome = run(tmp_path, FORKS, env={"PORTS": f"{free_port()} {free_port()}"})
    assert (outcome.codes, outcome.output.splitlines().count("ended well")) == ([1], 1), outcome.output
    assert outcome.incident["summary"] == "rank 1 raised ValueError: corrupt sample"
