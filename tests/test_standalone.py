"""guard(), stage() and idle() with no Trainer."""

import os
import signal
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric

from lightning_ddp_guard import guard, idle, stage
from tests.harness import free_port, run_ranks
from tests.models import marked_line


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


@pytest.mark.parametrize("nodes", [1, 2])
def test_idle_outlasts_the_backends_timeout_three_times(nodes):
    outcome = run_ranks(serves, 2, None, nodes=nodes)
    assert outcome.values == [7, 7]
    assert "ddp-guard" not in outcome.output


def test_idle_still_notices_a_dead_rank():
    outcome = run_ranks(serves, 30, 2, ranks=3)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("rank_lost", [2])


def deadlock():
    dist.init_process_group("gloo")
    with guard(stage_timeouts={"other": 1.5}):
        dist.recv(torch.zeros(1), 1 - dist.get_rank())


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
