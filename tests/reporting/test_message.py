from lightning_ddp_guard.records.incident import Incident, Row
from lightning_ddp_guard.records.names import Kind
from lightning_ddp_guard.reporting.message import render


def test_the_table_lines_up_and_is_cut_after_eight_rows():
    rows = tuple(Row((rank,), ("x" * rank, "", "train.py:4")) for rank in range(3, 13))
    lines = render(Incident(Kind.MISMATCH, [3], "train", "they differ", "Mend it.", rows=rows)).splitlines()
    assert {line.index("train.py:4") for line in lines[3:11]} == {len("  rank 10   xxxxxxxxxx   ")}
    assert lines[11:] == ["  ranks 11-12: see the full report", "", "  Mend it."]
