"""Healthy scripts that have not asked for a guard, under `ddp-guard run`."""

import contextlib
import os
import threading
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from lightning_ddp_guard import GuardedDDP, guard
from lightning_ddp_guard.monitor.guard import Guard
from lightning_ddp_guard.standalone import script_in_charge
from tests.harness import free_port, guard_lines, run_ranks, trainer
from tests.models import Scripted, loader
from tests.plain.jobs import batches, init_under_run, process_group, step, wrapped


def train(model, data=None, optimizer=None, run_step=step):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for batch in batches(5) if data is None else data:
        optimizer.zero_grad()
        losses.append(run_step(model, batch))
        optimizer.step()
    return losses


def hooked(state, hook):
    model = wrapped()
    model.register_comm_hook(state, hook)
    return model


def joined(model, sharded=False):
    from torch.distributed.optim import ZeroRedundancyOptimizer  # the ranks have it loaded, and pytest need not

    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam) if sharded else None
    with Join([model, zero] if sharded else [model]):
        return train(model, batches(1 + 3 * dist.get_rank()), zero)


def accumulating(model, batch):
    with model.no_sync():
        step(model, batch)
    dist.all_reduce(loss := torch.tensor(step(model, batch)))
    return loss.item()


def in_a_subgroup():
    group = dist.new_group([0, 1])
    return train(wrapped(process_group=group)) if dist.get_rank() < 2 else None


def shadowed_by_hand():
    model = wrapped()
    losses = train(model)
    if dist.get_rank():
        return train(model, batches(1))
    dist.all_reduce(torch.zeros(sum(each.numel() for each in model.parameters())))
    return losses


def catching_errors():
    model = wrapped()
    with contextlib.suppress(RuntimeError):
        torch.ones(2).backward()
    with contextlib.suppress(RuntimeError, ValueError):
        dist.all_gather([torch.ones(1)], torch.ones(1))
    return train(model)


class Recomputed(torch.nn.Linear):
    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=True)


def with_a_thread_in_the_world_group():
    """Rank 0's thread pairs with the others' main threads, while rank 0 is in a backward."""
    if dist.get_rank():
        return dist.barrier()
    thread, weight = threading.Thread(target=dist.barrier), torch.ones((), requires_grad=True)
    weight.register_hook(lambda _: (thread.start(), thread.join())[0])
    return (2 * weight).backward()


def fully_sharded():
    from torch.distributed.fsdp import fully_shard

    model = wrapped().module
    for part in (*model, model):
        fully_shard(part)
    return train(model)


def compiled():
    around, within = wrapped(), wrapped()
    return (
        train(torch.compile(around, backend="aot_eager")),
        train(within, run_step=torch.compile(accumulating, backend="eager")),
    )


def everyday():
    return {
        "buffers": train(wrapped(torch.nn.BatchNorm1d(4))),
        "no_sync": train(wrapped(), run_step=accumulating),
        "static graph": train(wrapped(Recomputed(4, 4), static_graph=True)),
        "unused": train(wrapped(find_unused_parameters=True, bucket_cap_mb=1e-5)),
        "half": train(hooked(None, default_hooks.fp16_compress_hook)),
        "join": joined(wrapped(torch.nn.BatchNorm1d(4), find_unused_parameters=True)),
        "join with a hook": joined(hooked(None, default_hooks.allreduce_hook)),
        "subgroup": in_a_subgroup(),
        "shadowed": shadowed_by_hand(),
        "errors": catching_errors(),
        "workers": train(wrapped(), DataLoader(batches(3), None, num_workers=1)),
        "thread": with_a_thread_in_the_world_group(),
    }


def heavy():
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    return {
        "PowerSGD": train(hooked(state, powerSGD_hook.powerSGD_hook)),
        "join with ZeRO": joined(wrapped(), sharded=True),
        "FSDP": fully_sharded() if hasattr(torch.distributed.fsdp, "fully_shard") else None,
        "compiled": compiled(),
    }


def under_each(scripts, ports):
    """Each time in a group of its own, so the process also makes its group again."""
    results = {}
    for how, port in zip(("run", "stock"), ports, strict=True):
        place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
        with process_group(how, init_method=f"tcp://127.0.0.1:{port}", **place):
            results[how] = scripts()
            assert (Guard.running is not None) == (how == "run")
    return results


@pytest.mark.parametrize(
    ("scripts", "layout"),
    [
        (everyday, {"ranks": 3}),
        pytest.param(everyday, {"ranks": 2, "nodes": 2}, marks=pytest.mark.slow),
        pytest.param(heavy, {"ranks": 2}, marks=pytest.mark.slow),
    ],
    ids=["one node", "two nodes", "heavy"],
)
def test_the_numbers_are_stocks_to_the_bit_and_nothing_is_said(scripts, layout):
    outcome = run_ranks(under_each, scripts, (free_port(), free_port()), **layout)
    assert [each["run"] for each in outcome.values] == [each["stock"] for each in outcome.values]
    assert (guard_lines(outcome.output), outcome.reports) == ([], [])


def with_guards_of_its_own():
    guards = []

    def note(*_):
        guards.append((Guard.running.facts.unasked, bool(Guard.running.facts.val_check)))

    with process_group("run") as model:
        note()
        with guard():
            note()
            train(model)
            trainer(strategy=DDPStrategy()).fit(Scripted(on_train_start=note), loader())
        with contextlib.suppress(ValueError), guard():
            raise ValueError
        with script_in_charge():  # as around any Trainer call under `ddp-guard run`
            trainer(strategy=GuardedDDP()).fit(Scripted(on_train_start=note), loader())
        train(model)
        note()
    return guards


def test_it_stands_aside_for_the_scripts_own_blocks_and_trainers():
    unasked, block, trainers = (True, False), (False, False), (False, True)
    assert run_ranks(with_guards_of_its_own).values == [[unasked, block, trainers, trainers, unasked]] * 2


def meets_in_other_ways(port):
    rank, guarded = int(os.environ["RANK"]), []
    store = dist.TCPStore("127.0.0.1", port, 2, is_master=rank == 0)
    for arguments in ({"init_method": f"file://{os.getcwd()}/meeting"}, {"store": store}):
        with process_group("run", rank=rank, world_size=2, **arguments) as model:
            train(model)
            listening = [each for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
            ports = {each.laddr.port for each in listening} - {port}
            guarded.append(Guard.running is not None and bool(ports) and ports <= set(range(20000, 20101)))
    return guarded


def test_a_group_that_meets_through_a_file_or_a_store_is_guarded_and_keeps_to_the_port_range():
    pytest.importorskip("lightning_ddp_guard.preflight.network._bind")
    outcome = run_ranks(meets_in_other_ways, free_port(), env={"DDP_GUARD_PORT_RANGE": "20000-20100"})
    assert outcome.values == [[True, True]] * 2


def has_no_peers():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    init_under_run("fake", store=FakeStore(), rank=3, world_size=64)
    return Guard.running


def test_a_fake_group_is_left_alone():
    assert run_ranks(has_no_peers, ranks=1).values == [None]


def starts_on_a_thread():
    if os.environ["RANK"] == "1":
        thread = threading.Thread(target=init_under_run)
        thread.start()
        thread.join()
    else:
        init_under_run()
    dist.barrier()
    return Guard.running


def test_all_ranks_go_unguarded_if_one_makes_its_group_on_another_thread():
    outcome = run_ranks(starts_on_a_thread)
    assert outcome.values == [None, None]
    assert "rank 1 has made its process group on another thread" in outcome.outputs[0]


def pauses():
    with process_group("run"):
        patient = dist.new_group(timeout=timedelta(hours=2))
        noted = [Guard.running.facts.timeouts]
        dist.monitored_barrier(patient, timedelta(hours=3))
        return [*noted, Guard.running.facts.timeouts]


def test_the_scripts_long_timeouts_are_noted():
    assert run_ranks(pauses).values == [[(0, 7200), (0, 10800)]] * 2
