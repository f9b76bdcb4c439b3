import json
import random
from collections import Counter

import pytest
from sentry_sdk.envelope import Envelope, Item, PayloadRef

from lightning_ddp_guard.offline.sentry import envelopes, spool
from lightning_ddp_guard.offline.sentry.dsn import parse_dsn
from lightning_ddp_guard.offline.sentry.inventory import set_aside, take_inventory, waiting


@pytest.fixture(autouse=True)
def _no_totals_at_exit(monkeypatch):
    monkeypatch.setattr(spool.atexit, "register", lambda function: None)


def envelope(payload=b"{}", kind="event"):
    return Envelope({"dsn": "https://key@a.test/1"}, [Item(PayloadRef(json=json.loads(payload)), type=kind)])


@pytest.mark.parametrize("seed", range(20))
def test_any_payload_survives_and_no_cut_goes_unnoticed(seed):
    rng = random.Random(seed)
    payloads = [bytes(rng.choices(b'\n\r{}"\x00\xff a', k=rng.randrange(40))) for _ in range(rng.randint(1, 3))]
    data = Envelope({"é": "\n"}, [Item(one, type="attachment") for one in payloads]).serialize()
    assert [item.get_bytes() for item in envelopes.parse(data).items] == payloads
    for cut in range(len(data)):
        try:
            read = [item.get_bytes() for item in envelopes.parse(data[:cut]).items]
        except ValueError:
            continue
        assert read == payloads[: len(read)]  # a cut between items loses items, but never alters one


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (bytes(100), "first line"),
        (b"[]\n", "first line"),
        (b'{"a":NaN}\n{"type":"event"}\n{}', "first line"),
        pytest.param(b"[" * 5000, "first line", id="deep"),
        (b"{}\n", "no item"),
        (b'{}\n{"type":"event","a":1e999}\n{}', "header of item 1"),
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


def test_neither_a_blank_line_nor_an_odd_file_name_loses_an_item():
    data = b'{}\n{"type":"event"}\n{"a":"\\udc80"}\n\n{"type":"attachment","filename":"\\udc80"}\nlast'
    again = envelopes.parse(envelopes.parse(data).serialize())
    assert [item.get_bytes() for item in again.items] == [b'{"a":"\\udc80"}', b"last"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" https://key:secret@A.test:9000/x/y/7/ ", "https://a.test:9000/x/y, project 7"),
        ("http://key@[::1]:9000/7", "http://[::1]:9000, project 7"),
        ("https://k\u00e9y@a.test/7", None),
        ("https://key, sentry_key=other@a.test/7", None),
        ("https://key@a.test/x y/7", None),
        ("https://key@a test/7", None),
        ("https://key@a.test/-7", None),
        ("file://key@a.test/7", None),
        (["https://key@a.test/7"], None),
        (None, None),
    ],
)
def test_only_a_plain_dsn_is_a_destination(text, expected):
    assert str(parse_dsn(text)) == str(expected)


@pytest.mark.parametrize("text", ["", "[]", '{"dropped": [{"count": 1}]}', "[" * 5000], ids=lambda text: text[:12])
def test_a_damaged_tally_is_named(tmp_path, text):
    (path := tmp_path / "dropped-x.json").write_text(text)
    assert take_inventory([tmp_path]).damaged == {path: "it is not a count of dropped envelopes"}


@pytest.mark.parametrize("seed", range(3))
def test_writers_share_the_cap_and_account_for_everything(tmp_path, seed):
    rng, cap = random.Random(seed), 1_000_000
    writers = [spool.SpoolWriter(str(tmp_path), cap) for _ in range(4)]
    written = Counter()
    for _ in range(400):
        kind = rng.choice(["event", "transaction"])
        rng.choice(writers).write(envelope(b'{"a":"%s"}' % (b"x" * rng.randrange(3000)), kind))
        written[kind] += 1
    inventory = take_inventory([tmp_path])
    (entries,) = inventory.entries.values()
    assert 0.8 * cap < 4096 * len(entries) <= cap
    dropped = Counter({kind: count for (_, kind), count in sum(inventory.tallies.values(), Counter()).items()})
    assert Counter(entry.kind for entry in entries) + dropped == written


def test_a_spool_that_was_emptied_fills_again(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_RECOUNT_S", 0)
    writer = spool.SpoolWriter(str(tmp_path), 10_000)
    for _ in range(5):
        writer.write(envelope())
    assert len(waiting(tmp_path)) == 2
    for path in waiting(tmp_path):
        path.unlink()
    writer.write(envelope())
    assert len(waiting(tmp_path)) == 1


def test_sent_files_are_the_first_to_go_when_the_spool_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "_RECOUNT_S", 0)
    writer = spool.SpoolWriter(str(tmp_path), 20_000)
    for _ in range(4):
        writer.write(envelope())
    sent = [set_aside(path, spool.SENT) for path in waiting(tmp_path)]
    for _ in range(3):
        writer.write(envelope())
    assert (len(waiting(tmp_path)), waiting(tmp_path / spool.SENT)) == (3, sent[3:])


def test_a_file_in_the_folders_place_is_a_drop_not_an_error(tmp_path, capsys):
    (tmp_path / "file").touch()
    spool.SpoolWriter(str(tmp_path / "file" / "telemetry"), 10_000).write(envelope())
    assert "Not a directory" in capsys.readouterr().err
