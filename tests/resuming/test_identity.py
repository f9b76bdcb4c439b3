"""Telling runs apart, with no ranks: by their data, by their lease, and by their launcher's word."""

import dataclasses
import os
import random
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from msgspec import structs
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

from lightning_ddp_guard._deadlines import TIMING
from lightning_ddp_guard.data.fingerprint import fingerprint, sources_of
from lightning_ddp_guard.records import decode, encode
from lightning_ddp_guard.resuming import finding, launches, lease
from lightning_ddp_guard.resuming.choice import differences
from lightning_ddp_guard.resuming.index import CheckpointIndex, IndexEntry
from lightning_ddp_guard.resuming.launches import IndexLocation, locate_index


def parts(dataset, **options):
    sources = sources_of(DataLoader(dataset, **options))
    return {path: part for name, source in sources.items() for path, part in fingerprint(source, name)}


class Files(Dataset):
    def __init__(self, folder, numbers):
        self.samples, self.loaded = [(f"{folder}/{n}.png", n % 2) for n in numbers], [None] * len(numbers)

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        raise AssertionError("no sample may be loaded")


class Stream(IterableDataset):
    def __init__(self, path, fold):
        self.path, self.fold, self.pid = path, fold, random.random()

    def __iter__(self):
        raise AssertionError("no sample may be loaded")


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_two_folds_differ_though_in_one_index_of_many(kind, seed):
    whole, left_out = TensorDataset(torch.zeros(5000)), random.Random(seed).randrange(4999)
    one, other = (kind([n for n in range(5000) if n != gap]) for gap in (left_out, left_out + 1))
    assert differences(parts(Subset(whole, one)), parts(Subset(whole, other))) == ["dataset.indices"]
    assert differences(*(parts(whole, sampler=SubsetRandomSampler(each)) for each in (one, other))) == [
        "sampler.indices"
    ]
    assert parts(Subset(whole, one), shuffle=True) == parts(
        Subset(whole, kind(one.tolist() if kind is not list else one)), shuffle=True
    )


def test_data_is_the_same_in_another_folder_and_once_its_cache_is_full():
    first, moved = Files("/scratch/1", range(900)), Files("/scratch/2", range(900))
    moved.loaded = list(range(900))
    assert not differences(parts(first), parts(moved))
    assert differences(parts(first), parts(Files("/scratch/1", range(1, 901)))) == ["dataset.samples"]
    assert parts(Stream("/scratch/1/a.tar", 0)) == parts(Stream("/scratch/2/a.tar", 0))
    assert differences(parts(Stream("a.tar", 0)), parts(Stream("b.tar", 1))) == ["dataset.path", "dataset.fold"]


@pytest.fixture
def index(tmp_path):
    return CheckpointIndex(str(tmp_path), "job")


def write_lease(index, **changes):
    lease.renew(index, "a")
    index.write("a.lease", encode(structs.replace(decode(lease.Lease, index.read("a.lease")), **changes)).encode())


def test_a_lease_on_this_machine_lasts_as_long_as_its_process(index):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as other:
        write_lease(index, pid=other.pid, created=psutil.Process(other.pid).create_time(), renewed=0.0)
        assert lease.living_among(index, ["a", "b"]) == {"a"}
    assert lease.living_among(index, ["a"]) == set()
    write_lease(index)
    assert lease.living_among(index, ["a"]) == set()  # this script tries its fit again


def test_a_lease_from_another_machine_lives_only_if_it_is_renewed(index, monkeypatch):
    monkeypatch.setattr(lease, "TIMING", dataclasses.replace(TIMING, lease=0.01))
    write_lease(index, machine="elsewhere")
    assert lease.living_among(index, ["a"]) == set()

    def renewed_meanwhile(*_, **__):
        yield 0
        write_lease(index, machine="elsewhere", pid=0)
        yield 1

    monkeypatch.setattr(lease, "polling", renewed_meanwhile)
    assert lease.living_among(index, ["a"]) == {"a"}


def test_a_second_search_does_not_watch_a_dead_runs_lease_again(index, monkeypatch):
    watched = []
    monkeypatch.setattr(lease, "living_among", lambda _, attempts: watched.append(attempts) or attempts & {"b"})
    monkeypatch.setattr(finding, "exchange", lambda _, mine: [mine])
    attempts = [IndexEntry("run", {}, attempt=name, origin=name) for name in "ab"]
    finder = finding.CheckpointFinder(None, SimpleNamespace(is_global_zero=True), index, attempts[0])
    assert [finder._living_origins(attempts) for _ in range(2)] == [{"b"}, {"b"}]
    assert watched == [{"a", "b"}, {"b"}]


def test_a_lease_is_renewed_while_it_is_held_and_gone_afterwards(index, monkeypatch):
    monkeypatch.setattr(lease, "TIMING", dataclasses.replace(TIMING, lease=0.001))
    renewals, renew = threading.Semaphore(0), lease.renew
    monkeypatch.setattr(lease, "renew", lambda *args: (renew(*args), renewals.release()))
    with lease.held(index, "a"):
        assert all(renewals.acquire(timeout=60) for _ in range(3))
        assert lease.is_on_this_disk(index, "a")
    assert not lease.is_on_this_disk(index, "a")


@pytest.mark.parametrize(
    ("launch", "restart", "is_followed"),
    [
        ({"TORCHELASTIC_RUN_ID": "x"}, {"TORCHELASTIC_RESTART_COUNT": "1"}, True),
        ({"TORCHELASTIC_RUN_ID": "x"}, {"TORCHELASTIC_RESTART_COUNT": "0"}, False),
        ({"TORCHELASTIC_RUN_ID": "x"}, {"TORCHELASTIC_RUN_ID": "y", "TORCHELASTIC_RESTART_COUNT": "1"}, False),
        ({"SLURM_JOB_ID": "7", "DDP_GUARD_LAUNCH": "a"}, {"SLURM_RESTART_COUNT": "2", "DDP_GUARD_LAUNCH": "b"}, True),
        ({"SLURM_JOB_ID": "7"}, {}, False),
        ({"DDP_GUARD_LAUNCH": "a"}, {}, True),
        ({}, {}, False),
    ],
)
def test_only_a_restart_that_the_launcher_vouches_for_keeps_the_first_index(
    launch, restart, is_followed, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "environ", {"XDG_STATE_HOME": str(tmp_path), **launch})
    first, second = IndexLocation("/first", "1"), IndexLocation("/second", "2")
    assert locate_index("job", first) == first
    os.environ.update(restart)
    assert locate_index("another job", second) == second
    assert locate_index("job", second) == (first if is_followed else second)
    launches.forget("job")
    assert locate_index("job", second) == second
