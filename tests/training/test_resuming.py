"""A fault while some ranks have no data left, and the run that resumes it."""

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck
from tests.harness import run_ranks, trainer
from tests.resuming.jobs import Fault, Strikes
from tests.training.jobs import Net, own_stream


def job(samples, kind, fault=None, path=None, resume=True):
    model, saving = Net(), ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    callbacks = [Strikes(fault), TrainSyncCheck(), saving]
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "use_distributed_sampler": False}
    run = trainer(strategy=GuardedDDP(resume=resume), callbacks=callbacks, enable_checkpointing=True, **options)
    run.fit(model, own_stream(*samples, kind=kind), ckpt_path=path)
    return model.weights(), run.global_step, len(model.seen)


@pytest.mark.parametrize(
    ("samples", "kind", "rank"),
    [
        ((3, 13), "stream", 1),
        *(
            pytest.param(*row, marks=pytest.mark.slow)
            for row in [
                ((3, 13), "list", 1),
                ((13, 3), "list", 0),
                ((13, 3), "stream", 1),
                ((0, 13), "sized stream", 1),
            ]
        ),
    ],
)
def test_the_resumed_run_is_the_unbroken_one(samples, kind, rank, tmp_path):
    unbroken = run_ranks(job, samples, kind).values
    broken = run_ranks(job, samples, kind, Fault("raise", "batch start", 1, 5, rank), folder=tmp_path)
    assert broken.incident["rescue"].startswith("Training state saved"), broken.output
    resumed = run_ranks(job, samples, kind, folder=tmp_path)
    assert resumed.codes == [0, 0], resumed.output
    for n, count in enumerate(samples):
        assert resumed.returned[n] == (*unbroken[n][:2], max(count - 8, 0))


def twice(kind):
    return job((3, 13), kind, resume=False)[:2], job((3, 13), kind, path="saved/epoch=0.ckpt", resume=False)[:2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stream", "list"])
def test_lightnings_own_resume_from_the_end_of_an_uneven_epoch(kind):
    for unbroken, resumed in run_ranks(twice, kind).values:
        assert resumed == unbroken
