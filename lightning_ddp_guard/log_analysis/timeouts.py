"""Collectives that did not end. The ranks that report a timeout were waiting; the silent ones are the suspects."""

import signal
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.log_analysis.evidence import Evidence, Wait
from lightning_ddp_guard.log_analysis.verdict import Verdict
from lightning_ddp_guard.records.reading import MOST_RANKS
from lightning_ddp_guard.records.wording import name_ranks

_MOST_ROWS = 12
_GUARD = (
    "Run it again with Trainer(strategy=GuardedDDP()), or inside guard() without a Trainer: that names the rank, "
    "batch and source line."
)
# Operations in which every rank must pass the same number of elements.
_EVEN = ("allreduce", "broadcast", "allgather", "allgatherbase", "reduce", "reducescatterbase")
_PAIRED = ("send", "recv", "coalesced")


@dataclass(frozen=True)
class _Sides:
    """The ranks of a job that timed out, by what the log says of them."""

    waits: dict[int, Wait]
    typical: Wait
    blocked: frozenset[int]  # no timeout of their own, but inside a collective when told of one
    proved: dict[int, str]  # rank: what shows that it was not in the collective
    silent: tuple[int, ...]
    size: int | None
    subgroup: bool

    @property
    def waiting(self) -> tuple[int, ...]:
        return tuple(sorted({*self.waits, *self.blocked} - set(self.proved)))


def timeout(evidence: Evidence) -> Verdict | None:
    sides = _sides(evidence)
    if sides is None or not sides.typical.timed_out:
        return None
    typical = sides.typical
    differing = _differing(sides)
    # With a report that names no rank, any silent rank may be its writer.
    unsure = evidence.nameless is not None or "merged" in evidence.counts
    thin = bool(sides.silent) and (
        unsure or (len(sides.silent) > len(sides.waiting) and not _all_logs(evidence, sides))
    )
    suspects = tuple(sorted(sides.proved)) or differing or sides.silent
    who = name_ranks(sides.waiting) if sides.waiting else "a rank"
    waited = f" {format_duration(typical.seconds)}" if typical.seconds else ""
    summary = f"{who} waited{waited} in {typical.op or 'a collective'}"
    if differing and not sides.proved:
        summary = f"{who} timed out in collectives that do not match"
    elif sides.proved or (sides.silent and not thin):
        summary += f"; {name_ranks(suspects)} {'is the suspect' if len(suspects) == 1 else 'are the suspects'}"
    elif sides.silent:
        summary += f"; the log has no report from {len(sides.silent)} of {sides.size or 'the'} ranks"
    return Verdict(
        f"{typical.backend.lower()}-timeout",
        summary,
        meaning=(*_who(sides, differing, thin), *_operation(typical, sides)),
        advice=tuple(_advice(sides, suspects, thin)),
        cannot_tell=tuple(_unknowns(evidence, sides)),
        seen_at=_first_place(evidence, typical),
        rows=_rows(sides, "no report" if thin or differing or sides.proved else "silent"),
        waiting=sides.waiting,
        suspects=suspects,
        world_size=sides.size,
    )


def sizes_differ(evidence: Evidence) -> Verdict | None:
    if (hit := evidence.first("gloo_sizes")) is None:
        return None
    return Verdict(
        "sizes-differ",
        f"a rank was sent {hit.values['sent']} bytes where it expected {hit.values['expected']}",
        meaning=(
            "The ranks were in different collectives, or in the same one with tensors of different size or dtype. "
            "gloo then aborts the process, with no Python traceback.",
        ),
        advice=("Use gather_all() for tensors whose lengths differ between ranks.", _GUARD),
        cannot_tell=("Which call it was, or which rank had the wrong size.",),
        seen_at=hit.place,
    )


def rank_ended(evidence: Evidence) -> Verdict | None:
    """No timeout, but a rank raised, was killed, or hung up on its peers."""
    sides = _sides(evidence)
    if (sides and sides.typical.timed_out) or evidence.first("gloo_sizes", "no_gpu", "guarded"):
        return None
    ended = _ended(evidence, sides.waits if sides else {})
    if sides is None and not ended:
        return None
    suspects = tuple(sorted(ended)) or (sides.silent if sides else ())
    places = [place for rank in ended for _, place in [evidence.raised.get(rank) or evidence.exits[rank]]]
    return Verdict(
        "rank-ended",
        f"{name_ranks(ended)} failed" if ended else "a rank went away while others were waiting for it",
        meaning=(
            'A rank that says "Connection closed by peer" was waiting for one that had raised, exited or been killed.'
            if sides
            else "When one rank fails, the launcher stops the others: their errors follow from this one.",
        ),
        advice=(f"Read the last lines of {name_ranks(suspects) if suspects else 'the ranks that do not say so'}.",),
        cannot_tell=("Who sent a signal. After SIGKILL, look for the out-of-memory killer in dmesg or sacct.",),
        seen_at=places[0] if places or sides is None else sides.typical.place,
        rows=_rows(sides, "silent") if sides else _capped(_by_text(ended)),
        waiting=sides.waiting if sides else (),
        suspects=suspects,
        world_size=sides.size if sides else evidence.world_size,
    )


def _sides(evidence: Evidence) -> _Sides | None:
    waits = evidence.waits
    reports = [*waits.values(), *filter(None, [evidence.nameless])]
    if not reports and (hit := evidence.first("nccl_timeout_bare", "nccl_dump", "nccl_progress")):
        reports = [Wait("NCCL", hit.place)]
    if not reports:
        return None
    reports = [wait for wait in reports if wait.timed_out] or reports
    votes = Counter(map(_call, reports))
    typical = max(reports, key=lambda wait: votes[_call(wait)])

    proved = _ended(evidence, waits) | dict.fromkeys(evidence.late, "did not reach monitored_barrier")
    blocked = set(evidence.groups) - set(waits)
    for rank, (entered, finished) in evidence.progress.items():
        if entered > finished and rank not in waits:
            blocked.add(rank)
        elif rank not in waits and rank not in blocked:
            proved.setdefault(rank, f"in no collective: the last that it entered was number {entered}")

    implied = _group_size(typical)
    known = evidence.ranks | set(waits) | set(evidence.progress)
    subgroup = any(wait.member not in (None, rank) for rank, wait in waits.items()) or bool(
        implied and implied < max(evidence.world_size or 0, max(known, default=0) + 1)
    )
    size = evidence.world_size or (None if subgroup else implied)
    if size and max(known, default=0) >= size:
        size = None
    everyone = range(size or max(known, default=-1) + 1)
    silent = tuple(rank for rank in everyone if rank not in waits and rank not in blocked and rank not in proved)
    return _Sides(waits, typical, frozenset(blocked), proved, silent, size, subgroup or _several_groups(evidence))


def _several_groups(evidence: Evidence) -> bool:
    return len(set(evidence.groups.values())) > 1


def _ended(evidence: Evidence, waits: dict[int, Wait]) -> dict[int, str]:
    """Ranks that failed on their own. Launchers end the others with SIGTERM, and with SIGKILL if that fails."""
    ended = {rank: f"raised {text}" for rank, (text, _) in evidence.raised.items() if rank not in waits}
    timed_out = any(wait.timed_out for wait in waits.values())
    fatal = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, *(() if timed_out else (signal.SIGKILL,)))
    for rank, (code, _) in evidence.exits.items():
        if rank not in waits and -code in fatal:
            ended.setdefault(rank, f"ended by {signal.Signals(-code).name}")
    return ended


def _all_logs(evidence: Evidence, sides: _Sides) -> bool:
    """Whether every silent rank has at least written something."""
    return evidence.ranks.issuperset(sides.silent)


def _op(wait: Wait) -> str:
    return wait.op.lower().replace("_", "")


def _call(wait: Wait) -> tuple[int | None, str, int | None]:
    return wait.seq, wait.op, wait.numel_in if _op(wait) in _EVEN else None


def _group_size(wait: Wait) -> int | None:
    """A gather returns one share per rank, and a scatter takes one."""
    small, large = sorted((wait.numel_in or 0, wait.numel_out or 0))
    if _op(wait).startswith(("allgather", "reducescatter")) and small and large % small == 0:
        return large // small if 1 < large // small <= MOST_RANKS else None
    return None


def _differing(sides: _Sides) -> tuple[int, ...]:
    """The ranks whose call differs from the commonest; all of them if none is commonest."""
    # Only NCCL numbers its calls. Ranks rightly differ across groups, and between send and recv.
    calls = {rank: _call(wait) for rank, wait in sides.waits.items() if wait.seq is not None}
    if sides.subgroup or any(_op(wait) in _PAIRED for wait in sides.waits.values()):
        return ()
    votes = Counter(call for call in calls.values() if call[0] == sides.typical.seq).most_common(2)
    if len(votes) < 2:
        return ()
    tie = votes[0][1] == votes[1][1]
    return tuple(rank for rank, call in calls.items() if call[0] == sides.typical.seq and (tie or call != votes[0][0]))


def _who(sides: _Sides, differing: tuple[int, ...], thin: bool) -> Iterator[str]:
    if differing:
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
    elif thin:
        yield (
            f"The suspects are among the silent ranks ({name_ranks(sides.silent)}), but too few reports are here to "
            "narrow them down: their lines may be in other files, or the launcher stopped them first."
        )
    elif sides.silent and not differing:
        yield (
            f"The silent {name_ranks(sides.silent)} probably never entered the collective: stuck, slow, dead, or "
            "on another branch of the code."
        )
        if len(sides.waiting) == 1 < len(sides.silent):
            yield (
                f"With one rank waiting alone, the reverse is possible too: {name_ranks(sides.waiting)} made a call "
                "that the others skip, as under `if rank == 0`."
            )
    elif not sides.silent and not differing and sides.waiting:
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


def _operation(wait: Wait, sides: _Sides) -> Iterator[str]:
    op, small = _op(wait), wait.numel_in is not None and wait.numel_in <= 8
    if (size := _group_size(wait)) is not None:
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
    elif op == "barrier" or op == "monitoredbarrier" or (op == "allreduce" and small):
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
    elif op in _PAIRED:
        yield "A send or receive waits for one peer, which may itself be waiting for another."
    if (wait.seq is not None and wait.seq <= 2 and not sides.subgroup) or op == "itsfirstcollective":
        yield "It is one of the first collectives: a rank was slow to start, or the ranks cannot reach each other."
    if wait.stage:
        yield f"The traceback runs through Lightning's {wait.stage} code."


def _advice(sides: _Sides, suspects: tuple[int, ...], thin: bool) -> Iterator[str]:
    if thin or not (sides.size or suspects):
        yield "Give the logs of all nodes at once: ddp-guard explain node*.log"
    if suspects and not thin:
        yield f"Read the last lines that {name_ranks(suspects)} wrote before the wait began."
    yield _GUARD
    op = _op(sides.typical)
    may_be_meant = op.startswith("broadcast") or op in ("", "recv", "barrier", "monitoredbarrier")
    if may_be_meant or (op == "allreduce" and sides.typical.numel_in in (1, None)):  # NCCL's barrier
        yield (
            "If the long wait is intended, as in a server that waits for requests, put it under idle(): that has no "
            "limit and still notices a dead rank. Long work on one rank belongs in stage(name, timeout=...)."
        )


def _unknowns(evidence: Evidence, sides: _Sides) -> Iterator[str]:
    yield "What the suspects were doing" + ("." if sides.typical.site else ", or which line of the code made the call.")
    if sides.silent:
        yield "Whether a silent rank was waiting too, and was stopped before it could report."
    if not sides.size:
        yield "How many ranks the job had: ranks above the highest one named here would be silent too."
    if sides.subgroup:
        yield "Which ranks belong together: the timeout is in a subgroup, and ranks outside it are rightly silent."
    if evidence.nameless:
        yield "Which rank wrote the reports that carry no rank."
    if "merged" in evidence.counts:
        yield "Which ranks Ray folded into one line. Set RAY_DEDUP_LOGS=0 to see them all."
    if evidence.restarted:
        yield "Whether later attempts failed alike: the job started again in this log, and only the first is read."


def _first_place(evidence: Evidence, typical: Wait) -> str:
    hit = evidence.first("nccl_timeout", "gloo_timeout")
    return hit.place if hit else typical.place


def _rows(sides: _Sides, silence: str) -> tuple[tuple[str, ...], ...]:
    alike: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rank, wait in sides.waits.items():
        sizes = f"{wait.numel_in:,} in, {wait.numel_out:,} out" if None not in (wait.numel_in, wait.numel_out) else ""
        number = f"number {wait.seq}" if wait.seq is not None else ""
        call = ", ".join(filter(None, (wait.op, number, sizes, wait.site)))
        alike["timed out" if wait.timed_out else "lost its peer", call].append(rank)
    rows = [(name_ranks(ranks), *cells) for cells, ranks in sorted(alike.items(), key=lambda pair: -len(pair[1]))]
    if sides.blocked:
        rows.append((name_ranks(sides.blocked), "waiting", "in a collective when told of the timeout"))
    silent = [(name_ranks(sides.silent), silence)] if sides.silent else []
    return (*_capped(_by_text(sides.proved)), *_capped(rows), *silent)


def _by_text(texts: dict[int, str]) -> list[tuple[str, ...]]:
    alike: dict[str, list[int]] = defaultdict(list)
    for rank, text in sorted(texts.items()):
        alike[text].append(rank)
    return [(name_ranks(ranks), "suspect", text) for text, ranks in alike.items()]


def _capped(rows: list[tuple[str, ...]]) -> tuple[tuple[str, ...], ...]:
    more = [(f"and {len(rows) - _MOST_ROWS} more",)] if len(rows) > _MOST_ROWS else []
    return (*rows[:_MOST_ROWS], *more)
