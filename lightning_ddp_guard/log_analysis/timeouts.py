"""The verdicts on collectives that did not end: a timeout with no error behind it, or tensors of different sizes.

``suspects`` works out who waited for whom. This module says what that means, what to do, and what stays unknown.
"""

from collections.abc import Iterator

from lightning_ddp_guard._durations import format_duration
from lightning_ddp_guard.diagnosis.failures import NAMED, FailureKind
from lightning_ddp_guard.log_analysis.evidence import Evidence
from lightning_ddp_guard.log_analysis.formats import Message
from lightning_ddp_guard.log_analysis.suspects import PAIRED, SHARDED, Sides, take_sides
from lightning_ddp_guard.log_analysis.verdict import Verdict, rows_of_sides
from lightning_ddp_guard.log_analysis.waits import SET_UP, Wait
from lightning_ddp_guard.records import join_known, name_ranks, plural

_EARLY = 10  # collectives, about as many as starting DDP takes
_FEW = 8  # elements: a flag, a count or a size
_MANY = 10_000  # elements: parameters or gradients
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
    if cause := _inferred(evidence, sides):
        meaning, advice = [cause.meaning], [cause.fix, _GUARD]
    else:
        meaning = [*_who(sides), *_warnings(evidence), *_guesses(evidence, sides)]
        advice = list(_advice(evidence, sides))
    return Verdict(
        f"{sides.typical.backend.lower()}-timeout",
        join_known(cause.headline if cause else "", _summary(sides), between=": "),
        meaning,
        advice,
        cannot_tell=list(_unknowns(evidence, sides, cause)),
        seen_at=(evidence.first(Message.NCCL_TIMEOUT, Message.GLOO_TIMEOUT) or sides.typical).at.place,
        rows=rows_of_sides(sides, "silent" if by_silence else "no report"),
        waiting=sides.waiting,
        suspects=sides.suspects,
        world_size=sides.size,
        cause=cause.name if cause else None,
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


def _inferred(evidence: Evidence, sides: Sides) -> FailureKind | None:
    """The kind of failure that the pattern of the reports amounts to, if any."""
    calls = [wait for wait in sides.waits.values() if wait.seq == sides.typical.seq]
    if sides.proved:
        return None
    if sides.differing and all(wait.plain_op in SHARDED and (wait.numel_in or 0) > _MANY for wait in calls):
        return NAMED["skipped-module"]
    if _is_first(evidence, sides) and len(calls) == len(sides.waits) and _all_waited_alike(sides):
        return NAMED["first-collective"]
    return None


def _is_first(evidence: Evidence, sides: Sides) -> bool:
    """Whether nothing shows that any collective had worked. Each group counts its own from 1."""
    return sides.typical.seq in (0, 1) and not sides.subgroup and set(evidence.groups.values()) <= {"0"}


def _all_waited_alike(sides: Sides) -> bool:
    """Whether no rank is missing or differs. With the job's size unknown, it takes reports from rank 0 upwards."""
    if sides.suspects or sides.silent or sides.groups:
        return False
    return len(sides.waiting) > 1 and sides.typical.seq is not None


def _summary(sides: Sides) -> str:
    who = name_ranks(sides.waiting, if_none="a rank")
    if sides.differing and not sides.proved:
        return f"{who} timed out in collectives that do not match"
    time = f" {format_duration(sides.typical.seconds)}" if sides.typical.seconds else ""
    waited = f"{who} waited{time} in {sides.typical.op or 'a collective'}"
    if sides.groups:
        waited = f"{who} timed out in {len(set(sides.groups.values()))} different process groups"
    if sides.proved or (sides.suspects and not sides.thin):
        are_suspect = plural(len(sides.suspects), "is the suspect", "are the suspects")
        return f"{waited}; {name_ranks(sides.suspects)} {are_suspect}"
    if sides.silent:
        return f"{waited}; the log does not show who was absent"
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
    elif sides.thin and not sides.differing:
        yield (
            f"There is no report from {name_ranks(sides.silent)}, but that proves little: the lines may be in other "
            "files, or the launcher may have stopped a rank that was waiting too."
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
    elif sides.spoke and not sides.differing:
        yield f"What {name_ranks(sides.spoke)} printed in place of a timeout is the best clue to why the others waited."
    elif sides.groups and not sides.differing:
        yield (
            "A rank that waits in one group is missing from its other groups, so the ranks may be waiting for each "
            "other. Within a group, look for the rank whose number or call is unlike its peers'."
        )
    elif not sides.differing and sides.waiting:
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


def _warnings(evidence: Evidence) -> Iterator[str]:
    """A message of the table that did not end its rank, but after which the job took no further step."""
    for error in evidence.errors:
        if error.kind and error.kind.survivable and not evidence.went_on(error.at):
            yield (
                f"At {error.at.place}, {error.kind.headline}. If a rank caught that and skipped its step alone, it "
                "fell out of step with the others."
            )
            return


def _guesses(evidence: Evidence, sides: Sides) -> Iterator[str]:
    """What the call suggests. It says why a rank stayed away, so there must be one that may have."""
    wait = sides.typical
    if (size := wait.group_size) is not None:
        yield f"{wait.numel_in:,} in and {wait.numel_out:,} out means a group of {size} ranks."
    if wait.op == SET_UP:
        first = "the first rank of its group" if sides.subgroup else "rank 0"
        yield f"The first collective waits for {first}, which may have been preparing data or loading a model alone."
    elif sides.differing and wait.plain_op in SHARDED:
        yield "Under FSDP or ZeRO-3 this happens when a rank skips a module, or has left the step while others go on."
    elif _is_first(evidence, sides):
        yield (
            "It is the job's first collective: a rank was slow to start or busy alone, or the GPUs cannot reach each "
            "other. If every rank times out in it, try NCCL_P2P_DISABLE=1."
        )
    elif _may_be_absent(sides) and not sides.groups:
        yield from _operation(wait, evidence.first(Message.LIGHTNING) is not None)
    if wait.stage:
        yield f"The traceback runs through Lightning's {wait.stage} code."


def _may_be_absent(sides: Sides) -> bool:
    """Whether some rank may have been elsewhere, with no error to explain it."""
    return not sides.differing and bool(sides.proved or sides.silent or not (sides.size or sides.spoke))


def _operation(wait: Wait, lightning: bool) -> Iterator[str]:
    """What the operation and its sizes suggest about the code that made it."""
    op, small = wait.plain_op, wait.numel_in is not None and wait.numel_in <= _FEW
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
    elif op in ("barrier", "monitoredbarrier"):
        yield "A barrier hangs when one rank does long work alone, or when only some ranks call it."
    elif op == "allreduce" and small:
        yield (
            "A barrier, or a reduction of a few numbers. These hang when one rank does long work alone, or when only "
            "some ranks make the call."
        )
        if lightning:
            yield "self.log(sync_dist=True) makes such a call for each key, so every rank must log the same keys."
    elif op == "backward" or (op == "allreduce" and (wait.numel_in or 0) > _MANY):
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


def _advice(evidence: Evidence, sides: Sides) -> Iterator[str]:
    if sides.thin or not (sides.size or sides.suspects):
        yield "Give the logs of all nodes at once: ddp-guard explain node*.log"
    if sides.suspects and not sides.thin:
        yield f"Read the last lines that {name_ranks(sides.suspects)} wrote before the wait began."
    yield _GUARD
    if not (sides.suspects or sides.silent) and sides.size and not sides.groups:
        yield "Look for Xid lines and links that went down in each node's `dmesg -T`, and run with NCCL_DEBUG=WARN."
    if _all_waited_alike(sides) and (sides.typical.seq or 0) <= _EARLY:
        yield "So early in a job, the path between the GPUs may be broken: try NCCL_P2P_DISABLE=1."
    if _waits_for_rank_0(sides):
        yield (
            "If rank 0 rightly works alone for that long, do the work before the job, or give it more time: the "
            "process group's timeout, or stage(name, timeout=...) under the guard."
        )
        if sides.typical.op != SET_UP and not evidence.took_steps:
            yield "If this is a server that waits for requests, put the wait under idle(), which has no limit."


def _waits_for_rank_0(sides: Sides) -> bool:
    """Whether this looks like ranks that wait while rank 0 works alone, or waits for a request."""
    wait, op = sides.typical, sides.typical.plain_op
    is_barrier = op in ("barrier", "monitoredbarrier") or (op == "allreduce" and wait.numel_in == 1)
    only_rank_0 = sides.suspects == (0,) or (sides.thin and 0 in sides.silent and not sides.subgroup)
    waits_for_source = op.startswith("broadcast") or op == "recv" or wait.op == SET_UP
    return _may_be_absent(sides) and only_rank_0 and (waits_for_source or (is_barrier and wait.seq not in (0, 1)))


def _unknowns(evidence: Evidence, sides: Sides, cause: FailureKind | None) -> Iterator[str]:
    if cause is NAMED["skipped-module"]:
        yield "Which module it was, or whether the script's own all_gather_into_tensor had sizes that differ."
    elif sides.suspects and sides.typical.site:
        yield "What the suspects were doing."
    elif sides.suspects:
        yield "What the suspects were doing, or which line of the code made the call."
    elif not sides.typical.site:
        yield "Which line of the code made the call."
    if sides.silent:
        yield "Whether a silent rank was waiting too, and was stopped before it could report."
    if not sides.size:
        yield "How many ranks the job had: ranks above the highest one named here would be silent too."
    if sides.subgroup:
        yield "Which ranks belong together: the timeout is in a subgroup, and ranks outside it are rightly silent."
    if evidence.nameless:
        yield "Which rank wrote the reports that carry no rank."
    if evidence.first(Message.MERGED):
        yield "Which ranks Ray folded into one line. Set RAY_DEDUP_LOGS=0 to see them all."
