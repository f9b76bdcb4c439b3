"""The raw shards of FSDP and DeepSpeed, as their first format has them, still give the unbroken run's result."""

from pathlib import Path

import pytest

from tests import sharded
from tests.harness import run_ranks, trainer
from tests.models import loader

STORED = Path(__file__).with_name("written_by_bd91b1f")


def fit(kind, path=None, fails=False):
    """The stored files are this model's, on this data. Leave them as they are."""

    def script(module, stage, index):
        if fails and (module.global_rank, module.current_epoch, stage, index) == (1, 1, "train", 3):
            raise ValueError("corrupt sample")
        steps.append(module.global_step)

    model, steps = sharded.Blocks(script, blocks=2), []
    run = trainer(strategy=sharded.strategy(kind, resume=True), max_epochs=3, num_sanity_val_steps=0)
    run.fit(model, loader(8, shuffle=True), loader(4), ckpt_path=path)
    return steps[0], run.global_step, model.losses[-2:]


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("fsdp1", marks=sharded.slow),
        *(pytest.param(kind, marks=sharded.deepspeed) for kind in ("zero2", "zero3")),
    ],
)
def test_stored_raw_shards_resume(kind):
    resumed, unbroken = run_ranks(fit, kind, str(STORED / kind)).values, run_ranks(fit, kind).values
    for (first, last, losses), (*_, expected) in zip(resumed, unbroken, strict=True):
        assert (first, last) == (7, 12)
        assert losses == pytest.approx(expected, abs=1e-5)  # its first steps were taken on another processor
