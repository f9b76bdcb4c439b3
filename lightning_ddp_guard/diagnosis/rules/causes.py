"""Why ranks came to disagree, and the fix.

There is one small function for each cause, which returns None if the evidence does not fit it. ``explain`` takes the
first that fits. Throughout, ``odd`` holds the sides that a count of heads would blame: all but the largest, or all of
them in a tie.
"""

from collections.abc import Sequence

from lightning_ddp_guard.diagnosis.pairing import Divergence, Field, Side, states_of
from lightning_ddp_guard.diagnosis.rules import loops, plain
from lightning_ddp_guard.diagnosis.rules.evidence import Cause, States, who
from lightning_ddp_guard.records import Call, Caller, RankState, Stage

_METRIC_CALLERS = (Caller.LOG, Caller.COMPUTE)
_RAGGED = "A list state of the metric is empty on some ranks, or differs in length. Update it equally often on all."
_SAME_CALLS = "Every rank must make the same collectives in the same order."
_APART = (
    "The ranks are at different places in Lightning's loops, and the cause is unknown. Look for Trainer arguments, "
    "callbacks or loaders that differ between ranks."
)
_PLURALS = {Field.DTYPE: "dtypes", Field.COUNT: "sizes", Field.ROOT: "roots", Field.REDUCTION: "reductions"}
# The advice for a call that only some ranks make, by its caller.
_ONE_SIDED: dict[str, str] = {
    Caller.COMPUTE: "compute() gathers from every rank. Call it on all ranks and print on rank 0.",
    Caller.SAVE_CHECKPOINT: "save_checkpoint() ends in a barrier. Call it on all ranks: only rank 0 writes the file.",
    Caller.FULL_WEIGHTS: "Putting sharded weights together takes every rank. Do it on all ranks, and use the result on "
    "rank 0.",
    Caller.SHARDED_BLOCK: "A sharded block gathers its weights from all ranks each time it runs, so all must run "
    "the same blocks equally often. Where a batch has nothing for a block, run it on a dummy input and multiply the "
    "result by zero. When generating, go on until every rank has finished, as with generate(synced_gpus=True).",
}


def explain(divergence: Divergence, odd: Sequence[Side]) -> Cause:
    """Why the ranks made different calls."""
    sharded = (_full_weights_alone, _blocks_differ)
    training = (plain.out_of_step, loops.stopped_alone, loops.backward_left_out)
    others = (_metric_states_differ, _logged_values_differ, _arguments_differ, _exchange_out_of_turn)
    for rule in (_on_the_wrong_device, *sharded, _skipped_in_a_batch, *training, *others):
        if cause := rule(divergence, odd):
            return cause
    return _extra_or_skipped(divergence, odd)


def explain_absence(gone: States, waiters: States, waiter: RankState) -> Cause:
    """Why ``gone`` returned from the guarded call while ``waiter``, one of ``waiters``, is in a collective."""
    if cause := plain.finished_early(gone, waiters, waiter):
        return cause
    if call := waiter.last_call:
        if cause := loops.out_of_batches(gone, waiter, call) or loops.without_batches(gone, [waiter], call):
            return cause
        # With no SIGTERM broadcast, a batch's first collective is TrainSyncCheck's, or that of backward.
        is_checks = call.via == Caller.GUARD and call.stage == Stage.TRAIN and call.batch is not None
        if call.via == Caller.NEXT_BATCH or is_checks or (call.via == Caller.BACKWARD and call.batch == 0):
            return loops.stopped(gone)
        if call.via == Caller.BACKWARD and (cause := loops.fewer_backwards(gone, waiter, call)):
            return cause
        if call.via == Caller.GUARD:
            summary = f"{who(gone)} finished while {who(waiters)} waited in an exchange of ddp-guard's own"
            return Cause(gone, summary, _APART)
    advice, repaired = _absence_advice(call, gone[0].last_call)
    if len(waiters) < len(gone):
        summary = f"{who(waiters)} called a collective that the other ranks did not"
        return Cause(waiters, summary, advice, repaired=repaired)
    culprits = gone if len(gone) < len(waiters) else [*gone, *waiters]
    summary = f"{who(gone)} finished without a collective that {who(waiters)} called"
    return Cause(culprits, summary, advice, repaired=repaired)


def _absence_advice(call: Call | None, last_of_the_gone: Call | None) -> tuple[str, str]:
    """The advice, and what ValSyncCheck would repair."""
    general = "Every rank must make every collective. Look for a return, break or `if` that depends on the rank."
    if call is None:
        return general, ""
    is_metric = call.via == Caller.COMPUTE or (call.via == Caller.LOG and call.name.startswith("self."))
    if is_metric and last_of_the_gone and (last_of_the_gone.name, last_of_the_gone.epoch) == (call.name, call.epoch):
        return _RAGGED, "this"
    if call.via == Caller.LOG:
        return f"Only some ranks log {call.name!r} with sync_dist. Log it on all.", "this"
    return _ONE_SIDED.get(call.via, general), ""


def _on_the_wrong_device(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    """Some ranks pass a tensor that the backend would refuse. They are the culprits, however many they are."""
    refused = [side for side in divergence.sides if side.call.has_backend is False]
    if divergence.field != Field.HAS_BACKEND or not refused:
        return None
    call = refused[0].call
    summary = f"{who(states_of(refused))} passed {call.op} a tensor on {call.device}, which the backend does not take"
    advice = (
        "Make the tensor on the rank's device, as with device=self.device. Look for a value that is made up where a "
        "rank has no data, such as torch.tensor(0.0)."
    )
    return Cause(states_of(refused), summary, advice)


def _full_weights_alone(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    """Some ranks ask for weights that all hold a part of. They are the culprits, however many they are."""
    asking = [side for side in divergence.sides if side.call.via == Caller.FULL_WEIGHTS]
    if not asking or len(asking) == len(divergence.sides):
        return None
    summary = f"{who(states_of(asking))} asked for the full weights, and the other ranks did not"
    return Cause(states_of(asking), summary, _ONE_SIDED[Caller.FULL_WEIGHTS])


def _blocks_differ(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    """Some ranks run a sharded block where others run another, have gone on to a later batch, or do something else."""
    usual = max(divergence.sides, key=lambda side: (side not in odd, side.call.via == Caller.SHARDED_BLOCK))
    other = next(side for side in (*odd, *divergence.sides) if side is not usual)
    culprits, advice = states_of(odd), _ONE_SIDED[Caller.SHARDED_BLOCK]
    if Caller.SHARDED_BLOCK not in (usual.call.via, other.call.via) or (other.call.site and not other.call.name):
        return None  # a collective of the user's own is the likelier cause
    if usual.call.via != Caller.SHARDED_BLOCK:
        return Cause(culprits, f"{who(other.states)} came to the block {other.call.name} out of turn", advice)
    block = usual.call.name
    if None not in (usual.call.batch, other.call.batch) and (usual.call.batch or 0) > (other.call.batch or 0):
        summary = f"{who(other.states)} ran the block {other.call.name} again when the others had finished the batch"
        return Cause(culprits, summary, advice)
    summary = f"{who(other.states)} did not run the block {block} when {who(usual.states)} did"
    return Cause(culprits, summary, advice, at=usual.call)


def _skipped_in_a_batch(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    """All are at the same line, but some are a batch further: they left the call out, or the others made it twice."""
    calls = divergence.calls
    places = {(call.op, call.name, call.site, call.stage, call.epoch) for call in calls}
    batches = {call.batch for call in calls}
    if len(places) > 1 or None in batches or len(batches) == 1 or calls[0].via == Caller.GUARD:
        return None
    earliest = min(calls, key=lambda call: call.batch or 0)
    ahead = states_of(side for side in divergence.sides if side.call.batch != earliest.batch)
    if len(odd) < len(calls) and states_of(odd) != ahead:
        return None  # a few made an extra call
    summary = f"{who(ahead)} skipped a collective that the other ranks called in batch {earliest.batch}"
    advice = "Every rank must make the call in every step. Look for a return or an `if` that depends on the batch."
    repaired = "this" if earliest.via == Caller.LOG and earliest.stage in loops.EVALUATION else ""
    return Cause(states_of(odd), summary, advice, earliest, repaired)


def _metric_states_differ(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    """All gather a metric's state, but not with the same dtype or size."""
    all_gather = all(call.via in _METRIC_CALLERS and call.op == "all_gather" for call in divergence.calls)
    if not all_gather or divergence.field not in (Field.DTYPE, Field.COUNT):
        return None
    state = f"the state of the metric {divergence.calls[0].name!r}"
    return Cause(
        states_of(odd), f"{state} has different {_PLURALS[divergence.field]} on {_on(odd)}", _RAGGED, repaired="this"
    )


def _logged_values_differ(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    """One rank's synced value would pair with another value, or with a call of Lightning's own."""
    calls = divergence.calls
    logged = [call for call in calls if call.via == Caller.LOG]
    others = [call for call in calls if call.via not in _METRIC_CALLERS]
    if not logged or any(call.site for call in others) or divergence.field not in (Field.OP, Field.NAME):
        return None
    if divergence.field == Field.OP and len(odd) < len(calls) and any(side.call.via == Caller.COMPUTE for side in odd):
        return None  # a few called compute() on their own
    if others:
        summary = f"only some ranks sync the logged value {logged[0].name!r}"
    else:
        names = list(dict.fromkeys(repr(call.name) for call in calls if call.name))
        summary = f"the ranks were about to mix up different logged values: {' and '.join(names[:3])}"
    in_step = any(call.stage == Stage.TRAIN and call.batch is not None for call in logged)
    advice = (
        "Lightning pairs synced values by their order, not by their names. Log the same keys in the same order on "
        "every rank."
    )
    if all(call.hook == "training_step" for call in logged):
        return Cause(states_of(odd), summary, advice, in_training="pairs those of training_step by name")
    return Cause(states_of(odd), summary, advice, repaired="" if in_step else "this")


def _arguments_differ(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    """All make the same call, but with another dtype, size, root or reduction."""
    calls, field = divergence.calls, divergence.field
    if field not in _PLURALS or len({call.via for call in calls}) > 1 or calls[0].via == Caller.GUARD:
        return None
    advice = {
        Field.COUNT: "The tensors must have the same size on every rank. To join outputs of different lengths, use "
        "gather_all().",
        Field.DTYPE: "Cast the tensor to one dtype on every rank. An empty list, for one, becomes float32.",
    }.get(field, f"Pass the same {field} on every rank.")
    return Cause(states_of(odd), f"{calls[0].op} was called with different {_PLURALS[field]} on {_on(odd)}", advice)


def _exchange_out_of_turn(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    """The odd ranks made no call of the user's: they have come to an exchange of the guard's, and the rest have not."""
    if any(side.call.via != Caller.GUARD for side in odd):
        return None
    culprits, others = states_of(odd), [call for call in divergence.calls if call.via != Caller.GUARD]
    if any(call.site for call in others):
        advice, repaired = _order_advice(others)
        summary = f"{who(culprits)} skipped a collective that the other ranks called"
        return Cause(culprits, summary, advice, repaired=repaired)
    summary = f"{_on(odd)} came to an exchange of ddp-guard's own out of turn"
    if any(side.call.site for side in odd):
        return Cause(culprits, summary, "The line shown reads synced values, which takes every rank. Run it on all.")
    return Cause(culprits, summary, _APART)


def _extra_or_skipped(divergence: Divergence, odd: Sequence[Side]) -> Cause:
    """What is left when no other cause fits. A call with a line of the user's is taken to be the one in question."""
    culprits, calls = states_of(odd), [side.call for side in (*odd, *divergence.sides)]
    advice, repaired = _order_advice([call for call in calls if call.via != Caller.GUARD])
    if any(side.call.via == Caller.GUARD for side in odd):
        callers = states_of(side for side in odd if side.call.via != Caller.GUARD)
        summary = f"{who(callers)} called a collective that the other ranks did not"
    elif len(odd) == len(divergence.sides):
        summary = f"{_on(odd)} called different collectives"
    elif not any(side.call.site for side in odd) and any(call.site for call in calls):
        summary = f"{who(culprits)} skipped a collective that the other ranks called"
    else:
        summary = f"{who(culprits)} called a collective that the other ranks did not"
    return Cause(culprits, summary, advice, repaired=repaired)


def _order_advice(calls: Sequence[Call]) -> tuple[str, str]:
    """The advice, and what ValSyncCheck would repair. ``calls`` has the culprits' first."""
    if all(call.via == Caller.COMPUTE for call in calls):
        return "Call compute() for the same metrics in the same order.", "list states that differ in length"
    for call in calls:
        if call.via in _ONE_SIDED:
            return _ONE_SIDED[call.via], ""
    if any(call.site for call in calls):
        return (
            f"{_SAME_CALLS} Look for an `if` on the rank or the data, or a @rank_zero_only, around the line shown.",
            "",
        )
    if any(call.via in (Caller.MODEL_CHECKPOINT, Caller.EARLY_STOPPING) for call in calls):
        advice = "A callback decided differently on these ranks. Log the value that it monitors on every rank."
        return advice, "a monitored value that only some ranks log"
    return _APART, ""


def _on(odd: Sequence[Side]) -> str:
    """Return ``rank 0 and rank 1`` for two sides, and one list of ranks for more."""
    if len(odd) > 2:
        return who(states_of(odd))
    return " and ".join(who(side.states) for side in odd)
