"""A healthy job gives stock Lightning's numbers, and the guard stays out of its way."""

import contextlib
import gc
import os
import time
import warnings
import weakref
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.checkpoint import async_save

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck, ValSyncCheck, guard, idle
from tests import sharded
from tests.harness import BACKENDS, guard_lines, own_device, run_ranks, trainer
from tests.models import Scripted, loader
from tests.preflight.parts import needs_helper, unused_range
from tests.promises.jobs import Classifier, cuda_only, samples


def gathers(module, values, *_):
    module.all_gather(values)


def fit_classifier(run):
    model = Classifier(validation=gathers)
    run.fit(model, samples(), samples(24))
    return model


def fit_compiled(run):
    model = Scripted(validation_step=gathers)  # torch 2.13 cannot compile a training step that logs
    run.fit(torch.compile(model, backend="inductor" if own_device().type == "cuda" else "eager"), loader(), loader())
    return model


def three_fits(fit, precision):
    results = []
    for strategy, callbacks in ((DDPStrategy, []), (GuardedDDP, []), (GuardedDDP, [ValSyncCheck(), TrainSyncCheck()])):
        seed_everything(0)
        run = trainer(strategy=strategy(), callbacks=callbacks, precision=precision, deterministic=True)
        weights = [each.tolist() for each in fit(run).parameters()]
        results.append((weights, run.callback_metrics["val_loss"].item()))
    return results, dist.get_backend()


@pytest.mark.parametrize(
    ("fit", "precision"),
    [
        pytest.param(fit_compiled, "32-true", id="compiled", marks=pytest.mark.slow),
        pytest.param(fit_classifier, "32-true", id="float32"),
        pytest.param(fit_classifier, "16-mixed", id="16-mixed"),
        pytest.param(fit_classifier, "bf16-mixed", id="bf16-mixed"),
    ],
)
def test_the_weights_equal_stock_to_the_bit(device, fit, precision):
    outcome = run_ranks(three_fits, fit, precision, device=device, timeout=280)
    for (stock, guarded, checked), backend in outcome.values:
        assert guarded == stock
        assert checked == (stock[0], pytest.approx(stock[1], rel=1e-5))  # the callbacks sum the loss in float64
        assert backend == BACKENDS[device]
    assert guard_lines(outcome.output) == []


def two_sharded_fits():
    results = []
    for guarded in (False, True):
        model, callbacks = sharded.Blocks(), [ValSyncCheck(), TrainSyncCheck()] if guarded else []
        run = trainer(strategy=sharded.strategy("fsdp2", guarded), callbacks=callbacks, deterministic=True)
        run.fit(model, loader(8), loader(4))
        results.append(([each.to_local().tolist() for each in model.parameters()], model.losses))
    return results


def test_the_weights_equal_stock_to_the_bit_under_fsdp2(device):
    outcome = run_ranks(two_sharded_fits, device=device)
    for stock, guarded in outcome.values:
        assert guarded == stock
    assert guard_lines(outcome.output) == []


def collects_garbage(worker):
    gc.collect()


def fits_then_forks():
    """A forked worker aborts if its collector frees a CUDA object, such as the events in DDP's reducer."""
    wrappers = []
    model = Classifier(training=lambda module, *_: wrappers.append(weakref.ref(module.trainer.strategy.model)))
    run = trainer(callbacks=[ValSyncCheck(), TrainSyncCheck()])
    gc.disable()
    run.fit(model, samples(), samples(24))
    is_freed = wrappers[0]() is None
    (scores,) = run.validate(model, samples(24, num_workers=1, worker_init_fn=collects_garbage), verbose=False)
    return is_freed, sorted(scores)


def test_fit_frees_the_ddp_wrapper_so_forked_workers_may_collect_garbage(device):
    assert run_ranks(fits_then_forks, device=device).values == [(True, ["val_accuracy", "val_loss"])] * 2


def serves(timeout):
    request = torch.zeros(1, device=own_device())
    dist.init_process_group(BACKENDS[request.device.type], timeout=timedelta(seconds=timeout))
    dist.all_reduce(request)  # NCCL connects in its first call
    with guard(warn_after=timeout / 2, stage_timeouts={"other": 2 * timeout}), idle():
        if dist.get_rank() == 0:
            time.sleep(3 * timeout)
            request += 7
        dist.broadcast(request, src=0)
    answer = request.item()
    dist.destroy_process_group()
    return answer


def test_idle_outlasts_the_backend_timeout_three_times(device):
    outcome = run_ranks(serves, {"cpu": 2, "cuda": 10}[device], device=device)
    assert outcome.values == [7, 7]
    assert guard_lines(outcome.output) == []


def listeners(ports):
    def note(module):
        module.ports = {each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    model = Scripted(on_train_end=note)
    trainer(strategy=GuardedDDP(port_range=ports)).fit(model, loader(), loader())
    return model.ports - {int(os.environ["MASTER_PORT"]), 28028}  # NCCL tells its status on that one, to this host


@needs_helper
def test_the_backend_listens_only_inside_port_range(device):
    low, high = unused_range(100)
    for ports in run_ranks(listeners, (low, high), device=device).values:
        assert ports
        assert ports <= set(range(low, high + 1))


class SyncCounter(Callback):
    """Counts the device synchronisations in the batches after the first."""

    def __init__(self):
        self.caught, self.stack = [], contextlib.ExitStack()

    def start(self, trainer, module, batch, index, *_):
        if index == 1:
            self.caught.append(self.stack.enter_context(warnings.catch_warnings(record=True)))
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")

    def stop(self, trainer, module, outputs, batch, index, *_):
        if index == 4:
            torch.cuda.set_sync_debug_mode("default")
            self.stack.close()

    on_train_batch_start = on_validation_batch_start = start
    on_train_batch_end = on_validation_batch_end = stop


def count_syncs():
    counts = []
    for strategy, extra in ((DDPStrategy(), []), (GuardedDDP(), [ValSyncCheck(), TrainSyncCheck()])):
        counter = SyncCounter()
        run = trainer(strategy=strategy, callbacks=[counter, *extra], num_sanity_val_steps=0)
        run.fit(Scripted(), loader(), loader())
        counts.append([sum("synchroniz" in str(each.message) for each in caught) for caught in counter.caught])
    return counts


@cuda_only
def test_no_synchronisation_is_added_to_a_step(device):
    stock, guarded = run_ranks(count_syncs, device=device).values[0]
    assert sum(stock) > 0  # copying a batch to the device is one, so the counter does count
    assert all(ours <= theirs for ours, theirs in zip(guarded, stock, strict=True))


def with_two_backends():
    def step(module, batch, index):
        if index == 1:
            module.saving = async_save(module.state_dict(), checkpoint_id="saved")

    model, strategy = Scripted(training_step=step), GuardedDDP(process_group_backend="cpu:gloo,cuda:nccl")
    run = trainer(strategy=strategy, callbacks=[ValSyncCheck()])
    run.fit(model, loader(), loader())
    model.saving.result()
    return run.global_step


@cuda_only
def test_async_save_uses_the_cpu_backend_beside_nccl(device):
    assert run_ranks(with_two_backends, device=device).values == [6, 6]
