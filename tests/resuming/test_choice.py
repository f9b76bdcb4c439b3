"""Which checkpoint is taken, and what makes two runs the same job."""

import argparse
import contextlib
import dataclasses
import functools
import random
from types import SimpleNamespace

import pytest
import torch
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.resuming import files, job
from lightning_ddp_guard.resuming.choice import choose, prefers_lightnings, why_afresh
from lightning_ddp_guard.resuming.files import Condition, Contents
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
    assert files.condition_of(entry) is files.contents_of(str(path), "mine").condition is Condition.ABSENT
    ours = {"job": "mine", "token": f"{files.TOKEN_PREFIX}2", "is_sound": False}
    torch.save({"global_step": 70000, "hyper_parameters": {"job": "theirs"}, "ddp_guard": ours}, path)
    assert files.condition_of(entry) is Condition.ABSENT
    assert files.contents_of(str(path), "mine") == Contents(Condition.SOUND, 70000, True, True, has_nan=True)
    torch.save({"global_step": 3, "hyper_parameters": {"job": "theirs"}}, path)
    assert files.contents_of(str(path), "mine") == Contents(Condition.SOUND, 3)
    torch.save({"token": entry.token, "weights": torch.zeros(999)}, path)
    assert files.condition_of(entry) is Condition.SOUND
    whole = path.read_bytes()
    for length in (0, 10, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert files.condition_of(entry) is files.contents_of(str(path), "mine").condition is Condition.DAMAGED
    path.write_text("a format of the user's own")
    assert files.contents_of(str(path), "mine") == Contents(Condition.SOUND)


def test_a_folder_is_damaged_from_the_start_of_its_rewriting_to_the_end(tmp_path):
    torch.save({}, tmp_path / "layer_0_expert_0_model_states.pt")
    torch.save({"token": f"{files.TOKEN_PREFIX}1"}, tmp_path / "mp_rank_00_model_states.pt")
    entry = ListedCheckpoint(str(tmp_path), f"{files.TOKEN_PREFIX}1", (1, 0, 0, 0), files.sizes_in(str(tmp_path)))
    with files.marked_unfinished(str(tmp_path)):
        assert files.condition_of(entry) is files.contents_of(str(tmp_path), "mine").condition is Condition.DAMAGED
    assert files.condition_of(entry) is Condition.SOUND


@pytest.mark.parametrize("method", ["info", "_open", "seek"])
@pytest.mark.parametrize("failures", [2, 3])
def test_a_read_that_fails_is_made_again_and_never_passes_for_a_missing_file(method, failures, tmp_path, monkeypatch):
    torch.save({"token": "t", "weights": torch.zeros(9)}, path := tmp_path / "a.ckpt")
    owner = LocalFileOpener if method == "seek" else LocalFileSystem
    stock, left = getattr(owner, method), [ConnectionError("503")] * failures

    def flaky(*args, **kwargs):
        if left:
            raise left.pop()
        return stock(*args, **kwargs)

    monkeypatch.setattr(owner, method, flaky)
    monkeypatch.setattr("lightning_ddp_guard.resuming.index.TIMING", dataclasses.replace(TIMING, read_again=0))
    with pytest.raises(OSError, match="503") if failures == 3 else contextlib.nullcontext():
        assert files.condition_of(ListedCheckpoint(str(path), "t", ())) is Condition.SOUND


@pytest.mark.parametrize(
    ("lightnings", "own_step", "is_taken"),
    [
        (Contents(Condition.SOUND, 5), None, True),
        (Contents(Condition.SOUND, 5), 4, True),
        (Contents(Condition.SOUND, 5), 5, False),
        (Contents(Condition.SOUND), 99, True),
        (Contents(Condition.SOUND, 5, has_nan=True), 4, False),
        (Contents(Condition.SOUND, 5, has_nan=True), None, True),
        (Contents(Condition.DAMAGED), None, False),
    ],
)
def test_lightnings_choice_stands_unless_the_index_has_one_as_good(lightnings, own_step, is_taken):
    assert prefers_lightnings(lightnings, own_step and ListedCheckpoint("", "", (own_step,))) is is_taken


def test_a_damaged_entry_is_reported_and_a_finished_run_removes_only_its_own_files(tmp_path):
    index, mine = CheckpointIndex(str(tmp_path / "[reports]"), "job"), IndexEntry("run", {"a": "b"}, attempt="aa")
    index.write_entry(0, mine)
    index.write("aa.ckpt/shard", b"")
    index.write("aab-0.json", b"{")
    entries, failure = index.entries()
    assert entries == [mine] and "aab-0.json is damaged" in failure
    assert CheckpointIndex(index.report_dir, "other").entries_of_other_jobs() == [mine]
    assert not index.remove(["aa"], 60)
    assert [path.name for path in tmp_path.rglob("*.*")] == ["aab-0.json"]
    assert index.remove(["aab"], 60)
    assert list(tmp_path.iterdir()) == []


def test_a_server_that_could_not_be_listed_is_not_asked_again_for_each_file(tmp_path, monkeypatch):
    asked = []

    def refuse(files, path, **_):
        asked.append(path)
        raise OSError("the server is down")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lightning_ddp_guard.resuming.index.TIMING", dataclasses.replace(TIMING, read_again=0))
    monkeypatch.setattr(MemoryFileSystem, "ls", refuse)
    monkeypatch.setattr(MemoryFileSystem, "cat_file", refuse)
    index = CheckpointIndex("memory://reports", "job")
    CheckpointIndex("ddp_guard", "job").write("aa.rows", b"kept here")
    assert "the server is down" in index.entries()[1]
    assert index.read("aa.rows") == b"kept here"
    with pytest.raises(OSError, match="the server is down"):
        index.read("aa.lease")
    assert asked == ["/reports/resume/job"] * 3


def traits(model, earlier_fits=0, **arguments):
    defaults = {"accumulate_grad_batches": 1, "gradient_clip_val": None, "precision": "32", "limit_train_batches": 1.0}
    run = SimpleNamespace(lightning_module=model, datamodule=None, default_root_dir=".", **defaults | arguments)
    return job.describe(run, earlier_fits)[0]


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
    assert why_afresh(IndexEntry("run", first), [], (), lambda: [other]).endswith("differs in the model's lr")
    monkeypatch.setattr("sys.argv", ["train.py", "--token=secret"])
    assert first != traits(Net())
    assert "secret" not in str(traits(Net()))
    monkeypatch.setenv("DDP_GUARD_JOB", "mine")
    assert traits(Net()) == traits(Net(lr=1))
