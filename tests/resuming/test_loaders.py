"""Real loaders with a state give the unbroken run's batches. Each library's test skips where it is not installed."""

import importlib

import pytest
import torch

from lightning_ddp_guard.loop.snapshots import _copy_if_small
from tests.harness import run_ranks
from tests.resuming import jobs, scripts

SAMPLES, BATCH = 32, 4
MODULES = {"litdata": "litdata", "torchdata": "torchdata.stateful_dataloader", "mosaic": "streaming"}


def write(library, folder):
    if library == "litdata":
        cache = importlib.import_module("litdata.streaming").Cache(folder, chunk_size=4)
        for number in range(SAMPLES):
            cache[number] = {"id": number}
        cache.done()
        cache.merge()
    elif library == "mosaic":
        with importlib.import_module("streaming").MDSWriter(out=folder, columns={"id": "int"}) as writer:
            for number in range(SAMPLES):
                writer.write({"id": number})


def loader_of(library, folder, workers):
    module = importlib.import_module(MODULES[library])
    if library == "torchdata":
        data = [{"id": number} for number in range(SAMPLES)]
        return module.StatefulDataLoader(data, BATCH, shuffle=True, num_workers=workers)
    if library == "litdata":
        data = module.StreamingDataset(folder, shuffle=True)
    else:
        data = module.StreamingDataset(local=folder, shuffle=True, batch_size=BATCH, shuffle_algo="naive")
    return module.StreamingDataLoader(data, batch_size=BATCH, num_workers=workers)


def reads(at, library, folder, workers, limit):
    class Reads(scripts.Model):
        def train_dataloader(self):
            return loader_of(library, folder, workers)

        def training_step(self, batch, index):
            seen[self.global_step] = batch["id"].tolist()
            return super().training_step(batch["id"].float()[:, None] / SAMPLES, index)

    seen = {}
    model, _ = scripts.fit(Reads, at, data={}, limit_val_batches=0, limit_train_batches=limit, max_epochs=4)
    return seen, model.weights()


@pytest.mark.slow
@pytest.mark.sampled
@pytest.mark.parametrize(("workers", "limit"), [(0, 1.0), (2, 1.0), (0, 3)])
@pytest.mark.parametrize("library", MODULES)
def test_a_run_that_fails_three_times_gets_the_unbroken_runs_batches(library, workers, limit, tmp_path):
    """In the first epoch, at an epoch's start, and in a later one."""
    if importlib.util.find_spec(MODULES[library].partition(".")[0]) is None:
        pytest.skip(f"needs {library}")
    arguments, epoch = (library, str(tmp_path / "data"), workers, limit), 3 if limit == 3 else 4
    assert run_ranks(write, *arguments[:2], ranks=1).codes == [0]
    unbroken = run_ranks(reads, None, *arguments).values
    for at in (2, epoch, 2 * epoch + 1):
        assert "Training state saved" in run_ranks(reads, at, *arguments, folder=tmp_path).output
    resumed = run_ranks(reads, None, *arguments, folder=tmp_path)
    for rank, (seen, weights) in enumerate(unbroken):
        assert resumed.returned[rank][0] == {step: ids for step, ids in seen.items() if step > 2 * epoch}
        assert resumed.returned[rank][1] == weights  # so the batches before were the same too


class Heavy(jobs.Counting):
    taken = 0

    def state_dict(self):
        Heavy.taken += 1
        return {**super().state_dict(), "chunks": list(range(3000))}


def with_a_large_state(at):
    model, _ = scripts.fit(scripts.Model, at, data={"train_dataloaders": Heavy()}, limit_val_batches=0)
    return model.weights(), Heavy.taken


@pytest.mark.slow
def test_a_large_state_is_taken_seldom_and_the_batches_since_are_read_again(tmp_path):
    weights, taken = run_ranks(with_a_large_state, None).values[0]
    assert taken == 3 * 2 + 2  # twice in each epoch of 7 batches, at the start, and for the last checkpoint
    assert scripts.broken_and_resumed(with_a_large_state, tmp_path, jobs.BATCHES + 4).returned[0][0] == weights


class Endless(list):
    def __iter__(self):
        while True:
            yield 0.0

    def __len__(self):
        return 10**9


def test_a_callbacks_long_history_is_neither_copied_nor_walked():
    assert _copy_if_small({"losses": Endless()}) is None
    assert _copy_if_small({"weights": torch.zeros(2000)}) is None
    state = {"best": [1.0], "name": "x" * 999}
    assert _copy_if_small(state) == state and _copy_if_small(state)["best"] is not state["best"]
