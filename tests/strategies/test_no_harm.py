"""Right scripts run as on stock DDP: the same numbers, no alarm, nothing left behind."""

import contextlib
import os
import signal
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from lightning_ddp_guard import GuardedDDP, stage
from tests.harness import guard_lines, leaks, run_ranks, trainer
from tests.models import Scripted, loader


def noisy(module, batch, index):
    batch += torch.rand(())
    module.log("noise", batch.mean(), on_step=True, on_epoch=True, sync_dist=True)


def both_strategies():
    results = []
    for strategy in (DDPStrategy, GuardedDDP):
        seed_everything(0)
        run = trainer(strategy=strategy(), max_epochs=2, accumulate_grad_batches=3, enable_checkpointing=True)
        model = Scripted(training_step=noisy, validation_step=noisy)
        run.fit(model, loader(20, shuffle=True), loader(7))
        metrics = {name: value.item() for name, value in run.callback_metrics.items()}
        tested = run.test(model, loader(7), verbose=False)
        results.append((model.weights(), metrics, tested, torch.cat(run.predict(model, loader(7))).tolist()))
    return results


@pytest.mark.parametrize("nodes", [1, 2])
def test_numbers_are_bit_identical_over_several_trainer_calls(nodes):
    outcome = run_ranks(both_strategies, ranks=4, nodes=nodes)
    assert all(stock == guarded for stock, guarded in outcome.values)
    assert outcome.reports == []
    assert guard_lines(outcome.output) == []


def odd_but_right(module, batch, index):
    rank, total = module.global_rank, torch.ones(6)
    work = dist.all_reduce(total, async_op=rank == 0)
    if rank == 0:
        work.wait()
    dist.broadcast(total.reshape(2, 3) if rank else total, src=0)
    if rank == 1:
        thread = threading.Thread(target=dist.all_reduce, args=(total,))
        thread.start()
        thread.join()
    else:
        dist.all_reduce(total)
    if rank < 2:
        (dist.recv if rank else dist.send)(total, 1 - rank)
        for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank else dist.isend, total, 1 - rank)]):
            work.wait()
        dist.all_reduce(torch.ones(1), group=module.pair)
    dist.monitored_barrier()
    with contextlib.suppress(RuntimeError, ValueError):
        dist.all_gather([total], total)  # rejected on every rank
    module.trainer.strategy.barrier(f"named by rank {rank}")
    module.totals.append(total[0].item())


def odd_calls():
    model = Scripted(validation_step=odd_but_right, training_step=odd_but_right, setup=make_pair)
    trainer().fit(model, loader(9), loader(9))
    return model.totals


def make_pair(module):
    module.pair, module.totals = dist.new_group([0, 1]), []


@pytest.mark.parametrize("nodes", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_calls_that_differ_in_ways_that_are_allowed(nodes):
    assert run_ranks(odd_calls, ranks=3, nodes=nodes).values == [[9.0] * 8] * 3


def joins(module):
    ddp = DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(1, 2), torch.nn.BatchNorm1d(2)))
    with Join([ddp]):
        for _ in range(2 + 2 * module.global_rank):
            ddp(torch.rand(4, 1)).sum().backward()


def fit_with(hook, action, strategy=None, **options):
    run = trainer(strategy=GuardedDDP(**strategy or {}), num_sanity_val_steps=0, **options)
    run.fit(Scripted(**{hook: action}), loader(), loader())
    return run.global_step


def test_join_pairs_python_calls_with_the_reducers():
    assert run_ranks(fit_with, "on_train_start", joins).values == [6, 6]


def slow_rank_zero(module, batch, index):
    time.sleep(0.7 * (module.global_rank == 0))


def test_a_rank_that_keeps_finishing_batches_is_never_late():
    limits = {"stage_timeouts": {"validation": 3}, "warn_after": 3}
    outcome = run_ranks(fit_with, "validation_step", slow_rank_zero, limits)
    assert outcome.values == [6, 6]
    assert guard_lines(outcome.output) == []


def long_report(module):
    if module.global_rank == 0 and module.current_epoch == 0:
        with stage("report", timeout=None):
            time.sleep(4.5)


def test_a_long_stall_is_explained_and_cleared_and_waiting_counts_against_nobody():
    limits = {"stage_timeouts": {"train": 3}, "warn_after": 1.5}
    outcome = run_ranks(two_epochs, "on_train_epoch_end", long_report, limits)
    assert outcome.values == [12, 12]
    assert outcome.output.count("rank 0 has made no progress in stage report") == 1
    assert outcome.output.count("the stall has cleared") == 1
    assert [name.partition("/")[2] for name in outcome.reports] == ["", "events.jsonl"]


def two_epochs(*args):
    return fit_with(*args, max_epochs=2)


def everyone_sleeps(module, batch, index):
    time.sleep(3.5 * (index == 0))


def test_an_unset_limit_does_not_apply_while_nobody_waits():
    assert run_ranks(fit_with, "validation_step", everyone_sleeps, {"timeout": 2}).values == [6, 6]


def pause_everyone(pids, ready):
    while not ready.exists():
        time.sleep(0.05)
    for number in (signal.SIGSTOP, signal.SIGCONT):
        for pid in pids:
            os.kill(pid, number)
        time.sleep(4 * (number == signal.SIGSTOP))


def steady(module, batch, index):
    open("ready", "w").close()
    time.sleep(0.2)


def test_a_pause_of_the_whole_job_is_no_stall(tmp_path):
    outcome = run_ranks(
        fit_with,
        *("training_step", steady, {"stage_timeouts": {"train": 3}}),
        ranks=4,
        nodes=2,
        folder=tmp_path,
        meanwhile=lambda pids: pause_everyone(pids, tmp_path / "ready"),
    )
    assert outcome.values == [3] * 4


def out_of_memory(module, batch, index):
    if len(batch) > 1:
        raise MemoryError


def retries():
    for size in (2, 1):
        with contextlib.suppress(MemoryError):
            trainer().validate(Scripted(validation_step=out_of_memory), loader(batch_size=size), verbose=False)
            return size
        time.sleep(dist.get_rank())
    return None


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_ranks_that_all_raise_catch_and_retry(nodes):
    assert run_ranks(retries, nodes=nodes).values == [1, 1]


def barrier_across_the_end():
    fit_with("on_fit_end", lambda module: module.global_rank == 0 and dist.barrier())
    if dist.get_rank() != 0:
        dist.barrier()
    return True


def test_a_call_at_the_end_may_pair_with_one_after_the_trainer_has_returned():
    assert run_ranks(barrier_across_the_end).values == [True, True]


def meddles(module):
    if module.global_rank == 0:
        probe = Trainer(accelerator="cpu", devices=1, max_epochs=1, logger=False, enable_checkpointing=False)
        assert len(probe.predict(Scripted(), loader(3))) == 3


def test_a_trainer_inside_a_hook():
    assert run_ranks(fit_with, "on_train_epoch_end", meddles).values == [6, 6]


def tunes():
    run, model = trainer(), Scripted()
    model.lr = 0.1
    found = Tuner(run).lr_find(model, loader(40), num_training=15, update_attr=False)
    run.fit(model, loader())
    return len(found.results["lr"]) > 0, run.global_step


def test_the_tuner():
    assert run_ranks(tunes).values == [(True, 6)] * 2


def without_shared_memory():
    if os.environ["RANK"] == "1":
        os.mkfifo = lambda *_: (_ for _ in ()).throw(OSError("No space left on device"))
    return fit_with("validation_step", lambda module, batch, _: module.all_gather(batch))


def test_a_rank_with_no_room_for_its_journal_still_runs():
    assert run_ranks(without_shared_memory, ranks=3).values == [4] * 3


def disabled():
    seen = []
    strategy = GuardedDDP(stage_timeouts="not even checked")
    trainer(strategy=strategy).fit(Scripted(training_step=lambda *_: seen.extend(leaks())), loader())
    return seen, strategy._timeout.total_seconds()


def test_the_disable_switch_gives_stock_behaviour():
    assert run_ranks(disabled, env={"DDP_GUARD_DISABLE": "1"}).values == [([], 1800)] * 2


def footprint():
    sizes = []
    for batches in (20, 200):
        model = Scripted(validation_step=lambda module, batch, _: module.all_gather(batch))
        model.on_validation_end = lambda: time.sleep(0.5)
        trainer().validate(model, loader(2 * batches), verbose=False)
        dist.barrier()
        sizes.append((dist.distributed_c10d._get_default_store().num_keys(), psutil.Process().num_fds()))
        dist.barrier()
    return sizes, [name for name in os.listdir("/dev/shm") if name.startswith("ddp-guard") and _is_mapped(name)]


def _is_mapped(name):
    with open("/proc/self/maps") as maps:
        return name in maps.read()


def test_store_keys_and_descriptors_stay_flat_and_no_file_is_left():
    ((few, many), files), _ = run_ranks(footprint, nodes=2).values
    assert many[0] <= few[0] + 2
    assert many[1] == few[1]
    assert files == []


def hooks_that_come_late(profiler):
    calls = []

    class Late(Callback):
        def on_after_backward(self, run, module):
            calls.append(f"callback {run.global_step}")

    def step(module, batch, index):
        if index == 1:
            module.trainer.callbacks.append(Late())
            module.on_before_backward = lambda loss: calls.append(f"module {module.global_step}")

    run = trainer(limit_train_batches=3, profiler=profiler)
    run.fit(Scripted(training_step=step), loader())
    timed = getattr(run.profiler, "recorded_durations", {})
    return calls, len(timed.get("[LightningModule]Scripted.on_before_zero_grad", ()))


@pytest.mark.parametrize(("profiler", "timed"), [(None, 0), ("simple", 3)])
def test_only_hooks_that_do_nothing_and_that_no_profiler_times_are_left_out(profiler, timed):
    calls = ["module 1", "callback 1", "module 2", "callback 2"]
    assert run_ranks(hooks_that_come_late, profiler, ranks=1).values == [(calls, timed)]
