from pathlib import Path

import pytest

from lightning_ddp_guard import GuardedDDP
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader

RESCUE = Path(__file__).with_name("written_by_6cd20da") / "rescue.ckpt"


def fit(path, **options):
    model = Scripted()
    run = trainer(strategy=GuardedDDP(**options), max_epochs=3, accumulate_grad_batches=2)
    run.fit(model, loader(12, shuffle=True), ckpt_path=path)
    return run.global_step, [value for parameter in model.parameters() for value in parameter.flatten().tolist()]


def three_ways():
    return fit(None), fit(RESCUE), fit(RESCUE, resume=True)


def test_a_rescue_of_the_first_release_resumes_and_with_resume_no_batch_is_repeated():
    (steps, unbroken), (plain_steps, plain), (exact_steps, exact) = run_ranks(three_ways).values[0]
    assert steps == plain_steps == exact_steps == 9
    assert exact == pytest.approx(unbroken, abs=1e-5)  # its first steps were taken on another processor
    assert plain != pytest.approx(unbroken, abs=1e-5)
