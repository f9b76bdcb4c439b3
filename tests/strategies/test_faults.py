"""Each kind of fault, on real ranks: who is blamed, for what, and where."""

import ctypes
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from lightning_ddp_guard import GuardedDDP, GuardError, stage
from tests.harness import run_ranks, trainer
from tests.models import Scripted, Shards, loader, marked_line


def run(call, hook, action, options=None):
    model, run_ = Scripted(**{hook: action}), trainer(num_sanity_val_steps=0, **options or {})
    model.mean = MeanMetric()
    getattr(run_, call)(model, *[loader()] * (2 if call == "fit" else 1))


def wider_gather(module, batch, index):
    module.all_gather(torch.zeros(3 if module.global_rank == 1 else 2))  # here


def other_dtype(module, batch, index):
    dist.all_reduce(torch.zeros(2, dtype=torch.int32 if module.global_rank == 1 else torch.float32))  # here


def other_root(module, batch, index):
    dist.broadcast(batch, src=int(module.global_rank == 1))  # here


def other_reduction(module, batch, index):
    dist.all_reduce(batch, dist.ReduceOp.MAX if module.global_rank == 1 else dist.ReduceOp.SUM)  # here


def other_name(module, batch, index):
    module.log("b" if module.global_rank == 1 else "a", 1.0, on_step=True, sync_dist=True)  # here


def extra_call(module, batch, index):
    if module.global_rank == 1 and index == 1:
        dist.all_gather_object([None] * 3, "text")  # here


def skipped_call(module, batch, index):
    if not (module.global_rank == 1 and index == 1):
        module.all_gather(batch)  # here


def lone_compute(module):
    if module.global_rank == 1:
        module.mean.compute()  # here


def lone_save(module):
    if module.global_rank == 1:
        module.trainer.save_checkpoint("one.ckpt")  # here


@pytest.mark.parametrize(
    ("call", "hook", "action", "stage_", "words"),
    [
        ("validate", "validation_step", wider_gather, "validation", ["shape (3,)", "shape (2,)", "gather_all()"]),
        ("test", "test_step", other_dtype, "test", ["int32", "float32"]),
        ("predict", "predict_step", other_root, "predict", ["root 1", "root 0"]),
        ("validate", "validation_step", other_reduction, "validation", ["MAX", "SUM"]),
        ("validate", "validation_step", other_name, "validation", ["'a'", "'b'", "ValSyncCheck()"]),
        ("validate", "validation_step", skipped_call, "validation", ["skipped", "batch 1"]),
        ("fit", "validation_step", extra_call, "validation", ["that the other ranks did not"]),
        ("fit", "on_validation_epoch_end", lone_compute, "validation", ["self.mean.compute()", "on all ranks"]),
        ("fit", "on_train_epoch_start", lone_save, "checkpoint", ["save_checkpoint() ends in a barrier"]),
        ("fit", "training_step", wider_gather, "train", ["shape (3,)"]),
        ("fit", "training_step", other_name, "train", ["'a'", "'b'", "TrainSyncCheck()"]),
        ("fit", "training_step", extra_call, "train", ["gradients"]),
    ],
)
def test_a_mismatch_names_the_odd_rank_and_its_line(call, hook, action, stage_, words):
    outcome = run_ranks(run, call, hook, action, ranks=3)

    incident = outcome.incident
    assert (incident["kind"], incident["culprits"], incident["stage"]) == ("mismatch", [1], stage_), outcome.output
    assert incident["location"] == {"file": __file__, "line": marked_line(action)}
    assert outcome.output.count(f"ddp-guard: {incident['summary']}") == 1
    assert [word for word in words if word not in " ".join(outcome.output.split())] == []
    assert 0 not in outcome.codes


def test_an_even_split_blames_both_sides():
    outcome = run_ranks(run, "validate", "validation_step", wider_gather)
    assert outcome.incident["culprits"] == [0, 1]
    assert outcome.errors == {0: "GuardError", 1: "GuardError"}
    for state in outcome.incident["ranks"]:
        assert marked_line(wider_gather) in [frame["line"] for frame in state["stack"] if frame["user"]]


def uneven(call):
    model = Scripted(validation_step=lambda module, batch, _: module.all_gather(batch))
    getattr(trainer(limit_val_batches=0 if call == "fit" else None), call)(model, DataLoader(Shards(4, 2, 4)))


@pytest.mark.parametrize(("call", "stage_"), [("validate", "validation"), ("fit", "train")])
@pytest.mark.parametrize("nodes", [1, 3])
def test_a_rank_that_ran_out_of_batches(call, stage_, nodes):
    outcome = run_ranks(uneven, call, ranks=3, nodes=nodes)
    incident = outcome.incident
    assert (incident["kind"], incident["culprits"], incident["stage"]) == ("mismatch", [1], stage_), outcome.output
    assert "rank 1 ran out of" in incident["summary"]
    assert "after 2" in incident["summary"]
    assert outcome.output.count(f"ddp-guard: {incident['summary']}") in (
        [nodes] if call == "validate" else range(1, nodes + 1)
    )


def stop_alone(module):
    module.trainer.should_stop = module.global_rank == 0


def test_a_rank_that_left_early_does_not_exit_zero():
    outcome = run_ranks(run, "fit", "on_validation_end", stop_alone, {"max_epochs": 2})
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("mismatch", [0])
    assert "should_stop" in outcome.incident["advice"]
    assert outcome.codes == [1, 1]


def raises(module, batch, index):
    if module.global_rank == 2 and index == 1:
        raise ValueError("corrupt \x1b[2Jsample\nsecond line")  # here


@pytest.mark.parametrize(("call", "hook", "nodes"), [("validate", "validation_step", 1), ("fit", "training_step", 3)])
def test_a_rank_that_raised_keeps_its_error_and_the_others_repeat_it(call, hook, nodes):
    outcome = run_ranks(run, call, hook, raises, ranks=3, nodes=nodes)

    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("rank_failed", [2])
    assert outcome.incident["location"]["line"] == marked_line(raises)
    assert outcome.errors == {0: "GuardError", 1: "GuardError", 2: "ValueError"}
    assert "rank 2 raised ValueError: corrupt" in outcome.outputs[1]
    assert "gloo/transport" not in outcome.output
    assert "\x1b" not in outcome.outputs[0] + outcome.outputs[1]


def killed(module, batch, index):
    if module.global_rank == int(os.environ["VICTIM"]) and index == 2:
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("victim", "nodes"), [(0, 1), (3, 1), (0, 2), (3, 2), (0, 4), pytest.param(3, 4, marks=pytest.mark.slow)]
)
def test_a_killed_rank(victim, nodes):
    outcome = run_ranks(run, "validate", "validation_step", killed, ranks=4, nodes=nodes, env={"VICTIM": str(victim)})

    incident = outcome.incident
    assert (incident["kind"], incident["culprits"], incident["stage"]) == ("rank_lost", [victim], "validation")
    assert outcome.errors == {rank: "GuardError" for rank in range(4) if rank != victim}, outcome.output
    if nodes == 1:
        assert incident["ranks"][victim]["batch"] == 2


def segfault(module, batch, index):
    if module.global_rank == 1:
        ctypes.string_at(0)  # here


def test_a_segfault_is_placed_on_its_line():
    outcome = run_ranks(run, "fit", "training_step", segfault)
    assert (outcome.incident["kind"], outcome.incident["culprits"]) == ("rank_lost", [1])
    assert "Segmentation fault" in outcome.incident["summary"]
    assert outcome.incident["location"]["line"] == marked_line(segfault)


def abort_in_backward(module, batch, index):
    if module.global_rank == 1 and index == 1:
        dist.all_reduce(torch.zeros(1000), async_op=True)  # here
    elif index == 1:
        time.sleep(0.3)


def test_the_journal_explains_a_gloo_abort_afterwards():
    """Rank 1's call meets the gradients of rank 0, which no Python code sees."""
    outcome = run_ranks(run, "fit", "training_step", abort_in_backward)
    assert outcome.incident["kind"] == "mismatch"
    assert outcome.incident["location"]["line"] == marked_line(abort_in_backward)
    assert -signal.SIGABRT in outcome.codes
    assert "The backend aborted rank" in outcome.incident["advice"]


def sleeps(module, *_):
    if module.global_rank == 0:
        time.sleep(600)  # here


def holds_the_gil(module, *_):
    if module.global_rank == 0:
        ctypes.PyDLL(None).sleep(600)  # here


def freezes(module, *_):
    if module.global_rank == 0:
        os.kill(os.getpid(), signal.SIGSTOP)  # here


def own_stage(module):
    if module.global_rank == 0:
        with stage("report", timeout="1s"):
            time.sleep(600)  # here


@pytest.mark.parametrize(
    ("hook", "action", "stage_"),
    [
        pytest.param("validation_step", sleeps, "validation", marks=pytest.mark.slow),
        pytest.param("on_before_backward", sleeps, "train", marks=pytest.mark.slow),
        pytest.param("on_save_checkpoint", sleeps, "checkpoint", marks=pytest.mark.slow),
        ("validation_step", holds_the_gil, "validation"),
        ("training_step", freezes, "train"),
        ("on_train_epoch_end", own_stage, "report"),
    ],
)
def test_a_stall_is_stopped_at_the_limit_of_the_stuck_ranks_stage(hook, action, stage_):
    limits = {} if stage_ == "report" else {"DDP_GUARD_STAGE_TIMEOUTS": f"{stage_}=2.5"}
    outcome = run_ranks(run, "fit", hook, action, {"enable_checkpointing": True}, env=limits)

    incident = outcome.incident
    assert (incident["kind"], incident["culprits"], incident["stage"]) == ("stall", [0], stage_), outcome.output
    assert incident["location"]["line"] == marked_line(action)
    assert "Stack of rank 0" in outcome.output
    assert outcome.errors[1] == "GuardError"


class StuckSamples:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(600 if index == 3 else 0)
        return torch.tensor(1.0)


def stuck_worker():
    trainer(strategy=GuardedDDP(stage_timeouts={"data": 2})).validate(
        Scripted(), DataLoader(StuckSamples(), num_workers=1)
    )


@pytest.mark.parametrize(("ranks", "culprit", "batch"), [(2, 1, 1), pytest.param(1, 0, 3, marks=pytest.mark.slow)])
def test_a_stuck_loader_is_stopped_with_its_worker_even_on_one_process(ranks, culprit, batch):
    incident = run_ranks(stuck_worker, ranks=ranks).incident
    assert (incident["kind"], incident["culprits"], incident["stage"]) == ("stall", [culprit], "data")
    assert f"batch {batch}" in incident["summary"]


def default_limit():
    trainer(strategy=GuardedDDP(timeout=2)).validate(Scripted(validation_step=sleeps), loader())


def test_an_unset_limit_is_the_strategys_timeout():
    assert run_ranks(default_limit).incident["culprits"] == [0]


def catches_the_incident():
    kinds = []
    for _ in range(2):
        try:
            run("validate", "validation_step", wider_gather)
        except GuardError as error:
            kinds.append(error.incident.kind)
    return kinds


def test_an_incident_is_latched():
    outcome = run_ranks(catches_the_incident)
    assert outcome.returned == {0: ["mismatch"] * 2, 1: ["mismatch"] * 2}
    assert len([name for name in outcome.reports if name.endswith("incident.json")]) == 1


@pytest.mark.parametrize(
    ("report_dir", "warning"),
    [("/dev/null/reports", "no report could be written"), ("nowhere://bucket/reports", "It stays in")],
)
def test_an_unusable_report_dir_costs_only_the_file(report_dir, warning, tmp_path):
    env = {"DDP_GUARD_REPORT_DIR": report_dir}
    outcome = run_ranks(run, "validate", "validation_step", wider_gather, env=env, folder=tmp_path)
    assert "[mismatch]" in outcome.output
    assert warning in outcome.output
    assert outcome.errors == {0: "GuardError", 1: "GuardError"}
    assert not (tmp_path / "nowhere:").exists()
