import random
from collections import Counter

import pytest

from lightning_ddp_guard.offline import envelopes, spool
from lightning_ddp_guard.offline.envelopes import Envelope, Item
from lightning_ddp_guard.offline.inventory import take_stock


@pytest.fixture(autouse=True)
def _no_totals_at_exit(monkeypatch):
    monkeypatch.setattr(spool.atexit, "register", lambda function: None)


def envelope(payload=b"{}", kind="event"):
    return Envelope({"dsn": "https://key@a.test/1"}, (Item({"type": kind}, payload),))


@pytest.mark.parametrize("seed", range(20))
def test_any_payload_survives_and_no_cut_goes_unnoticed(seed):
    rng = random.Random(seed)
    payloads = [bytes(rng.choices(b'\n\r{}"\x00\xff a', k=rng.randrange(40))) for _ in range(rng.randint(1, 3))]
    data = envelopes.serialize(Envelope({"é": "\n"}, tuple(Item({"type": "attachment"}, one) for one in payloads)))
    assert [item.payload for item in envelopes.parse(data).items] == payloads
    for cut in range(len(data)):
        try:
            read = [item.payload for item in envelopes.parse(data[:cut]).items]
        except ValueError:
            continue
        assert read == payloads[: len(read)]  # a cut between items loses items, but never alters one


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (bytes(100), "first line"),
        (b"[]\n", "first line"),
        (b"{}\n", "no item"),
        (b"{}\n{}\n{}", "no type"),
        (b'{}\n{"type":"event","length":-1}\n{}', "length -1"),
        (b'{}\n{"type":"event","length":99999999999999999999999}\n{}', "cut short"),
        (b'{}\n{"type":"event","length":1}\n{}', "longer"),
        (b'{}\n{"type":"event"}\n{"a', "event is not a JSON object"),
    ],
)
def test_damage_is_named(data, cause):
    with pytest.raises(ValueError, match=cause):
        envelopes.parse(data)


@pytest.mark.parametrize("seed", range(3))
def test_writers_share_the_cap_and_account_for_everything(tmp_path, seed):
    rng, cap = random.Random(seed), 1_000_000
    writers = [spool.SpoolWriter(str(tmp_path), cap) for _ in range(4)]
    written = Counter()
    for _ in range(400):
        kind = rng.choice(["event", "transaction"])
        rng.choice(writers).write(envelope(b'{"a":"%s"}' % (b"x" * rng.randrange(3000)), kind))
        written[kind] += 1
    stock = take_stock([tmp_path])
    (entries,) = stock.entries.values()
    assert 0.8 * cap < 4096 * len(entries) <= cap
    dropped = Counter({kind: count for (_, kind), count in stock.dropped.items()})
    assert Counter(entry.kind for entry in entries) + dropped == written


def test_a_spool_that_was_emptied_fills_again(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_RECOUNT_S", 0)
    writer = spool.SpoolWriter(str(tmp_path), 10_000)
    for _ in range(5):
        writer.write(envelope())
    assert len(spool.waiting(tmp_path)) == 2
    for path in spool.waiting(tmp_path):
        path.unlink()
    writer.write(envelope())
    assert len(spool.waiting(tmp_path)) == 1


def test_a_file_in_the_folders_place_is_a_drop_not_an_error(tmp_path, capsys):
    (tmp_path / "file").touch()
    spool.SpoolWriter(str(tmp_path / "file" / "telemetry"), 10_000).write(envelope())
    assert "Not a directory" in capsys.readouterr().err
