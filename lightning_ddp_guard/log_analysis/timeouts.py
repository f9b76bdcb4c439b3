"""The verdicts on collectives that did not end: a timeout, tensors of different sizes, or a rank that went away.

``suspects`` works out who waited for whom. This module says what that means, what to do, and what stays unknown.
"""

from collections.abc import Iterator, Sequence

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.log_analysis.evidence import Evidence, Wait
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.suspects import PAIRED, Sides, ended_alone, take_sides
from lightning_ddp_guard.log_analysis.verdict import Verdict
from lightning_ddp_guard.records import group_by, if_known, join_known, name_ranks, plural

_MOST_ROWS = 12
_HUNG_UP = 'A rank that says "Connection closed by peer" was waiting for one that had raised, exited or been killed.'
_GUARD = (
    "Run it again with Trainer(strategy=GuardedDDP()), or inside guard() without a Trainer: that names the rank, "
    "batch and source line."
)


def timeout(evidence: Evidence) -> Verdict | None:
    """Some rank waited in a collective until the backend gave up."""
    sides = take_sides(evidence)
    if sides is None or not sides.typical.timed_out:
        return None
    by_silence = not (sides.thin or sides.differing or sides.proved)
    return Verdict(
        f"{sides.typical.backend.lower()}-timeout",
        _summary(sides),
        meaning=[*_who(sides), *_operation(sides.typical, sides.subgroup)],
        advice=list(_advice(sides)),
        cannot_tell=list(_unknowns(evidence, sides)),
        seen_at=(evidence.first(Message.NCCL_TIMEOUT, Message.GLOO_TIMEOUT) or sides.typical).place,
        rows=_rows(sides, "silent" if by_silence else "no report"),
        waiting=sides.waiting,
        suspects=sides.suspects,
        world_size=sides.size,
    )


def sizes_differ(evidence: Evidence) -> Verdict | None:
    """gloo aborted on a message of the wrong size."""
    if (hit := evidence.first(Message.GLOO_SIZES)) is None:
        return None
    summary = f"a rank was sent {hit.values['sent']} bytes where it expected {hit.values['expected']}"
    meaning = [
        "The ranks were in different collectives, or in the same one with tensors of different size or dtype. "
        "gloo then aborts the process, with no Python traceback.",
    ]
    advice = ["Use gather_all() for tensors whose lengths differ between ranks.", _GUARD]
    cannot_tell = ["Which call it was, or which rank had the wrong size."]
    return Verdict("sizes-differ", summary, meaning, advice, cannot_tell, hit.place)


def rank_ended(evidence: Evidence) -> Verdict | None:
    """No timeout, but a rank raised, was killed, or hung up on its peers."""
    sides = take_sides(evidence)
    if (sides and sides.typical.timed_out) or evidence.first(Message.GLOO_SIZES, Message.NO_GPU, Message.GUARDED):
        return None
    ended = ended_alone(evidence)
    places = [(evidence.raised.get(rank) or evidence.exits[rank])[1] for rank in ended]
    suspects, summary = tuple(sorted(ended)), f"{name_ranks(ended)} failed"
    if not ended:
        summary = "a rank went away while others were waiting for it"
    if sides:
        meaning = _HUNG_UP
        places.append(sides.typical.place)
        suspects, waiting, rows, size = suspects or sides.silent, sides.waiting, _rows(sides, "silent"), sides.size
    elif ended:
        meaning = "When one rank fails, the launcher stops the others: their errors follow from this one."
        waiting, rows, size = (), _capped(_suspect_rows(ended)), evidence.world_size
    else:
        return None
    advice = [f"Read the last lines of {name_ranks(suspects, if_none='the ranks that do not say so')}."]
    cannot_tell = ["Who sent a signal. After SIGKILL, look for the out-of-memory killer in dmesg or sacct."]
    return Verdict("rank-ended", summary, [meaning], advice, cannot_tell, places[0], rows, waiting, suspects, size)


def _summary(sides: Sides) -> str:
    who = name_ranks(sides.waiting, if_none="a rank")
    if sides.differing and not sides.proved:
        return f"{who} timed out in collectives that do not match"
    time = f" {format_duration(sides.typical.seconds)}" if sides.typical.seconds else ""
    waited = f"{who} waited{time} in {sides.typical.op or 'a collective'}"
    if sides.proved or (sides.silent and not sides.thin):
        are_suspect = plural(len(sides.suspects), "is the suspect", "are the suspects")
        return f"{waited}; {name_ranks(sides.suspects)} {are_suspect}"
    if sides.silent:
        return f"{waited}; the log has no report from {len(sides.silent)} of {sides.size or 'the'} ranks"
    return waited


def _who(sides: Sides) -> Iterator[str]:
    """What the pattern of reports and silences means."""
    if sides.differing:
        yield (
            f"The ranks made different calls as collective number {sides.typical.seq}, so they took different paths "
            "through the code or hold tensors of different sizes. A longer timeout cannot help."
        )
    else:
        yield (
            "A rank that reports a timeout was waiting for the others, so it is seldom the one at fault, "
            'even where the launcher calls it the "root cause".'
        )
    if sides.proved:
        yield f"The log shows that {name_ranks(sides.proved)} did not take part."
    elif sides.thin:
        yield (
            f"The suspects are among the silent ranks ({name_ranks(sides.silent)}), but too few reports are here to "
            "narrow them down: their lines may be in other files, or the launcher stopped them first."
        )
    elif sides.silent and not sides.differing:
        yield (
            f"The silent {name_ranks(sides.silent)} probably never entered the collective: stuck, slow, dead, or "
            "on another branch of the code."
        )
        if len(sides.waiting) == 1 < len(sides.silent):
            yield (
                f"With one rank waiting alone, the reverse is possible too: {name_ranks(sides.waiting)} made a call "
                "that the others skip, as under `if rank == 0`."
            )
    elif not sides.silent and not sides.differing and sides.waiting:
        everyone = "Every rank" if sides.size else "Every rank in this log"
        if len({wait.seq for wait in sides.waits.values()}) > 1 and not sides.subgroup:
            yield f"{everyone} was waiting, but at different numbers: some rank skipped a collective or made one more."
        elif sides.size:
            yield (
                f"{everyone} was waiting, so none is singled out. Either they were in different calls that look "
                "alike, or a GPU or the network stopped."
            )
        else:
            yield f"{everyone} was waiting. The suspects are the job's other ranks, if it has any."


def _operation(wait: Wait, subgroup: bool) -> Iterator[str]:
    """What the operation and its sizes suggest about the code that made it."""
    op, small = wait.plain_op, wait.numel_in is not None and wait.numel_in <= 8
    if (size := wait.group_size) is not None:
        yield f"{wait.numel_in:,} in and {wait.numel_out:,} out means a group of {size} ranks."
    if op.startswith("allgather") and (small or op == "allgatherobject"):
        yield (
            "So small a gather is a scalar or an exchange of sizes: a torchmetrics compute(), all_gather_object or "
            "self.all_gather. These hang when only some ranks call them, as when a metric is computed on rank 0 "
            "alone or ranks have different numbers of validation batches."
        )
    elif op.startswith(("allgather", "reducescatter")):
        yield (
            "A gather of outputs, metric states or sharded parameters. It hangs when only some ranks call it, or "
            "when ranks have different numbers of batches."
        )
    elif op in ("barrier", "monitoredbarrier") or (op == "allreduce" and small):
        yield (
            "A barrier, or a reduction of a few numbers such as self.log(sync_dist=True). These hang when one rank "
            "does long work alone, or logs a key that the others do not."
        )
    elif op == "backward" or (op == "allreduce" and (wait.numel_in or 0) > 10_000):
        yield (
            "This looks like DDP's gradient exchange: a rank ran out of batches early, skipped a backward pass, or "
            "is stuck loading data."
        )
    elif op.startswith("broadcast"):
        yield (
            "A broadcast waits for its source, usually rank 0: it may be saving a checkpoint or working alone, or, "
            "in a server, have had no request to pass on."
        )
    elif op in PAIRED:
        yield "A send or receive waits for one peer, which may itself be waiting for another."
    if (wait.seq is not None and wait.seq <= 2 and not subgroup) or op == "itsfirstcollective":
        yield "It is one of the first collectives: a rank was slow to start, or the ranks cannot reach each other."
    if wait.stage:
        yield f"The traceback runs through Lightning's {wait.stage} code."


def _advice(sides: Sides) -> Iterator[str]:
    if sides.thin or not (sides.size or sides.suspects):
        yield "Give the logs of all nodes at once: ddp-guard explain node*.log"
    if sides.suspects and not sides.thin:
        yield f"Read the last lines that {name_ranks(sides.suspects)} wrote before the wait began."
    yield _GUARD
    op = sides.typical.plain_op
    may_be_meant = op.startswith("broadcast") or op in ("", "recv", "barrier", "monitoredbarrier")
    if may_be_meant or (op == "allreduce" and sides.typical.numel_in in (1, None)):  # NCCL's barrier
        yield (
            "If the long wait is intended, as in a server that waits for requests, put it under idle(): that has no "
            "limit and still notices a dead rank. Long work on one rank belongs in stage(name, timeout=...)."
        )


def _unknowns(evidence: Evidence, sides: Sides) -> Iterator[str]:
    if sides.typical.site:
        yield "What the suspects were doing."
    else:
        yield "What the suspects were doing, or which line of the code made the call."
    if sides.silent:
        yield "Whether a silent rank was waiting too, and was stopped before it could report."
    if not sides.size:
        yield "How many ranks the job had: ranks above the highest one named here would be silent too."
    if sides.subgroup:
        yield "Which ranks belong together: the timeout is in a subgroup, and ranks outside it are rightly silent."
    if evidence.nameless:
        yield "Which rank wrote the reports that carry no rank."
    if Message.MERGED in evidence.counts:
        yield "Which ranks Ray folded into one line. Set RAY_DEDUP_LOGS=0 to see them all."
    if evidence.restarted:
        yield "Whether later attempts failed alike: the job started again in this log, and only the first is read."


def _rows(sides: Sides, silence: str) -> tuple[tuple[str, ...], ...]:
    """The proved suspects, the ranks that waited (the largest group first), and the silent ones."""
    alike = group_by(sides.waits, lambda rank: _cells(sides.waits[rank]))
    rows = [(name_ranks(ranks), *cells) for cells, ranks in sorted(alike.items(), key=lambda pair: -len(pair[1]))]
    if sides.blocked:
        rows.append((name_ranks(sides.blocked), "waiting", "in a collective when told of the timeout"))
    silent = [(name_ranks(sides.silent), silence)] if sides.silent else []
    return (*_capped(_suspect_rows(sides.proved)), *_capped(rows), *silent)


def _cells(wait: Wait) -> tuple[str, str]:
    sizes = ""
    if wait.numel_in is not None and wait.numel_out is not None:
        sizes = f"{wait.numel_in:,} in, {wait.numel_out:,} out"
    call = join_known(wait.op, if_known("number {}", wait.seq), sizes, wait.site)
    return "timed out" if wait.timed_out else "lost its peer", call


def _suspect_rows(proofs: dict[int, str]) -> list[tuple[str, ...]]:
    alike = group_by(sorted(proofs), lambda rank: proofs[rank])
    return [(name_ranks(ranks), "suspect", proof) for proof, ranks in alike.items()]


def _capped(rows: Sequence[tuple[str, ...]]) -> tuple[tuple[str, ...], ...]:
    if len(rows) <= _MOST_ROWS:
        return tuple(rows)
    return (*rows[:_MOST_ROWS], (f"and {len(rows) - _MOST_ROWS} more",))
