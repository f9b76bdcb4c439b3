"""Lightning's sharded strategies on CPU ranks, and a model of several blocks for them. Call `strategy` in a rank."""

import importlib
import os
from importlib.util import find_spec

import pytest
import torch
from lightning.pytorch import LightningModule, strategies
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, parallel

import lightning_ddp_guard
from tests.harness import run_ranks

slow = pytest.mark.slow
deepspeed = [pytest.mark.deepspeed, pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")]
kinds = pytest.mark.parametrize(
    "kind",
    [
        "fsdp2",
        *(pytest.param(kind, marks=slow) for kind in ("fsdp1", "tensor")),
        *(pytest.param(f"zero{stage}", marks=deepspeed) for stage in (1, 2, 3)),
    ],
)


def on_ranks(job, kind, *args, ranks=2, **options):
    return run_ranks(job, kind, *args, ranks=4 if kind == "tensor" else ranks, timeout=200, **options)


class Blocks(LightningModule):
    """`script(module, stage, index)` runs at the start of every step."""

    def __init__(self, script=lambda *_: None, blocks=3, width=4, hidden=8, compiled=False):
        super().__init__()
        torch.manual_seed(0)
        layers = (nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width)) for _ in range(blocks))
        self.blocks, self.script, self.width, self.losses = nn.Sequential(*layers), script, width, []
        self.compiled, self.skipped = compiled, None

    def configure_model(self):
        if self.device_mesh is None or isinstance(next(self.parameters()), DTensor):
            return
        for block in self.blocks:
            if self.device_mesh["tensor_parallel"].size() > 1:
                plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
                parallel.parallelize_module(block, self.device_mesh["tensor_parallel"], plan)
            if self.compiled:
                block.compile(backend="aot_eager")
            fsdp.fully_shard(block, mesh=self.device_mesh["data_parallel"], reshard_after_forward=True)

    def loss(self, stage, batch, index):
        self.script(self, stage, index)
        value = batch[:, None].repeat(1, self.width)
        for number, block in enumerate(self.blocks):
            value = value if number == self.skipped else block(value)
        return (value - batch[:, None].sin()).square().mean()

    def training_step(self, batch, index):
        return self.loss("train", batch, index)

    def validation_step(self, batch, index):
        loss = self.loss("validation", batch, index)
        self.losses.append(loss.item())
        self.log("val_loss", loss, sync_dist=True, batch_size=len(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def strategy(kind, guarded=True, **options):
    """`kind` is `fsdp1`, `fsdp2`, `tensor` (a 2 x 2 mesh), or `zero1` to `zero3`."""
    name, arguments = _ALLOW[kind.rstrip("123") if kind.startswith("zero") else kind](kind)
    if guarded:
        return getattr(lightning_ddp_guard, f"Guarded{name}")(**arguments, **options)
    stock = getattr(strategies, f"{name}Strategy")
    return type("Stock", (stock,), {})(**arguments)  # the Trainer wants a GPU for FSDPStrategy itself, not a subclass


def _fsdp1(_):
    def setup_model(self, model):
        return fsdp.FullyShardedDataParallel(model, **self.kwargs, device_id=self.root_device)

    strategies.FSDPStrategy._setup_model = setup_model  # it would name the device by an index, and a CPU has none
    return "FSDP", {"auto_wrap_policy": {nn.Linear}, "state_dict_type": "sharded"}


def _mesh(kind):
    tensor = 2 if kind == "tensor" else 1
    data = int(os.environ["LOCAL_WORLD_SIZE"]) * int(os.environ["GROUP_WORLD_SIZE"]) // tensor
    return "ModelParallel", {"data_parallel_size": data, "tensor_parallel_size": tensor}


def _zero(kind):
    os.environ["DS_ACCELERATOR"] = "cpu"
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # an extension that it would compile
    lightnings = strategies.deepspeed
    lightnings.CUDAAccelerator, lightnings._validate_device_index_selection = object, lambda _: None
    lightnings.DeepSpeedStrategy.root_device = torch.device("cpu", 0)
    zero = {"stage": int(kind[-1]), "allgather_bucket_size": 512, "reduce_bucket_size": 512}
    zero["stage3_param_persistence_threshold"] = 10  # the biases stay gathered, and the weights do not
    return "DeepSpeed", {"config": {"zero_optimization": zero, "zero_allow_untested_optimizer": True}}


_ALLOW = {"fsdp1": _fsdp1, "fsdp2": _mesh, "tensor": _mesh, "zero": _zero}
