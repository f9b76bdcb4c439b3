import re
from pathlib import Path

import pytest

from lightning_ddp_guard.diagnosis.failures import KINDS, NAMED, Strength, recognise, recognise_exit
from tests.log_analysis.failures import LISTEN, PRINTED, RAISED, last_error, rows
from tests.log_analysis.samples import GLOO_CLOSED, GLOO_TIMEOUT, watchdog


@pytest.mark.parametrize(("name", "text"), rows(RAISED) + rows(PRINTED), ids=lambda value: value[:24])
def test_each_wording_is_recognised(name, text):
    assert recognise(exception(text)) is NAMED[name]


def test_every_row_has_a_name_of_its_own_and_an_example():
    assert len(NAMED) == len(KINDS)
    assert {kind.name for kind in KINDS if kind.messages and kind.strength != Strength.VAGUE} == {*RAISED, *PRINTED}


@pytest.mark.parametrize(
    "text",
    [
        GLOO_CLOSED,
        GLOO_TIMEOUT,
        watchdog(1),
        last_error("socketProgress: Connection closed by remote peer gpu08<50211>"),
        "RuntimeError: DataLoader worker (pid 411) is killed by signal: Terminated. ",
        "RuntimeError: DDP expects same model across all ranks, but Rank 1 has 8 params, while rank 0 has "
        "inconsistent 0 params.",
        f"[E socket.cpp:435] [c10d] {LISTEN}",
        "NVRM: Xid (PCI:0000:3b:00): 13, pid=411, Graphics Exception",
        "ValueError: no such column",
    ],
    ids=lambda text: text[-24:],
)
def test_consequences_and_unknown_errors_have_no_kind(text):
    assert recognise(exception(text)) is None


def test_exit_statuses():
    names = [recognise_exit(status).name for status in (-9, 137, -11, 139, -7)]
    assert names == ["killed", "killed", "native-crash", "native-crash", "bus-error"]
    assert {recognise_exit(status) for status in (0, 1, 9, 128, 255, -15, 143, -6, 134, -2)} == {None}


def test_the_manual_lists_every_kind():
    page = (Path(__file__).parents[2] / "docs" / "explain.md").read_text(encoding="utf-8")
    table = re.search(r"### Known failures\n.*?^(\|.*?)\n\n", page, re.S | re.M)[1]
    assert sorted(re.findall(r"`([a-z-]+)`", table)) == sorted(NAMED)


def exception(text):
    """An exception that Python prints as this text."""
    name, _, message = text.partition(": ")
    return type(name, (Exception,), {"__module__": "builtins"})(message)
