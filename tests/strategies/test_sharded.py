"""FSDP, FSDP2, tensor parallelism and DeepSpeed under their guarded strategies, on the real libraries."""

import os
import signal
import time
from importlib.util import find_spec

import pytest
from lightning.pytorch import strategies
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from lightning_ddp_guard import GuardedDeepSpeed, GuardedFSDP, GuardedModelParallel, ValSyncCheck
from tests import sharded
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader, marked_line

deepspeed = [pytest.mark.deepspeed, pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")]
kinds = pytest.mark.parametrize(
    "kind",
    [
        "fsdp2",
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("fsdp1", "tensor")),
        *(pytest.param(f"zero{stage}", marks=deepspeed) for stage in (1, 2, 3)),
    ],
)


def on_ranks(job, kind, *args, **options):
    return run_ranks(job, kind, *args, ranks=4 if kind == "tensor" else 2, timeout=200, **options)


def losses_of_both(kind):
    results = []
    for guarded in (False, True):
        model = sharded.Blocks()
        trainer(strategy=sharded.strategy(kind, guarded), max_epochs=2).fit(model, loader(8), loader(4))
        results.append(model.losses)
    return results


@kinds
def test_the_strategy_alone_changes_no_bit(kind):
    outcome = on_ranks(losses_of_both, kind)
    for stock, guarded in outcome.values:
        assert guarded == stock
        assert stock[0] != stock[-2]
    assert "ddp-guard" not in outcome.output


def stalls(module, stage, index):
    if (module.global_rank, module.current_epoch, stage, index) == (1, 1, "train", 1):
        time.sleep(600)  # here


def raises(module, stage, index):
    if (module.global_rank, module.current_epoch, stage, index) == (1, 1, "validation", 1):
        raise ValueError("corrupt sample")  # here


def dies(module, stage, index):
    if (module.global_rank, module.current_epoch, stage, index) == (1, 1, "train", 1):
        os.kill(os.getpid(), signal.SIGKILL)


def fit(kind, script):
    strategy = sharded.strategy(kind, stage_timeouts="auto", timeout=8)
    run = trainer(strategy=strategy, max_epochs=2, enable_checkpointing=True, num_sanity_val_steps=0)
    run.fit(sharded.Blocks(script), loader(8), loader(4))


@kinds
@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        (raises, ("rank_failed", "validation")),
        pytest.param(stalls, ("stall", "train"), marks=pytest.mark.slow),
        pytest.param(dies, ("rank_lost", "train"), marks=pytest.mark.slow),
    ],
)
def test_a_fault_is_named_with_the_last_checkpoint(kind, script, verdict):
    outcome = on_ranks(fit, kind, script)
    incident = outcome.incident
    assert (incident["kind"], incident["stage"], incident["culprits"]) == (*verdict, [1]), outcome.output
    assert script is dies or incident["location"]["line"] == marked_line(script)
    assert "no rank holds the whole training state" in incident["rescue"]
    assert incident["rescue"].endswith("epoch=0-step=4.ckpt.")


def validates_seven(kind):
    check, model = ValSyncCheck(), sharded.Blocks()
    trainer(strategy=sharded.strategy(kind), callbacks=[check]).validate(model, loader(7), verbose=False)
    return len(model.losses), [finding["repaired"] for finding in check.report["findings"]]


@pytest.mark.parametrize(
    ("kind", "steps"),
    [("fsdp2", [4, 4]), pytest.param("zero2", [4, 3], marks=deepspeed), pytest.param("zero3", [4, 4], marks=deepspeed)],
)
def test_padding_is_withheld_only_where_a_forward_needs_no_other_rank_and_reported_elsewhere(kind, steps):
    results = on_ranks(validates_seven, kind).values
    assert [taken for taken, _ in results] == steps
    assert (False in results[0][1]) == (steps == [4, 4])


def test_every_name_of_lightnings_has_a_guarded_twin_with_the_same_arguments():
    registry = strategies.StrategyRegistry
    names = [name for name in registry if name.startswith(("ddp", "fsdp", "deepspeed"))]
    assert len(names) > 20
    assert all(registry[f"guarded_{name}"]["init_params"] == registry[name]["init_params"] for name in names)
    assert registry.get("guarded_ddp_spawn_find_unused_parameters_true")._ddp_kwargs == {"find_unused_parameters": True}
    assert registry.get("guarded_fsdp_cpu_offload").cpu_offload.offload_params
    assert type(registry.get("guarded_model_parallel")) is GuardedModelParallel


def test_a_wrong_keyword_is_refused_at_once_and_torchs_own_are_passed_on():
    assert GuardedFSDP(limit_all_gathers=False, warn_after=5).kwargs["limit_all_gathers"] is False
    with pytest.raises(TypeError, match="Did you mean 'tensor_parallel_size'"):
        GuardedModelParallel(tensor_paralel_size=2)
    with pytest.raises(TypeError, match="find_unused_parameters"):
        GuardedFSDP(find_unused_parameters=True)


@pytest.mark.skipif(bool(find_spec("deepspeed")), reason="deepspeed is installed")
def test_without_deepspeed_its_strategy_says_what_to_install():
    with pytest.raises(MisconfigurationException, match="pip install -U deepspeed"):
        GuardedDeepSpeed(stage=3)


class Plain(Scripted):
    def __init__(self):
        super().__init__()


def test_lightning_cli_takes_the_parents_arguments_and_the_guards():
    arguments = ["--trainer.strategy=lightning_ddp_guard.GuardedModelParallel", "--trainer.accelerator=cpu"]
    arguments += ["--trainer.strategy.tensor_parallel_size=1", "--trainer.strategy.warn_after=5"]
    strategy = LightningCLI(Plain, run=False, args=arguments, seed_everything_default=False).trainer.strategy
    assert (strategy._tensor_parallel_size, strategy._guard_adapter.settings.warn_after) == (1, 5)
