"""When a Trainer call returns, what stock frees is freed, and no tensor of the guard's waits for a collection."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck, ValSyncCheck
from tests import nccl_timing
from tests.garbage import our_cycles
from tests.harness import run_ranks, trainer
from tests.models import Scripted, Shards, loader


def with_everything(**options):
    callbacks = [ValSyncCheck(), TrainSyncCheck(strict=True, ignore=["duplicate-samples"])]
    return trainer(strategy=GuardedDDP(resume=True), callbacks=callbacks, enable_checkpointing=True, **options)


def every_kind_of_call():
    gc.freeze()  # what the imports have made would only slow the search
    run, model = with_everything(max_epochs=2), Scripted()
    with our_cycles() as cycles:
        run.fit(model, DataLoader(Shards(3, 5)), loader(5))
        run.validate(model, DataLoader(Shards(2, 0)), verbose=False)
        run.test(model, loader(5), verbose=False)
        run.predict(model, loader(4))
    return cycles


def test_no_call_leaves_a_tensor_in_a_cycle():
    assert run_ranks(every_kind_of_call).values == [[], []]


def test_the_search_finds_such_a_cycle():
    with our_cycles() as cycles:
        callback = ValSyncCheck()
        callback.report = {"itself": callback, "tensor": torch.ones(1)}
        del callback
    assert cycles == [["lightning_ddp_guard.callbacks.val_sync_check.ValSyncCheck"]]


def drops_the_model_between_folds():
    run, model = with_everything(), Scripted()
    run.fit(model, loader(4), loader(2))
    weight = weakref.ref(model.net[0].weight)
    del run, model
    gc.collect()
    return weight() is None


def test_the_model_is_freed_once_the_script_drops_it():
    assert run_ranks(drops_the_model_between_folds).values == [True, True]


def raises(module):
    raise ValueError("try a smaller batch")


def keeps_no_event(fails):
    nccl_timing.install()
    gc.disable()
    run = with_everything()
    with pytest.raises(ValueError) if fails else contextlib.nullcontext():
        run.fit(Scripted(**{"on_train_epoch_end": raises} if fails else {}), loader(4), loader(2))
    nccl_timing.device.synchronize()
    return sum(type(each) is nccl_timing.Event for each in gc.get_objects())


@pytest.mark.parametrize("fails", [False, True])
def test_no_event_of_the_device_outlives_the_call(fails):
    assert run_ranks(keeps_no_event, fails).values == [0, 0]
