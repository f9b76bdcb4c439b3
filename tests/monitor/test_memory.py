"""A rank's shared memory as its peers see it."""

import random

import pytest
import torch

from lightning_ddp_guard.compat.torch.c10d import Arguments
from lightning_ddp_guard.monitor.collectives.descriptions import describe
from lightning_ddp_guard.monitor.collectives.journal import RING, Journal
from lightning_ddp_guard.monitor.node import memory as sealing
from lightning_ddp_guard.monitor.node.memory import SharedMemory, Topic
from lightning_ddp_guard.monitor.node.status import GENERATION_SHIFT, Place


@pytest.fixture
def own(tmp_path):
    return SharedMemory.create(str(tmp_path / "memory"))


@pytest.fixture
def peers(own, tmp_path):
    return SharedMemory.attach(str(tmp_path / "memory"))


def text(rng):
    return "".join(rng.choices('ab/"\\\n\x00é猫🙂\udce9', k=rng.choice((0, 5, 50, 5000))))


def test_a_peer_reads_every_field_and_can_write_none(own, peers):
    for number, view in enumerate(("main", "counts", "calls", "watchdog", "relay"), start=2):
        for name, kind in type(getattr(own, view)).__annotations__.items():
            setattr(getattr(own, view), name, kind(number))
            with pytest.raises(AttributeError, match="another rank"):
                setattr(getattr(peers, view), name, 0)
    for number, view in enumerate(("main", "counts", "calls", "watchdog", "relay"), start=2):
        for name, kind in type(getattr(own, view)).__annotations__.items():
            assert getattr(getattr(peers, view), name) == kind(number), name
    with pytest.raises(TypeError, match="read-only"):
        peers.write_notice(Topic.OVER, True)
    with pytest.raises(TypeError, match="read-only"):
        Journal(peers).erase(0)


def test_a_record_is_read_whole_or_not_at_all_in_whatever_order_its_words_arrive():
    rng = random.Random(0)
    for _ in range(200):
        old, new = rng.randbytes(rng.randrange(1, 120)), rng.randbytes(rng.randrange(1, 120))
        seen, written = bytearray(sealing.seal(old).ljust(128)), sealing.seal(new).ljust(128)
        for word in rng.sample(range(0, 128, 8), 16):
            seen[word : word + 8] = written[word : word + 8]
            assert sealing.read_sealed(memoryview(seen)) in (old, new, b"")
        assert sealing.read_sealed(memoryview(seen)) == new


def test_a_fence_follows_each_write_and_precedes_each_read(monkeypatch):
    memory, at_fences = memoryview(bytearray(32)), []

    def arrives():
        memory[:11] = sealing.seal(b"new")

    monkeypatch.setattr(sealing, "fence", lambda: at_fences.append(bytes(memory[:11])))
    sealing.write_sealed(memory, b"old")
    assert at_fences == [sealing.seal(b"old")]
    monkeypatch.setattr(sealing, "fence", arrives)
    assert sealing.read_sealed(memory) == b"new"


def test_a_place_that_is_caught_in_mid_write_reads_as_the_one_before(own, peers):
    first = Place(5.0, True, False, "data", "")
    own.sealed_place[:] = sealing.seal(first.pack())
    assert peers.place() == first
    own.sealed_place[:20] = sealing.seal(Place(9.0, False, False, "train", "").pack())[:20]
    assert peers.place() == first


def test_a_rank_in_its_next_generation_is_seen_where_it_left_this_one(own, peers):
    own.calls.claimed = own.main.left_at = (1 << GENERATION_SHIFT) + 7
    own.calls.claimed = (2 << GENERATION_SHIFT) + 3
    assert (peers.reached(1), peers.reached(2)) == ((1 << GENERATION_SHIFT) + 7, (2 << GENERATION_SHIFT) + 3)


def test_any_call_fits_its_slot_and_different_names_stay_different(own, peers):
    rng, writer, reader = random.Random(0), Journal(own), Journal(peers)
    for seq in range(1, 2 * RING):
        name, calls = text(rng), []
        arguments = Arguments(torch.float16, seq, None, None, torch.Size([7] * rng.choice((1, 500))))
        for ending in "12":
            writer.write(seq, describe("op", arguments, name + ending, "", (text(rng), 3, text(rng)), (text(rng), "")))
            calls.append(reader.call(seq))
        assert (calls[0].seq, calls[0].dtype, calls[0].count) == (seq, "float16", seq)
        assert calls[0].name != calls[1].name
        assert seq <= RING or reader.call(seq - RING) is None
        assert seq == 1 or reader.call(seq - 1) is not None


def test_a_glance_knows_a_peers_call_by_its_seq_and_signature(own, peers):
    gather, reduce = (describe(op, Arguments(), "", "", None, ("train", "")) for op in ("all_gather", "all_reduce"))
    Journal(own).write(RING + 3, gather)
    peer = Journal(peers)
    assert peer.has_entered(RING + 3, gather.signature)
    assert not peer.has_entered(RING + 3, reduce.signature)
    assert not peer.has_entered(3, gather.signature)


def test_the_latest_calls_come_in_order_with_the_asides_among_them(own):
    journal = Journal(own)
    for seq, op in enumerate(("barrier", "all_reduce", "broadcast")):
        journal.write(seq, describe(op, Arguments(), "", "", None, ("train", "")))
        own.calls.claimed = seq + 1
        if op == "all_reduce":
            journal.write_aside(describe("send", Arguments(), "", "", None, ("train", "")))
    latest = journal.latest(0, below=3, most=3)
    assert [(call.seq, call.op) for call in latest] == [(1, "all_reduce"), (None, "send"), (2, "broadcast")]


def test_a_notice_that_is_too_long_is_refused_and_logged(own, peers, caplog):
    own.write_notice(Topic.OVER, "short")
    with caplog.at_level("DEBUG", "lightning_ddp_guard"):
        own.write_notice(Topic.OVER, "x" * 1000)
    assert (peers.notice(Topic.OVER, str), peers.notice(Topic.STOP, str)) == ("short", None)
    assert "too long" in caplog.text
