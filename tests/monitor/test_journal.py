import random

import torch

from lightning_ddp_guard.compat.torch.c10d import Arguments
from lightning_ddp_guard.monitor import entries
from lightning_ddp_guard.monitor.answers import Answer, Sighting, pack, unpack
from lightning_ddp_guard.monitor.journal import RING, Journal
from lightning_ddp_guard.records.state import Call, Frame, RankState


def text(rng):
    return "".join(rng.choices('ab/"\\\n\x00é猫🙂', k=rng.choice((0, 5, 50, 5000))))


def test_any_call_fits_its_slot_and_different_names_stay_different(tmp_path):
    rng, writer = random.Random(0), Journal.create(str(tmp_path / "journal"))
    reader = Journal.attach(str(tmp_path / "journal"))
    for position in range(1, 2 * RING):
        name, calls = text(rng), []
        arguments = Arguments(torch.float16, position, None, None, torch.Size([7] * rng.choice((1, 500))))
        for ending in "12":
            described = entries.describe("op", arguments, name + ending, "", (text(rng), 3, text(rng)), (text(rng), ""))
            writer.write_entry(position % RING, position, described.signature, described.description)
            calls.append(entries.read(reader.entry(position), position))
        assert (calls[0].seq, calls[0].dtype, calls[0].count) == (position, "float16", position)
        assert calls[0].name != calls[1].name
        assert position <= RING or reader.entry(position - RING) is None
        assert position == 1 or reader.entry(position - 1) is not None


def test_a_note_that_is_too_long_is_refused():
    journal = Journal.create(None)
    assert journal.write_note("over", "true")
    assert not journal.write_note("over", '"' + "x" * 1000 + '"')
    assert (journal.note("over"), journal.note("stop")) == (True, None)


def test_an_answer_survives_the_store():
    call = Call(3, "all_gather", "float32", 8, shape=(2, 2), site=Frame("train.py", 4, user=True))
    states = [RankState(rank, stack=(Frame("a.py", rank),), collectives=(call,), limit=None) for rank in range(3)]
    sightings = [Sighting(1, True, 0, -1, state) for state in states]
    answer = unpack(pack(Answer("line", sightings, 7, ["other"])))
    assert (answer.line, answer.sightings, answer.survey, answer.dropped) == ("line", sightings, 7, ["other"])
