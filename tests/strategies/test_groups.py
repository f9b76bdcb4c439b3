"""Which calls are numbered and gated: other groups and backends with their timeouts, a slow store, compiled code."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from lightning_ddp_guard import GuardedDDP, guard, stage
from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.compat.torch.c10d import Arguments
from lightning_ddp_guard.compat.torch.groups import timeout_of
from lightning_ddp_guard.monitor.collectives.descriptions import describe
from lightning_ddp_guard.monitor.collectives.journal import Journal
from lightning_ddp_guard.monitor.collectives.relay import Relay
from lightning_ddp_guard.monitor.guard import Config, Guard
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader, marked_line


def outwaits_its_groups():
    dist.init_process_group("gloo")
    early = dist.new_group(timeout=timedelta(seconds=60))
    early._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=0.3))
    with guard(timeout=100):
        late, mesh = dist.new_group(timeout=timedelta(seconds=60)), init_device_mesh("cpu", (1, 2)).get_group(1)
        time.sleep(dist.get_rank())
        dist.all_reduce(torch.zeros(1), group=early)
        during = [timeout_of(group).total_seconds() for group in (early, late, mesh)]
    return during, [timeout_of(group).total_seconds() for group in (early, late)]


def test_every_group_outlasts_the_guards_limits_and_gets_its_own_timeout_back():
    for during, after in run_ranks(outwaits_its_groups).values:
        assert during[:2] == [170, 170] and during[2] >= 170
        assert after == [0.3, 60]


def timeouts_by_stage():
    seen = {}

    def note(name):
        return lambda *_: seen.setdefault(name, []).append(timeout_of(dist.group.WORLD).total_seconds())

    strategy = GuardedDDP(timeout=100, stage_timeouts={"validation": None})
    model = Scripted(training_step=note("train"), validation_step=note("validation"))
    trainer(strategy=strategy, max_epochs=2, num_sanity_val_steps=0).fit(model, loader(4), loader(2))
    return seen


def test_a_stage_with_no_limit_lifts_the_backstop_only_until_every_rank_is_past_it():
    year = timedelta(days=365).total_seconds()
    assert run_ranks(timeouts_by_stage).values[0] == {"train": [170, 170, year, 170], "validation": [year, year]}


def differs_in_a_subgroup():
    dist.init_process_group("gloo")
    with guard():
        group = dist.new_group([0, 1, 2])
        dist.all_reduce(torch.zeros(1), group=group)
        if dist.get_rank() == 1:
            dist.broadcast(torch.zeros(1), src=0, group=group)  # here
        dist.barrier(group=group)


@pytest.mark.slow
def test_calls_that_differ_in_a_subgroup_are_named_long_before_any_limit():
    incident = run_ranks(differs_in_a_subgroup, ranks=3).incident
    assert (incident["kind"], incident["culprits"]) == ("mismatch", [1])
    assert incident["location"]["line"] == marked_line(differs_in_a_subgroup)
    assert incident["ranks"][1]["collectives"][-1]["number"] == 1


def in_a_compiled_function(fullgraph):
    seen = []

    @torch.compiler.disable
    def note():
        seen.extend(section.name for section in Guard.current().sections)

    @stage("decorated")
    def helper(value):
        return value.cos()

    def function(value):
        with stage("scoring", timeout="5m"):
            value = helper(value.sin())
            if not fullgraph:
                note()
        return value + 1

    with guard():
        compiled = torch.compile(function, backend="eager", fullgraph=fullgraph)
        results = [compiled(torch.zeros(1)).item() for _ in range(2)]
        return results, seen, Guard.current().sections


@pytest.mark.parametrize(("fullgraph", "seen"), [(False, ["scoring"] * 2), (True, [])])
def test_stage_works_in_a_compiled_function(fullgraph, seen):
    assert run_ranks(in_a_compiled_function, fullgraph, ranks=1).values == [([2, 2], seen, ())]


def with_two_backends(device):
    """The world group has a second gloo for CUDA tensors, which stands in for NCCL's sequence."""
    dist.Backend.register_backend("second", dist.ProcessGroupGloo, devices=["cuda"])
    dist.init_process_group("cpu:gloo,cuda:second")
    running = Guard.start(Config(Settings(), 1800, "reports", device=device))
    for _ in range(3):
        dist.all_reduce(torch.zeros(1))
    calls = Journal(running._node.me.memory).latest(1, running._recorder.numbering.next(), 8)
    running.close()
    return [(call.seq, call.group, call.number) for call in calls]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_backend_of_the_world_group_has_numbers_of_its_own(device):
    expected = [(n, "", None) if device == "cpu" else (None, "world on cpu", n) for n in range(3)]
    assert run_ranks(with_two_backends, device).values == [expected] * 2


def meets_a_slow_store_once():
    dist.init_process_group("gloo")
    meet, delays = Relay._meet, [1.5 * dist.get_rank()]

    def slowly(*args):
        time.sleep(delays.pop() if delays else 0)
        return meet(*args)

    Relay._meet = slowly
    with guard():
        for size in (1, 1, 1 + dist.get_rank()):
            dist.all_reduce(torch.zeros(size))


@pytest.mark.slow
def test_a_line_is_still_gated_after_the_store_was_slow_there_once():
    outcome = run_ranks(meets_a_slow_store_once, nodes=2)
    assert outcome.incident["kind"] == "mismatch"
    assert [rank["at_gate"] for rank in outcome.incident["ranks"]] == [True, True]


def makes_its_zero_elsewhere(module):
    dist.all_reduce(torch.zeros((), device="meta" if module.global_rank == 1 else "cpu"))  # here


def fit_with_a_misplaced_tensor():
    model = Scripted(on_validation_epoch_end=makes_its_zero_elsewhere)
    trainer(strategy=GuardedDDP(rescue=True), num_sanity_val_steps=0).fit(model, loader(4), loader(2))


def test_a_tensor_that_the_backend_would_refuse_is_stopped_at_the_gate_and_the_state_is_rescued():
    """gloo has no backend for `meta`, as NCCL has none for the CPU."""
    incident = run_ranks(fit_with_a_misplaced_tensor, timeout=40).incident
    assert (incident["kind"], incident["culprits"]) == ("mismatch", [1])
    assert "rank 1 passed all_reduce a tensor on meta" in incident["summary"]
    assert incident["location"]["line"] == marked_line(makes_its_zero_elsewhere)
    assert [rank["at_gate"] for rank in incident["ranks"]] == [True, True]
    assert incident["rescue"].startswith("Training state saved")


def test_ranks_may_differ_in_the_device_where_one_backend_takes_both():
    def signature(device, *served):
        arguments = Arguments(torch.float32, 1, device=torch.device(device))
        return describe("all_reduce", arguments, "", "", None, ("train", ""), "", frozenset(served)).signature

    assert signature("cpu", "cpu", "cuda") == signature("cuda:1", "cpu", "cuda")
    assert signature("cuda:0", "cuda") == signature("cuda:1", "cuda") != signature("cpu", "cuda")
