"""guard(), stage() and idle() around plain torch.distributed, Fabric and Trainers."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.strategies import DDPStrategy

from lightning_ddp_guard import GuardedDDP, gather_all, guard, idle, stage
from lightning_ddp_guard.monitor.guard import Guard
from tests.harness import free_port, guard_lines, run_ranks, trainer
from tests.models import Scripted, loader, marked_line


def mismatch():
    dist.init_process_group("gloo")
    with guard(), stage("scoring"):
        dist.all_reduce(torch.zeros(2 if dist.get_rank() == 2 else 1))  # here


def test_plain_torch_distributed():
    outcome = run_ranks(mismatch, ranks=3)
    incident = outcome.incident
    assert (incident["kind"], incident["culprits"], incident["stage"]) == ("mismatch", [2], "scoring")
    assert incident["location"]["line"] == marked_line(mismatch)
    assert set(outcome.errors.values()) == {"GuardError"}


def with_fabric():
    fabric = Fabric(accelerator="cpu", devices=3, strategy="ddp")
    fabric.launch()
    with guard():
        model = fabric.setup_module(torch.nn.Linear(1, 1))
        with stage("train"):
            for _ in range(3):
                fabric.backward(model(torch.ones(1)).sum())
        if fabric.global_rank != 1:
            fabric.all_gather(torch.ones(1))


def test_fabric_and_a_rank_that_leaves_the_block_early():
    outcome = run_ranks(with_fabric, ranks=3)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("mismatch", [1])


def serves(timeout, dies):
    dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    request = torch.zeros(1)
    with guard(warn_after=1, stage_timeouts={"other": 2 * timeout}):
        with idle():
            if dist.get_rank() == 0:
                time.sleep(1 if dies else 3 * timeout)
                request += 7
            if dist.get_rank() == dies:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.broadcast(request, src=0)
        return request.item()


@pytest.mark.slow
def test_idle_outlasts_the_backends_timeout_three_times_between_nodes():
    outcome = run_ranks(serves, 2, None, nodes=2)
    assert outcome.values == [7, 7]
    assert guard_lines(outcome.output) == []


def test_idle_still_notices_a_dead_rank():
    outcome = run_ranks(serves, 30, 2, ranks=3)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("rank_lost", [2])


def deadlock():
    dist.init_process_group("gloo")
    with guard(stage_timeouts={"other": 1.5}):
        dist.recv(torch.zeros(1), 1 - dist.get_rank())


@pytest.mark.slow
def test_a_deadlock_of_messages_blames_everyone():
    outcome = run_ranks(deadlock)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("stall", [0, 1])
    assert "waiting in recv" in outcome.output


def swapped_names():
    from lightning_ddp_guard.monitor.guard import Guard

    dist.init_process_group("gloo")
    with guard():
        with stage("train"):
            for name in "ab" if dist.get_rank() else "ba":
                with Guard.current().named(name):
                    dist.all_reduce(torch.zeros(1))
        dist.barrier()


def test_names_swapped_in_a_hot_loop_on_different_nodes_are_caught_at_the_next_gate():
    assert run_ranks(swapped_names, nodes=2).incident["kind"] == "mismatch"


def regroups(port):
    totals = []
    for _ in range(2):
        dist.init_process_group(
            "gloo", init_method=f"tcp://127.0.0.1:{port}", rank=int(os.environ["RANK"]), world_size=2
        )
        with guard():
            total = torch.ones(1)
            dist.all_reduce(total)
            totals.append(total.item())
        dist.barrier()
        dist.destroy_process_group()
        time.sleep(0.5)  # as without the guard, rank 0 must have closed the old store first
    return totals


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_group_may_be_destroyed_and_made_again_on_the_same_port(nodes):
    assert run_ranks(regroups, free_port(), nodes=nodes, timeout=30).values == [[2, 2]] * 2


def outlives_the_store(port):
    rank = int(os.environ["RANK"])
    server = None
    if rank == 0:
        server = os.fork()
        if server == 0:
            store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
            time.sleep(600)
    store = dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    total = torch.zeros(1)
    with guard():
        while "exchange" not in Guard.running._node.store._clients:  # torch would retry a refused connection for 10 s
            time.sleep(0.01)
        for step in range(20):
            if server and step == 5:
                os.kill(server, signal.SIGKILL)
                os.waitpid(server, 0)
            one = torch.ones(1)
            dist.all_reduce(one)
            total += one
    return total.item()


def test_a_lost_store_does_not_take_down_a_healthy_job():
    assert run_ranks(outlives_the_store, free_port(), nodes=2).values == [40, 40]


def test_outside_a_guard_the_stages_do_nothing_but_check_their_arguments():
    with stage("report", timeout="2 min"), idle():
        pass
    with pytest.raises(ValueError, match=r"timeout is 'soon'.*Valid"):
        stage("report", timeout="soon")
    with pytest.raises(ValueError, match="needs a name"):
        stage("")
    with pytest.raises(ValueError, match=r"Did you mean 'validation'"):
        guard(stage_timeouts={"validaton": 5})


def test_guard_before_the_process_group_is_an_error(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="after init_process_group"), guard():
        pass


def test_the_package_imports_no_torch():
    code = "import sys, lightning_ddp_guard as g; g.GuardError; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def lone_gather(module):
    if module.global_rank == 1:
        module.all_gather(torch.ones(3))  # here


def trainer_inside(strategy, has_group):
    if has_group:
        dist.init_process_group("gloo")
    run = trainer(strategy=strategy(), enable_checkpointing=True, num_sanity_val_steps=0)
    with guard():
        run.fit(Scripted(on_validation_epoch_end=lone_gather), loader(), loader())


@pytest.mark.parametrize(("strategy", "has_group"), [(GuardedDDP, True), (DDPStrategy, False)])
def test_a_trainer_in_the_block_gets_stages_lines_and_rescue(strategy, has_group):
    outcome = run_ranks(trainer_inside, strategy, has_group, ranks=3)
    incident = outcome.incident
    assert (incident["culprits"], incident["stage"]) == ([1], "validation")
    assert incident["location"]["line"] == marked_line(lone_gather)
    assert incident["rescue"].endswith("rescue.ckpt")
    assert set(outcome.errors.values()) == {"GuardError"}


def raises(module, batch, index):
    raise ValueError("corrupt sample")


def goes_on_after_trainers():
    run = trainer(strategy=DDPStrategy())
    with guard():
        run.validate(Scripted(), loader(), verbose=False)
        assert type(run.strategy) is DDPStrategy and run.strategy._timeout == timedelta(minutes=30)
        with stage("outer"):
            with pytest.raises(ValueError, match="corrupt sample"):
                run.fit(Scripted(training_step=raises), loader())
            dist.all_reduce(torch.zeros(1 + (dist.get_rank() == 2)))


def test_the_block_is_guarded_again_after_a_trainer_call_that_returned_or_raised():
    incident = run_ranks(goes_on_after_trainers, ranks=3).incident
    assert (incident["kind"], incident["culprits"], incident["stage"]) == ("mismatch", [2], "outer")


def makes_its_group_inside():
    try:
        with guard():
            dist.init_process_group("gloo")
            time.sleep(600)
    finally:  # rank 0 would take the store with it while its peer is still connecting
        Path(f"refused{os.environ['RANK']}").touch()
        while len(list(Path().glob("refused*"))) < 2:
            time.sleep(0.05)


def test_a_group_that_is_made_in_the_block_but_not_by_a_trainer_is_refused_at_once():
    assert run_ranks(makes_its_group_inside).output.count("RuntimeError: guard() needs the process group") == 2


def terminated(after_a_death):
    dist.init_process_group("gloo")
    with guard():
        pids = gather_all(os.getpid())
        time.sleep(0.3)
        if after_a_death and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        while after_a_death and psutil.pid_exists(pids[1]):
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGTERM)
        dist.barrier() if after_a_death else time.sleep(600)


def test_a_sigterm_with_no_fault_ends_the_ranks_as_without_the_guard():
    outcome = run_ranks(terminated, False, ranks=3)
    assert (outcome.codes, outcome.incident, outcome.output) == ([-signal.SIGTERM] * 3, None, "")


def test_a_sigterm_that_follows_a_death_is_part_of_the_fault():
    outcome = run_ranks(terminated, True, ranks=3)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("rank_lost", [1])
    assert outcome.errors == {0: "GuardError", 2: "GuardError"}
