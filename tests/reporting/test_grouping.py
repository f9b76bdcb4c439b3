import pytest

from lightning_ddp_guard.records.state import Frame, RankState
from lightning_ddp_guard.reporting.grouping import stacks

STEP = Frame("/home/ada/train.py", 33, "validation_step", user=True)


@pytest.mark.parametrize(
    ("folder", "groups"), [("lightning_ddp_guard/monitor", 1), ("lightning_ddp_guard/watch", 1), ("torch", 2)]
)
def test_where_in_the_guard_a_rank_waits_does_not_set_it_apart(folder, groups):
    frames = [Frame(f"/opt/env/site-packages/{folder}/gate.py", 9, function) for function in ("spin", "sleep")]
    assert len(stacks([RankState(rank, stack=(STEP, frame)) for rank, frame in enumerate(frames)], ())) == groups
