"""Faults of training that a generic message would get wrong, on real ranks."""

import pytest
import torch
from lightning.pytorch.callbacks import BackboneFinetuning

from lightning_ddp_guard import GuardedDDP, ValSyncCheck
from tests import sharded
from tests.harness import run_ranks, trainer
from tests.models import Scripted, loader, marked_line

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
