"""FSDP, FSDP2, tensor parallelism and DeepSpeed under their guarded strategies, on the real libraries."""

import functools
import os
import signal
import time
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import strategies
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch.distributed.fsdp import fully_shard

from lightning_ddp_guard import GuardedDeepSpeed, GuardedFSDP, GuardedModelParallel, ValSyncCheck
from tests import sharded
from tests.harness import guard_lines, run_ranks, trainer
from tests.models import Scripted, loader, marked_line
from tests.sharded import deepspeed, kinds, on_ranks, slow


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
    assert guard_lines(outcome.output) == []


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
        pytest.param(stalls, ("stall", "train"), marks=[slow, pytest.mark.sampled]),
        pytest.param(dies, ("rank_lost", "train"), marks=[slow, pytest.mark.sampled]),
    ],
)
def test_a_fault_is_named_and_so_is_a_checkpoint_to_resume_from(kind, script, verdict):
    outcome = on_ranks(fit, kind, script)
    incident = outcome.incident
    assert (incident["kind"], incident["stage"], incident["culprits"]) == (*verdict, [1]), outcome.output
    assert script is dies or incident["location"]["line"] == marked_line(script)
    is_at_a_gate = script is raises and incident["rescue"].startswith("Training state saved")
    assert is_at_a_gate or incident["rescue"].endswith("epoch=0-step=4.ckpt")


def skips_a_block(module, stage, index):
    module.skipped = 1 if (module.global_rank, module.current_epoch, stage, index) == (1, 1, "train", 1) else None


@pytest.mark.parametrize("kind", ["fsdp2", pytest.param("fsdp1", marks=slow), pytest.param("zero3", marks=deepspeed)])
def test_a_rank_that_skips_a_block_is_named_with_the_block_and_the_fix(kind):
    incident = run_ranks(fit, kind, skips_a_block, ranks=3).incident
    assert (incident["kind"], incident["culprits"], incident["stage"]) == ("mismatch", [1], "train")
    assert ("self.blocks.2.0" if kind == "zero3" else "self.blocks.1") in incident[
        "summary"
    ]  # ZeRO-3 has prefetched it
    assert "dummy input" in incident["advice"]


def skips_in_validation(index, module, stage, at):
    module.skipped = 1 if (module.global_rank, module.current_epoch, stage, at) == (1, 1, "validation", index) else None


@slow
@pytest.mark.parametrize("index", [0, 1])
def test_a_block_skipped_in_validation_is_named_whether_or_not_its_gather_is_gated(index):
    incident = run_ranks(fit, "fsdp2", functools.partial(skips_in_validation, index), ranks=3).incident
    assert (incident["kind"], incident["culprits"], incident["stage"]) == ("mismatch", [1], "validation")
    assert "self.blocks.1" in incident["summary"]
    assert incident["rescue"].startswith("Training state saved") == (index == 0)


def generates_fewer_tokens(module, stage, index):
    if stage == "validation":
        for _ in range(3 - (module.global_rank == 1)):
            module.blocks(torch.ones(1, 4))


@slow
def test_a_rank_that_generates_fewer_tokens_is_named():
    incident = run_ranks(fit, "fsdp2", generates_fewer_tokens, ranks=3).incident
    assert (incident["kind"], incident["culprits"]) == ("mismatch", [1])
    assert "synced_gpus" in incident["advice"]


def asks_alone(module, stage, index):
    if module.global_rank == 0 and stage == "validation":
        module.blocks[0][0].weight.full_tensor().sum().item()  # here


@pytest.mark.parametrize("kind", ["fsdp2", pytest.param("tensor", marks=slow)])
def test_rank_0_that_asks_for_the_full_weights_alone_is_named(kind):
    incident = on_ranks(fit, kind, asks_alone).incident
    assert (incident["kind"], incident["culprits"]) == ("mismatch", [0])
    assert "full weights" in incident["summary"]
    assert incident["location"]["line"] == marked_line(asks_alone)


def gathers_alone(module, stage, index):
    if (module.global_rank, module.current_epoch, stage, index) == (1, 1, "validation", 0):
        dist.all_reduce(torch.zeros(1))
    if stage == "validation":
        dist.barrier()


def unbroken_and_resumed(kind, path):
    results = []
    for start in (None, path):
        model = sharded.Blocks()
        run = trainer(strategy=sharded.strategy(kind, guarded=False), max_epochs=3, num_sanity_val_steps=0)
        run.fit(model, loader(8), loader(4), ckpt_path=start)
        results.append((run.global_step, model.losses[-2:]))
    return results


@kinds
def test_ranks_that_all_wait_at_a_gate_rescue_together_and_stock_lightning_resumes(kind, tmp_path):
    outcome = on_ranks(fit, kind, gathers_alone, folder=tmp_path)
    assert outcome.incident["rescue"].startswith("Training state saved"), outcome.output
    (path,) = tmp_path.glob("reports/*/rescue.ckpt*")
    for unbroken, resumed in on_ranks(unbroken_and_resumed, kind, str(path)).values:
        assert resumed == unbroken


def compiled_tensor_parallel(kind):
    losses = []
    for guarded in (False, True):
        model = sharded.Blocks(compiled=True)
        trainer(strategy=sharded.strategy(kind, guarded)).fit(model, loader(8), loader(4))
        losses.append(model.losses)
    return losses


@slow
def test_compiled_blocks_give_stock_numbers():
    for stock, guarded in on_ranks(compiled_tensor_parallel, "tensor").values:
        assert guarded == stock


def test_every_name_of_lightnings_has_a_guarded_twin_with_the_same_arguments():
    registry = strategies.StrategyRegistry
    names = [name for name in registry if name.startswith(("ddp", "fsdp", "deepspeed"))]
    assert len(names) > 20
    assert all(registry[f"guarded_{name}"]["init_params"] == registry[name]["init_params"] for name in names)
    assert registry.get("guarded_ddp_spawn_find_unused_parameters_true")._ddp_kwargs == {"find_unused_parameters": True}
    assert registry.get("guarded_fsdp_cpu_offload").cpu_offload.offload_params
    assert type(registry.get("guarded_model_parallel")) is GuardedModelParallel


def in_the_other_tree(kind):
    import pytorch_lightning

    class Model(pytorch_lightning.LightningModule):
        def configure_model(self):
            self.net = fully_shard(torch.nn.Linear(1, 1), mesh=self.device_mesh["data_parallel"])

        def validation_step(self, batch):
            self.net(batch[:, None])
            self.log("mean", batch.mean(), sync_dist=True)

    options = {"accelerator": "cpu", "devices": 2, "logger": False, "callbacks": [ValSyncCheck()]}
    run = pytorch_lightning.Trainer(strategy=sharded.strategy(kind), **options)
    return run.validate(Model(), loader(7), verbose=False)[0]["mean"]


@slow
def test_a_strategy_follows_its_trainer_into_pytorch_lightning():
    assert on_ranks(in_the_other_tree, "fsdp2").values == [3, 3]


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
