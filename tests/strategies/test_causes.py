"""Faults of training that a generic message would get wrong, on real ranks."""

import contextlib
import sys

import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning
from torch.utils.checkpoint import checkpoint

from lightning_ddp_guard import GuardedDDP, ValSyncCheck
from tests import sharded
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader, marked_line
from tests.strategies.test_nccl_timing import shorten

slow = pytest.mark.slow


class TwoHeads(Scripted):
    def __init__(self, unused_in):
        super().__init__()
        self.heads, self.unused_in = torch.nn.ModuleList([torch.nn.Linear(1, 300), torch.nn.Linear(1, 300)]), unused_in

    def training_step(self, batch, index):
        heads = self.heads[1:] if (self.global_rank, index) == (1, self.unused_in) else self.heads
        return sum(head(self.net(batch[:, None])).mean() for head in heads)


def leaves_a_head_out(batch, options):
    trainer(strategy=GuardedDDP(**options), callbacks=[ValSyncCheck()]).fit(TwoHeads(batch), loader(9))


@pytest.mark.parametrize(
    ("batch", "options", "nodes"),
    [
        (1, {}, 1),
        pytest.param(2, {}, 1, marks=slow, id="in the last batch"),
        pytest.param(2, {"bucket_cap_mb": 0.001}, 1, marks=slow, id="in a later bucket"),
        pytest.param(1, {}, 3, marks=slow, id="on another node"),
    ],
)
def test_a_parameter_with_no_gradient_on_one_rank_is_named(batch, options, nodes):
    outcome = run_ranks(leaves_a_head_out, batch, options, ranks=3, nodes=nodes)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("mismatch", [1]), outcome.output
    assert "heads.0.weight, heads.0.bias got no gradient on rank 1" in outcome.incident["summary"]
    assert "find_unused_parameters=True" in outcome.incident["advice"]


@slow
def test_the_advice_on_unused_parameters_works():
    assert run_ranks(leaves_a_head_out, 1, {"find_unused_parameters": True}, ranks=3).values == [None] * 3


def resumes(paths, kind=None):
    """Checkpoints "1" and "2" are of those epochs, and "copy" is "2" under another name."""

    def make(**options):
        options |= {"strategy": sharded.strategy(kind)} if kind else {}
        return trainer(**options), sharded.Blocks() if kind else Scripted()

    for name, epochs in (("1", 1), ("2", 2), ("copy", 2)):
        run, model = make(max_epochs=epochs)
        run.fit(model, loader(6))
        run.save_checkpoint(name)
    run, model = make(max_epochs=3)
    run.fit(model, loader(6), ckpt_path=paths[run.global_rank])
    return run.global_step


@pytest.mark.parametrize(
    ("paths", "kind", "nodes", "summary"),
    [
        (["2", "1", "2"], None, 1, "the ranks resumed from different checkpoints"),
        pytest.param([None, "1", None], None, 3, "only rank 1 resumed from a checkpoint", marks=slow),
        pytest.param([None, "1", None], "fsdp2", 1, "only rank 1 resumed from a checkpoint", marks=slow),
    ],
)
def test_ranks_that_resume_differently_are_stopped_before_the_first_step(paths, kind, nodes, summary):
    outcome = run_ranks(resumes, paths, kind, ranks=3, nodes=nodes)
    incident = outcome.incident
    assert (incident["summary"], incident["culprits"], incident["stage"]) == (summary, [1], "startup"), outcome.output
    assert {state["backwards"] for state in incident["ranks"]} == {0}


@slow
def test_copies_of_one_checkpoint_are_the_same_checkpoint():
    assert run_ranks(resumes, ["2", "copy"]).values == [9, 9]


class Manual(Scripted):
    def __init__(self, plain_on):
        super().__init__()
        self.automatic_optimization, self.plain_on = False, plain_on

    def training_step(self, batch, index):
        loss, optimizer = super().training_step(batch, index), self.optimizers()
        optimizer.zero_grad()
        if self.global_rank in self.plain_on:
            loss.backward()  # here
        else:
            self.manual_backward(loss)
        optimizer.step()


def findings_of(model, *callbacks):
    check = ValSyncCheck()
    trainer(callbacks=[*callbacks, check], max_epochs=2).fit(model, loader(8))
    return check.report["findings"]


def drifts():
    tuned = Scripted(optimizer=lambda _, lr: torch.optim.SGD(tuned.net[2].parameters(), lr=lr))
    tuned.backbone = tuned.net[0]
    tuned.configure_optimizers = lambda: tuned.optimizer(None, 0.05)
    return findings_of(Manual([])), findings_of(Manual([0, 1])), findings_of(tuned, BackboneFinetuning(1))


def test_replicas_that_drift_are_told_why():
    healthy, plain, unfrozen = run_ranks(drifts).values[0]
    assert healthy == []
    assert "manual_backward" in plain[0]["fix"]
    assert plain[0]["location"]["line"] == marked_line(Manual.training_step)
    assert "'net.0.weight' differs" in unfrozen[0]["summary"]
    assert "unfrozen after DDP" in unfrozen[0]["fix"]


def plain_on_rank_1():
    findings_of(Manual([1]))


@slow
def test_a_plain_backward_on_one_rank_is_not_called_a_skipped_one():
    incident = run_ranks(plain_on_rank_1).incident
    assert incident["culprits"] == [1]
    assert f"backward() at test_causes.py:{marked_line(Manual.training_step)}" in incident["summary"]


def fails():
    def step(module, batch, index):
        if (module.global_rank, index) == (1, 1):
            raise RuntimeError("the step failed\nCUDA error: device-side assert triggered")

    trainer().fit(Scripted(training_step=step), loader())


def test_an_exception_is_looked_up_in_the_table_of_failures():
    incident = run_ranks(fails).incident
    assert incident["ranks"][1]["failure"] == "device-assert"
    assert "CUDA_LAUNCH_BLOCKING=1" in incident["advice"]


def run_out_of_memory(gradient):
    raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


class Catches(Scripted):
    """The backward of batch 2 fails halfway on `ranks`, and `catcher` names who catches that."""

    def __init__(self, ranks, catcher):
        super().__init__()
        self.ranks, self.catcher, self.automatic_optimization = ranks, catcher, catcher != "step"

    def training_step(self, batch, index):
        hidden = self.net[0](batch[:, None])
        if index == 2 and self.global_rank in self.ranks:
            hidden.register_hook(run_out_of_memory)
        loss = self.net[1:](hidden).mean()
        if self.automatic_optimization:
            return loss
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            self.manual_backward(loss)
        return self.optimizers().step()

    def backward(self, loss):
        with contextlib.suppress(*[torch.cuda.OutOfMemoryError] * (self.catcher == "backward")):
            loss.backward()


def to_the_end(job, *args):
    """As Python does for an error that nobody catches."""
    try:
        return job(*args)
    except Exception as error:
        sys.last_value = error
        raise


def catches(ranks, catcher, accumulated=1):
    shorten(exit=1)
    run = trainer(accumulate_grad_batches=accumulated)
    run.fit(Catches(ranks, catcher), loader())
    return run.global_step


@slow
@pytest.mark.parametrize(
    ("ranks", "catcher", "kind", "words"),
    [
        ([1], "backward", "mismatch", "the backward of rank 1 was cut short by OutOfMemoryError, which was caught"),
        ([1], "step", "mismatch", "the backward of rank 1 was cut short"),
        ([0, 1], "backward", "rank_failed", "A backward was cut short by OutOfMemoryError"),
        ([1], "nobody", "rank_failed", "OutOfMemoryError: CUDA out of memory"),
    ],
)
def test_an_error_that_is_caught_in_backward_is_no_unused_parameter(ranks, catcher, kind, words):
    incident = run_ranks(to_the_end, catches, ranks, catcher).incident
    assert (incident["kind"], incident["culprits"]) == (kind, ranks)
    assert words in incident["summary"] + incident["advice"]
    assert "find_unused_parameters" not in incident["advice"]


@slow
def test_a_backward_that_only_accumulates_may_be_cut_short():
    assert run_ranks(catches, [1], "backward", 2).values == [3, 3]


class Downloads(Scripted):
    def prepare_data(self):
        torch.distributed.barrier()  # here


def downloads():
    trainer().fit(Downloads(), loader())


@slow
def test_a_barrier_in_prepare_data_is_a_mismatch_unless_every_rank_runs_that_hook():
    incident = run_ranks(downloads).incident
    assert (incident["kind"], incident["culprits"]) == ("mismatch", [0])
    assert incident["location"]["line"] == marked_line(Downloads.prepare_data)
    assert run_ranks(downloads, nodes=2).values == [None, None]


class Reentrant(Scripted):
    def training_step(self, batch, index):
        hidden = self.net[0](batch[:, None])
        return sum(checkpoint(self.net[2], hidden, use_reentrant=True).mean() for _ in range(2))


def reentrant():
    trainer().fit(Reentrant(), loader())


def samples_from_a_hook():
    model = sharded.Blocks()
    model.on_train_end = lambda: model.blocks[0][0].module(torch.ones(2, 4))
    trainer(strategy=sharded.strategy("fsdp1")).fit(model, loader(4))


@pytest.mark.parametrize(
    ("job", "fix"),
    [(reentrant, "use_reentrant=False"), pytest.param(samples_from_a_hook, "summon_full_params", marks=slow)],
)
def test_a_known_error_that_ends_every_rank_is_explained_once(job, fix):
    outcome = run_ranks(to_the_end, job)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("rank_failed", [0, 1]), outcome.output
    assert (outcome.output.count(fix), outcome.errors) == (1, {0: "RuntimeError", 1: "RuntimeError"})


def goes_on_and_fails_otherwise():
    with contextlib.suppress(RuntimeError):
        reentrant()
    raise KeyError


@slow
def test_one_that_was_caught_is_not():
    outcome = run_ranks(to_the_end, goes_on_and_fails_otherwise)
    assert (outcome.incident, outcome.errors) == (None, {0: "KeyError", 1: "KeyError"})
