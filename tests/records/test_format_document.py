import dataclasses
import re
from pathlib import Path

import pytest

from lightning_ddp_guard.records.incident import Incident, Snapshot
from lightning_ddp_guard.records.names import STAGES, Kind, Status
from lightning_ddp_guard.records.state import Call, Facts, Frame, RankState

PAGE = (Path(__file__).parents[2] / "docs" / "incident-format.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^##+ (.+)\n((?:(?!##).*\n)*)", PAGE, re.M))


@pytest.mark.parametrize(
    ("title", "record", "also"),
    [
        ("incident.json", Incident, Kind),
        ("Ranks", RankState, Status),
        ("Facts", Facts, ()),
        ("Collectives", Call, ()),
        ("Frames", Frame, ()),
        ("Snapshots", Snapshot, ()),
    ],
)
def test_the_page_lists_exactly_the_fields_that_are_written(title, record, also):
    first_cells = " ".join(re.findall(r"^\| (`[^|]+)\|", SECTIONS[title], re.M))
    values = " ".join(re.findall(r"^\| `(?:kind|status)` \|(.*)", SECTIONS[title], re.M))
    named = set(re.findall(r"`(\w+)`", first_cells + values))
    assert named == {*(field.name for field in dataclasses.fields(record)), *also}


def test_the_page_lists_every_status_and_stage():
    assert {*Status, *STAGES} <= set(re.findall(r"`(\w+)`", SECTIONS["Ranks"]))
