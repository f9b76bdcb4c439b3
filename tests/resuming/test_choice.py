"""Which checkpoint is taken, and what makes two runs the same job."""

import argparse
import functools
import random
from types import SimpleNamespace

import pytest
import torch

from lightning_ddp_guard.resuming import files, job
from lightning_ddp_guard.resuming.choice import choose, why_afresh
from lightning_ddp_guard.resuming.files import Condition
from lightning_ddp_guard.resuming.index import CheckpointIndex, IndexEntry, ListedCheckpoint
from tests.resuming.jobs import Net


@pytest.mark.parametrize("seed", range(30))
def test_the_furthest_checkpoint_that_every_node_has_whole_is_taken(seed):
    rng = random.Random(seed)
    entries = [ListedCheckpoint(f"{step}.ckpt", "token", (step, 0, 0, 0)) for step in rng.sample(range(99), 6)]
    seen = {entry.path: {node: rng.choice([*Condition, Condition.SOUND]) for node in (0, 8)} for entry in entries}
    choice = choose(
        [IndexEntry("a", {}, entries[:3]), IndexEntry("b", {}, entries[2:])], lambda entry: seen[entry.path]
    )

    sound = [entry for entry in entries if set(seen[entry.path].values()) == {Condition.SOUND}]
    assert choice.entry == max(sound, key=lambda entry: entry.progress, default=None)
    further = [each for each in entries if choice.entry is None or each.progress > choice.entry.progress]
    worth_telling = {each.path for each in further if set(seen[each.path].values()) != {Condition.ABSENT}}
    assert {warning.split()[0].rstrip(",") for warning in choice.warnings} == worth_telling
    assert choice.is_split == any(Condition.SOUND in seen[each.path].values() for each in further)


def test_a_file_is_sound_only_if_it_is_whole_and_holds_the_token(tmp_path):
    path = tmp_path / "[a] b.ckpt"
    entry = ListedCheckpoint(str(path), f"{files.TOKEN_PREFIX}1", (1, 0, 0, 0))
    assert files.condition_of(entry) is Condition.ABSENT
    torch.save({"token": f"{files.TOKEN_PREFIX}2"}, path)
    assert (files.condition_of(entry), files.is_unclaimed(str(path))) == (Condition.ABSENT, False)
    torch.save({}, path)
    assert files.is_unclaimed(str(path))
    torch.save({"token": entry.token, "weights": torch.zeros(999)}, path)
    assert files.condition_of(entry) is Condition.SOUND
    whole = path.read_bytes()
    for length in (0, 10, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert (files.condition_of(entry), files.is_unclaimed(str(path))) == (Condition.DAMAGED, False)


def test_a_damaged_page_costs_only_itself_and_a_finished_job_leaves_nothing(tmp_path):
    index, attempt = CheckpointIndex(str(tmp_path / "[reports]"), "job"), IndexEntry("run", {"a": "b"})
    index.write_entry("good", attempt)
    (tmp_path / "[reports]/resume/job/bad.json").write_text("{")
    assert index.entries() == index.entries("*") == ([attempt], "")
    index.remove()
    assert list(tmp_path.iterdir()) == []


def traits(model, earlier_fits=0, **arguments):
    defaults = {"accumulate_grad_batches": 1, "gradient_clip_val": None, "precision": "32", "limit_train_batches": 1.0}
    return job.describe(SimpleNamespace(lightning_module=model, datamodule=None, **defaults | arguments), earlier_fits)


class Configured(Net):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()


def test_a_job_is_the_same_whatever_its_objects_addresses_and_differs_by_any_argument(monkeypatch):
    def config(rate):
        return argparse.Namespace(optimizer=functools.partial(torch.optim.SGD, lr=rate), tokenizer=object())

    first = traits(Net())
    assert first == traits(Net())
    assert traits(Configured(config(1))) == traits(Configured(config(1))) != traits(Configured(config(2)))
    assert first not in (traits(Net(), 1), traits(Net(), precision="16-mixed"))
    other = IndexEntry("run", traits(Net(lr=1)), [ListedCheckpoint("", "", ())])
    assert why_afresh(first, [], [other]).endswith("differs in the model's lr")
    monkeypatch.setattr("sys.argv", ["train.py", "--token=secret"])
    assert first != traits(Net())
    assert "secret" not in str(traits(Net()))
    monkeypatch.setenv("DDP_GUARD_JOB", "mine")
    assert traits(Net()) == traits(Net(lr=1))
