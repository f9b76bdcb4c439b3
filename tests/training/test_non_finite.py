"""A non-finite step never reaches the weights, and a script that deals with one itself keeps stock's weights."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_ddp_guard import GuardedDDP, TrainSyncCheck
from lightning_ddp_guard.compat.torch import gradients
from lightning_ddp_guard.compat.torch.weights import Sampler, are_equal, first_unsound
from tests import sharded
from tests.harness import run_ranks, trainer
from tests.training.jobs import fit


def screen(optimizer):
    found = gradients.Gradients(optimizer)
    found.zero_unless(are_finite := found.are_finite(torch.device("cpu")))
    return are_finite


@pytest.mark.parametrize("seed", range(20))
def test_finite_gradients_keep_their_bits_and_one_bad_element_zeroes_them_all(seed):
    rng = random.Random(seed)
    dtypes = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]
    values = [(torch.rand(rng.randint(1, 9), 3) * 6e4).to(dtype).T for dtype in rng.choices(dtypes, k=4)]
    values += [torch.ones(2, 2).to_sparse(), torch.ones(0)]
    parameters = [nn.Parameter(value.to_dense().clone()) for value in values]
    optimizer = torch.optim.SGD([*parameters, nn.Parameter(torch.ones(1))])
    for parameter, value in zip(parameters, values, strict=True):
        parameter.grad = value.clone()
    assert screen(optimizer)
    assert all(torch.equal(p.grad.to_dense(), value.to_dense()) for p, value in zip(parameters, values, strict=True))

    spoilt = rng.choice(parameters[:5]).grad
    (spoilt._values() if spoilt.is_sparse else spoilt)[-1] = rng.choice([math.nan, math.inf, -math.inf])
    assert not screen(optimizer)
    assert not any(parameter.grad.to_dense().any() for parameter in parameters)


class Model(LightningModule):
    """`faults` says for a batch what goes wrong in it, on rank 1 unless it is `data` or `all data`."""

    def __init__(self, faults, optimizer=torch.optim.SGD, mends=False, manual=False, norm=False, **options):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4) if norm else nn.Tanh(), nn.Linear(4, 1))
        self.faults, self.mends, self.automatic_optimization = faults, mends, not manual
        self.kind, self.options = optimizer, options or {"momentum": 0.5}

    def training_step(self, batch, index):
        fault = self.faults.get(index)
        if fault == "all data" or (fault, self.global_rank) == ("data", 0):
            batch = batch * math.nan
        output = self.net(batch)
        loss = (output - batch.sin()).square().mean()
        if fault == "gradient" and self.global_rank == 1:
            loss = loss + (output * 0).sqrt().sum()
        loss = loss * {"loss": math.nan if self.global_rank == 1 else 1, "zero": 0}.get(fault, 1)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        return None if fault == "no step" else self.optimizers().step()

    def optimizer_step(self, epoch, index, optimizer, closure):
        if self.faults.get(index) == "no step":
            closure()
        else:
            optimizer.step(closure)

    def on_before_optimizer_step(self, optimizer):
        for parameter in self.parameters() if self.mends else ():
            parameter.grad.nan_to_num_(0.25)

    def on_train_batch_end(self, *_):
        assert all(parameter.grad is not None for parameter in self.parameters())

    def configure_optimizers(self):
        return self.kind(self.parameters(), lr=0.05, weight_decay=0.1, **self.options)

    def weights(self):
        return [parameter.tolist() for parameter in self.parameters()]


def batches(count):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    return DataLoader(torch.arange(4.0 * count).view(-1, 1)[dist.get_rank() :: 2] / 16, 2)


def against_stock(faults, stock_faults, model, options):
    """Whether the weights are those that stock gets from `stock_faults`, to the bit, and what the guard said."""
    ours, stocks = Model(faults, **model), Model(stock_faults, **model)
    run, said = fit(ours, batches(6), **options())
    trainer(strategy=DDPStrategy(), use_distributed_sampler=False, **options()).fit(stocks, batches(6))
    assert "found_inf" not in vars(run.optimizers[0])
    return ours.weights() == stocks.weights(), said


def with_scaler():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0))]}


FUSED = {"optimizer": torch.optim.AdamW, "fused": True}
LOSS = "[ddp-guard:non-finite-loss] The loss of rank 1 was nan in batch 2 of epoch 0."
GRADIENT = "[ddp-guard:non-finite-loss] The gradients after batch {} of epoch 0 were not finite"
SKIPPED = "Repaired. Every rank left out that optimizer step."
SCRIPTS = {
    "loss": (({2: "loss"}, {2: "no step"}, {}, lambda: {"gradient_clip_val": 1}), [LOSS, SKIPPED]),
    "accumulated": (({2: "loss"}, {3: "no step"}, {}, lambda: {"accumulate_grad_batches": 2}), [LOSS, SKIPPED]),
    "gradient": (({2: "gradient"}, {2: "zero"}, {}, dict), [GRADIENT.format(2), "Repaired."]),
    "last gradient": (({5: "gradient"}, {5: "zero"}, {}, dict), [GRADIENT.format(5)]),
    "fused": (({2: "gradient"}, {2: "no step"}, FUSED, dict), [GRADIENT.format(2)]),
    "fused loss": (({2: "loss"}, {2: "no step"}, FUSED, dict), [LOSS, SKIPPED]),
    "fused and manual": (({2: "gradient"}, {2: "no step"}, FUSED | {"manual": True}, dict), [GRADIENT.format(2)]),
    "fused SGD's first": (({0: "gradient"}, {0: "zero"}, {"fused": True, "momentum": 0.5}, dict), [GRADIENT.format(0)]),
    "manual": (({2: "loss"}, {2: "zero"}, {"manual": True}, dict), [LOSS, "Repaired. Every rank zeroed"]),
    "mended loss": (({2: "loss"}, {2: "loss"}, {"mends": True}, dict), [LOSS, "Not certain."]),
    "scaled loss": (({2: "loss"}, {2: "loss"}, {}, with_scaler), [LOSS, "Not certain. The gradient scaler"]),
    "mended gradient": (({2: "gradient"}, {2: "gradient"}, {"mends": True}, dict), []),
    "scaled gradient": (({2: "gradient"}, {2: "gradient"}, {}, with_scaler), []),
    "healthy and fused": (({}, {}, FUSED, dict), []),
}


def all_scripts():
    return {name: against_stock(*script) for name, (script, _) in SCRIPTS.items()}


def test_the_weights_are_those_of_a_run_without_the_step_or_else_stocks():
    first, second = run_ranks(all_scripts).values
    for name, (_, phrases) in SCRIPTS.items():
        (is_same, said), (is_same_too, _) = first[name], second[name]
        assert (is_same, is_same_too) == (True, True), name
        assert all(phrase in said for phrase in phrases) if phrases else said == "", (name, said)


def spoilt_statistics():
    results = []
    for fault in ("data", "all data"):
        model = Model({2: fault}, norm=True)
        said = fit(model, batches(4))[1]
        results.append((first_unsound(model.state_dict()), said))
    return results


def test_running_statistics_come_from_a_sound_rank_and_are_named_if_there_is_none():
    (unsound, said), (_, said_of_all) = run_ranks(spoilt_statistics).values[0]
    assert (unsound, SKIPPED in said) == (None, True)
    assert "Not repaired. 'net.1.running_mean' is no longer finite." in said_of_all


def nine_and_then_ten(fault):
    faults = dict.fromkeys([*range(1, 10), *range(11, 40)], fault)
    fit(Model(faults), batches(40), TrainSyncCheck(ignore="non-finite-loss"), strategy=GuardedDDP(rescue=True))


@pytest.mark.parametrize(
    ("fault", "culprits", "steps"), [("loss", [1], 21), pytest.param("gradient", [0, 1], 22, marks=pytest.mark.slow)]
)
def test_ten_in_a_row_stop_the_job_with_a_sound_rescue(fault, culprits, steps, tmp_path):
    outcome = run_ranks(nine_and_then_ten, fault, folder=tmp_path)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("finding", culprits), outcome.output
    assert "10 optimizer steps in a row" in outcome.incident["summary"]
    rescue = torch.load(next(tmp_path.glob("reports/*/rescue.ckpt")))
    assert (rescue["global_step"], first_unsound(rescue["state_dict"])) == (steps, None)


def strictly(fault, manual):
    fit(Model({2: fault}, manual=manual), batches(6), TrainSyncCheck(strict=True), strategy=GuardedDDP(rescue=True))


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "manual", "steps"), [("gradient", False, 4), ("loss", True, 3)])
def test_a_strict_job_that_hears_of_it_after_the_step_is_rescued(fault, manual, steps, tmp_path):
    outcome = run_ranks(strictly, fault, manual, folder=tmp_path)
    assert "[ddp-guard:non-finite-loss]" in outcome.incident["summary"], outcome.output
    rescue = torch.load(next(tmp_path.glob("reports/*/rescue.ckpt")))
    assert (rescue["global_step"], first_unsound(rescue["state_dict"])) == (steps, None)


class Sharded(sharded.Blocks):
    """Batch 1 has a non-finite loss. In batch 3, only rank 1's shard of one gradient is not finite."""

    def on_train_start(self):
        self.moved = []

    def on_train_batch_start(self, batch, index):
        self.index, self.before = index, Sampler(self.parameters()).take()

    def training_step(self, batch, index):
        return super().training_step(batch, index) * (math.nan if (index, self.global_rank) == (1, 1) else 1)

    def on_before_optimizer_step(self, optimizer):
        if (self.index, self.global_rank) == (3, 1) and (gradient := next(self.parameters()).grad) is not None:
            getattr(gradient, "_local_tensor", gradient).fill_(math.nan)

    def on_train_batch_end(self, *_):
        self.moved.append(not are_equal(self.before, Sampler(self.parameters()).take()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def on_shards(kind):
    model, precision = Sharded(), "bf16-true" if kind == "zero2" else None
    loader = DataLoader(torch.arange(20.0) / 20, 2)
    said = fit(model, loader, strategy=sharded.strategy(kind), use_distributed_sampler=True, precision=precision)[1]
    return model.moved, first_unsound(dict(model.named_parameters())), said


@sharded.kinds
def test_every_shard_leaves_out_the_step(kind):
    results = sharded.on_ranks(on_shards, kind).values
    for moved, unsound, _ in results:
        assert (moved[:3], moved[4], unsound) == ([True, False, True], True, None)
        assert kind.startswith("zero") or not moved[3]  # ZeRO does not show a script its gradients
    assert SKIPPED in results[0][2]
