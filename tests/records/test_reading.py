import json
import math

import pytest

from lightning_ddp_guard.records.opening import Source, Unreadable
from lightning_ddp_guard.records.reading import read_record
from lightning_ddp_guard.records.state import RankState

SNAPSHOT = {"format": 1, "run": "r", "world_size": 2, "written": 1.7e9, "period": 1, "ranks": []}


def read(**changes):
    text = json.dumps(SNAPSHOT | changes)
    return read_record(Source("status-0.json", text, iter([text]), len(text)))[0]


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        *(({"world_size": size}, "world_size") for size in (0, 10**6 + 1, "2")),
        *(({"written": time}, "written") for time in (-1, 1e11, math.nan)),
        *(({"ranks": [{"stalled_for": time}]}, "stalled_for") for time in (math.inf, -math.inf, math.nan)),
        ({"ranks": [{}, {"stack": [{"file": "a.py"}]}]}, "ranks[1].stack[0]"),
    ],
)
def test_a_bad_value_is_named(changes, field):
    with pytest.raises(Unreadable, match="is damaged") as refusal:
        read(**changes)
    assert field in str(refusal.value)


def test_a_null_is_left_out_and_a_rank_with_no_number_has_that_of_its_place():
    assert read(ranks=[{"hook": None}, {"rank": None}, {"rank": 7}]).ranks == (RankState(0), RankState(1), RankState(7))


def test_the_names_and_fields_of_a_later_release_open():
    assert read(ranks=[{"status": "hibernating", "added_later": 1}]).ranks[0].status == "hibernating"
