"""NCCL and CUDA. Each test runs on one rank per device, two at most; those about peers need two."""

import contextlib
import os
import time
import warnings

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed.checkpoint import async_save
from torch.utils.data import DataLoader
from torchmetrics import CatMetric

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck, ValSyncCheck, gather_all
from lightning_ddp_guard.training.stopwatch import Moment, Stopwatch
from lightning_ddp_guard.training.tally import Tally
from tests.harness import run_ranks, trainer
from tests.models import Scripted, Shards, loader, marked_line

DEVICES = min(torch.cuda.device_count(), 2)
needs_two = pytest.mark.skipif(DEVICES < 2, reason="needs two CUDA devices")
on_gpu = [pytest.mark.gpu, pytest.mark.skipif(DEVICES == 0, reason="needs a CUDA device")]
# The same bodies run on the CPU too, so that they are known to work before they first meet a device.
accelerators = pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=on_gpu)])


def ranks_for(accelerator):
    return DEVICES if accelerator == "cuda" else 2


def both_strategies(accelerator, precision, compiled):
    results = []
    for strategy in (DDPStrategy, GuardedDDP):
        seed_everything(0)
        model = Scripted(validation_step=lambda module, batch, _: module.all_gather(batch))
        run = trainer(accelerator=accelerator, strategy=strategy(), precision=precision)
        backend = "inductor" if accelerator == "cuda" else "eager"
        run.fit(torch.compile(model, backend=backend) if compiled else model, loader(), loader())
        results.append((model.weights(), run.callback_metrics["val_loss"].item()))
    return results, torch.distributed.get_backend()


@accelerators
@pytest.mark.parametrize(
    ("precision", "compiled"),
    [("bf16-mixed", False), ("16-mixed", False), pytest.param("32-true", True, marks=pytest.mark.slow)],
)
def test_mixed_precision_and_compile_give_stock_numbers(accelerator, precision, compiled):
    outcome = run_ranks(both_strategies, accelerator, precision, compiled, ranks=ranks_for(accelerator), timeout=280)
    (stock, guarded), backend = outcome.values[0]
    assert guarded == stock
    assert backend == ("nccl" if accelerator == "cuda" else "gloo")


def under_inference_mode(accelerator):
    def step(module, batch, index):
        module.seen.update(batch)
        module.log("mean", batch.mean(), sync_dist=True)
        module.outputs.append(batch)

    def end(module):
        module.result = torch.is_inference_mode_enabled(), module.seen.compute().sum().item()
        joined = gather_all(torch.cat(module.outputs), interleave=True)
        module.result += (joined.device.type, joined.tolist())

    model = Scripted(validation_step=step, on_validation_epoch_end=end)
    model.seen, model.outputs = CatMetric(), []
    run = trainer(accelerator=accelerator, callbacks=[ValSyncCheck(padding="drop")])
    # Lightning picks inference_mode for every backend but gloo.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False)
        (scores,) = run.validate(model, loader(7, batch_size=2), verbose=False)
    return (*model.result, scores["mean"])


@accelerators
def test_repairs_under_inference_mode(accelerator):
    result = run_ranks(under_inference_mode, accelerator, ranks=ranks_for(accelerator)).values[0]
    assert result == (True, 21.0, accelerator, [0, 1, 2, 3, 4, 5, 6], 3.0)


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
        run = trainer(accelerator="cuda", strategy=strategy, callbacks=[counter, *extra], num_sanity_val_steps=0)
        run.fit(Scripted(), loader(), loader())
        counts.append([sum("synchroniz" in str(each.message) for each in caught) for caught in counter.caught])
    return counts


@pytest.mark.gpu
@pytest.mark.skipif(DEVICES == 0, reason="needs a CUDA device")
def test_no_synchronisation_is_added_to_a_step():
    stock, guarded = run_ranks(count_syncs, ranks=DEVICES).values[0]
    assert sum(stock) > 0  # copying a batch to the device is one, so the counter does count
    assert all(ours <= theirs for ours, theirs in zip(guarded, stock, strict=True))


def times_and_tallies(accelerator):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if accelerator == "cuda" else torch.device("cpu")
    torch.distributed.init_process_group("nccl" if accelerator == "cuda" else "gloo")
    watch, ones = Stopwatch(device), torch.ones(256, 256, device=device)
    for _ in range(4):
        watch.start_step()
        watch.mark(Moment.FORWARD)
        tally = Tally("a step", device, [1.0], [(ones @ ones).mean()])
        watch.mark(Moment.FORWARD_END)
        watch.mark(Moment.END)
        table = tally.read()
    return table[0].tolist(), tally.against_the_mean(0).item(), watch.timings().forward > 0


@accelerators
def test_a_steps_tally_and_timings_are_read_late(accelerator):
    assert run_ranks(times_and_tallies, accelerator, ranks=ranks_for(accelerator)).values[0] == ([1, 256], 1, True)


def trains_unevenly(accelerator):
    model = Scripted()
    run = trainer(accelerator=accelerator, precision="16-mixed", callbacks=[TrainSyncCheck()])
    run.fit(model, DataLoader(Shards(3, 8), 2))
    return run.global_step, model.weights()


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_two])])
def test_uneven_streams_under_mixed_precision_leave_the_ranks_alike(accelerator):
    first, second = run_ranks(trains_unevenly, accelerator).values
    assert first == second == (4, first[1])


def mismatch():
    def step(module, batch, index):
        module.all_gather(batch.repeat(1 + module.global_rank * module.current_epoch))

    trainer(accelerator="cuda", max_epochs=2, enable_checkpointing=True).fit(
        Scripted(validation_step=step), loader(), loader()
    )


@pytest.mark.gpu
@needs_two
def test_nccl_never_sees_a_doomed_call_so_the_rescue_works():
    outcome = run_ranks(mismatch)
    assert outcome.incident["kind"] == "mismatch"
    assert outcome.errors == {0: "GuardError", 1: "GuardError"}
    assert any(name.endswith("rescue.ckpt") for name in outcome.reports)


def stalls_on_the_device(module, batch, index):
    if index == 3:
        torch.cuda._sleep(10**12)  # some minutes of one kernel
        torch.distributed.all_reduce(batch)
        batch.cpu()


def fit_on_cuda(step, **options):
    trainer(accelerator="cuda", strategy=GuardedDDP(rescue=True, **options)).fit(Scripted(training_step=step), loader())


@pytest.mark.gpu
@pytest.mark.skipif(DEVICES == 0, reason="needs a CUDA device")
def test_a_hang_on_the_device_is_seen_in_flight_recorders_numbers():
    env = {"DDP_GUARD_STAGE_TIMEOUTS": "train=15", "TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}
    incident = run_ranks(fit_on_cuda, stalls_on_the_device, ranks=DEVICES, env=env).incident
    assert "a device or the network" in incident["advice"]
    assert incident["rescue"].endswith("has a blocked device.")


def stalls_on_the_host(module, batch, index):
    if index == 3 and module.global_rank == DEVICES - 1:
        time.sleep(600)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICES == 0, reason="needs a CUDA device")
def test_the_culprits_free_device_gives_a_rescue_of_cpu_tensors(tmp_path):
    env = {"DDP_GUARD_STAGE_TIMEOUTS": "train=15"}
    outcome = run_ranks(fit_on_cuda, stalls_on_the_host, ranks=DEVICES, env=env, folder=tmp_path)
    assert outcome.incident["culprits"] == [DEVICES - 1]
    (path,) = tmp_path.glob("reports/*/rescue.ckpt")
    state = torch.load(path, weights_only=False)
    assert (state["global_step"], {each.device.type for each in state["state_dict"].values()}) == (3, {"cpu"})


def stalls_in_backward(module, batch, index):
    def hook(gradient):
        time.sleep(600)  # here

    if index == 3:
        module.net[0].weight.register_hook(hook)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICES == 0, reason="needs a CUDA device")
def test_a_stall_in_backward_is_shown_on_autograds_thread():
    outcome = run_ranks(fit_on_cuda, stalls_in_backward, ranks=1, env={"DDP_GUARD_STAGE_TIMEOUTS": "train=15"})
    assert outcome.incident["location"]["line"] == marked_line(stalls_in_backward)


def with_two_backends():
    def step(module, batch, index):
        if index == 1:
            module.saving = async_save(module.state_dict(), checkpoint_id="saved")

    model, strategy = Scripted(training_step=step), GuardedDDP(process_group_backend="cpu:gloo,cuda:nccl")
    run = trainer(accelerator="cuda", strategy=strategy, callbacks=[ValSyncCheck()])
    run.fit(model, loader(), loader())
    model.saving.result()
    return run.global_step


@pytest.mark.gpu
@pytest.mark.skipif(DEVICES == 0, reason="needs a CUDA device")
def test_async_save_uses_the_world_groups_cpu_backend_beside_nccl():
    assert run_ranks(with_two_backends, ranks=DEVICES).values[0] == 12 // DEVICES
