"""Incidents and snapshots of any size for the tests of ``explain`` and ``status``, and the command itself."""

import time
from dataclasses import replace

from click.testing import CliRunner

from lightning_ddp_guard.cli import app
from lightning_ddp_guard.records.incident import Incident, Location, Row, Snapshot
from lightning_ddp_guard.records.state import Call, Frame, RankState
from lightning_ddp_guard.reporting.folder import write_record

RUN = "20260311-041052-4f2a"
FIT = Frame("/home/ada/train.py", 88, "<module>", "trainer.fit(model)", user=True)
STEP = Frame("/home/ada/train.py", 33, "validation_step", 'self.log("loss", loss, sync_dist=True)', user=True)
COMPUTE = Frame("/home/ada/train.py", 41, "on_validation_epoch_end", "print(self.mean.compute())", user=True)
LIBRARY = tuple(Frame(f"/opt/env/site-packages/lightning/loop{n}.py", n, "run", "self.advance()") for n in range(20))
_JOURNAL = tuple(Call(seq, "all_reduce", "float32", 1, name="loss", via="self.log", site=STEP) for seq in range(9, 40))


def ddp_guard(*arguments, stdin=None):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], input=stdin, catch_exceptions=False)


def refusal(*arguments, stdin=None):
    """The one line with which the command refuses."""
    result = ddp_guard(*arguments, stdin=stdin)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def mismatch(size=3, culprit=1):
    """One rank computes a metric while the others broadcast."""

    def state(rank):
        odd = rank == culprit
        last = Call(40, "all_gather", "int64", 1, via="compute()", site=COMPUTE) if odd else Call(40, "broadcast")
        return RankState(
            rank,
            host=f"gpu{rank // 8:03}",
            pid=4000 + rank,
            status="waiting",
            stage="validation",
            hook="on_validation_epoch_end",
            epoch=3,
            batches=12 if odd else 13,
            reached=41,
            stack=(FIT, *LIBRARY, COMPUTE, LIBRARY[0]) if odd else (FIT, *LIBRARY),
            collectives=(*_JOURNAL, last),
        )

    return Incident(
        "mismatch",
        [culprit],
        "validation",
        f"rank {culprit} called a collective that the other ranks did not",
        "compute() gathers from every rank. Call it on all ranks and print on rank 0.",
        Location(COMPUTE.file, COMPUTE.line),
        ranks=tuple(map(state, range(size))),
        where="stage validation, epoch 3, on_validation_epoch_end",
        rows=(Row((culprit,), ("all_gather",)), Row(tuple(r for r in range(size) if r != culprit), ("broadcast",))),
        divergence=40,
        rescue="Training state saved: rescue.ckpt",
        run=RUN,
    )


def all_different(size):
    """No two ranks are alike in anything."""
    incident = mismatch(size)
    ranks = tuple(
        replace(
            state,
            batches=state.rank,
            hook=f"hook{state.rank}",
            stack=(replace(FIT, line=state.rank),),
            collectives=(Call(40, "all_gather", count=state.rank),),
        )
        for state in incident.ranks
    )
    return replace(incident, ranks=ranks)


def snapshot(ranks, size=None, age=0.0):
    return Snapshot(RUN, size or len(ranks), time.time() - age, 10.0, tuple(ranks))


def save(folder, *records):
    for n, record in enumerate(records):
        write_record(str(folder / ("incident.json" if isinstance(record, Incident) else f"status-{n}.json")), record)
    return folder
