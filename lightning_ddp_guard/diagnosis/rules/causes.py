"""Why ranks came to disagree, and the fix. One small function for each cause; the first that fits is taken."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lightning_ddp_guard.diagnosis.pairing import Divergence, Side
from lightning_ddp_guard.diagnosis.rules.evidence import last_call, who
from lightning_ddp_guard.records.state import Call, RankState

_EVALUATION = ("sanity", "validation", "test", "predict")
_REPAIR = "ValSyncCheck() repairs this: add it to the Trainer's callbacks."
_RAGGED = f"A list state of the metric is empty on some ranks, or differs in length. {_REPAIR}"
_NEXT_BATCH = "the next training batch"
_FIELDS = {"dtype": "dtypes", "count": "sizes", "root": "roots", "reduction": "reductions", "name": "names"}


@dataclass(frozen=True)
class Cause:
    culprits: Sequence[RankState]
    summary: str
    advice: str
    stage: str = ""  # where the fault lies, if not where the culprit made its call
    at: Call | None = None


def explain(divergence: Divergence, odd: Sequence[Side]) -> Cause:
    """``odd`` holds the sides that a count of heads would blame."""
    causes = (rule(divergence, odd) for rule in _RULES)
    return next((cause for cause in causes if cause), None) or _extra_or_skipped(divergence, odd)


def explain_absence(
    gone: Sequence[RankState], waiters: Sequence[RankState], waiter: RankState, call: Call | None
) -> Cause:
    """``gone`` have returned from the guarded call. ``waiter``, one of ``waiters``, is in ``call``."""
    if call and (cause := _out_of_batches(gone, waiter, call) or _without_batches(gone, [waiter], call)):
        return cause
    # Before Lightning had a SIGTERM broadcast, a new epoch's first collective was in backward.
    if call and (call.via == _NEXT_BATCH or (call.via == "backward" and call.batch == 0)):
        return _stopped(gone)
    advice = _absence_advice(call, last_call(gone[0]))
    if len(waiters) < len(gone):
        return Cause(waiters, f"{who(waiters)} called a collective that the other ranks did not", advice)
    culprits = gone if len(gone) < len(waiters) else [*gone, *waiters]
    return Cause(culprits, f"{who(gone)} finished without a collective that {who(waiters)} called", advice)


def _absence_advice(call: Call | None, last_of_the_gone: Call | None) -> str:
    general = "Every rank must make every collective. Look for a return, break or `if` that depends on the rank."
    if call is None:
        return general
    is_metric = call.via == "compute()" or (call.via == "self.log" and call.name.startswith("self."))
    if is_metric and last_of_the_gone and (last_of_the_gone.name, last_of_the_gone.epoch) == (call.name, call.epoch):
        return _RAGGED
    if call.via == "self.log":
        return f"Only some ranks log {call.name!r} with sync_dist. {_REPAIR}"
    return _ONE_SIDED.get(call.via, general)


def _states(sides: Sequence[Side]) -> list[RankState]:
    return [state for side in sides for state in side.states]


def ran_out(divergence: Divergence) -> Cause | None:
    everyone = _states(divergence.sides)
    for side in divergence.sides:
        others = [state for other in divergence.sides if other is not side for state in other.states]
        cause = _out_of_batches(others, side.states[0], side.call) or _without_batches(everyone, side.states, side.call)
        if cause:
            return cause
    return None


def _out_of_batches(others: Sequence[RankState], waiter: RankState, call: Call) -> Cause | None:
    """``waiter`` is in a batch of a pass that some of ``others`` have finished."""
    if call.batch is None:
        return None
    if call.stage == "train":
        short = [state for state in others if state.train_passes > waiter.train_passes]
        short = [state for state in short if state.train_batches <= call.batch or state.epoch != call.epoch]
        if not short:
            return None
        advice = (
            "Every rank must take the same number of training steps. Make the shards equal, or set "
            "limit_train_batches to the length of the shortest."
        )
        summary = f"{who(short)} ran out of training batches after {short[0].train_batches}, while others went on"
        return Cause(short, summary, advice, "train", call)
    short = [state for state in others if state.eval_passes > waiter.eval_passes]
    short = [state for state in short if state.eval_batches <= waiter.batches]
    if call.stage not in _EVALUATION or not short:
        return None
    if call.via in ("self.log", "DDP"):
        advice = f"The shards are uneven, and {call.via} syncs in each step. {_REPAIR}"
    else:
        advice = (
            "A collective in a step needs the same number of batches on every rank. Keep the outputs and call "
            "gather_all() once at the end of the epoch, or make the shards equal."
        )
    summary = f"{who(short)} ran out of {call.stage} batches after {short[0].eval_batches}, while others went on"
    return Cause(short, summary, advice, call.stage, call)


def _without_batches(states: Sequence[RankState], fed: Sequence[RankState], call: Call) -> Cause | None:
    """A rank with an empty shard logs nothing, so it has nothing to sync at the end of the pass."""
    if call.via != "self.log" or call.stage not in _EVALUATION or not any(state.eval_batches for state in fed):
        return None
    empty = [state for state in states if state.eval_passes >= fed[0].eval_passes and state.eval_batches == 0]
    if not empty:
        return None
    summary = f"{who(empty)} had no {call.stage} batch, and so did not log {call.name!r}"
    return Cause(empty, summary, f"Its shard is empty. {_REPAIR}", call.stage, call)


def _skipped_in_a_batch(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    """All are at the same line, but some are a batch further: they left the call out, or the others made it twice."""
    calls = [side.call for side in divergence.sides]
    batches = [call.batch for call in calls if call.batch is not None]
    alike = len({(call.op, call.name, call.site, call.stage, call.epoch) for call in calls}) == 1
    if not alike or len(batches) < len(calls) or len(set(batches)) == 1:
        return None
    earliest = next(call for call in calls if call.batch == min(batches))
    ahead = _states([side for side in divergence.sides if side.call.batch != earliest.batch])
    if len(odd) < len(calls) and _states(odd) != ahead:
        return None  # a few made an extra call
    summary = f"{who(ahead)} skipped a collective that the other ranks called in batch {earliest.batch}"
    advice = "Every rank must make the call in every step. Look for a return or an `if` that depends on the batch."
    if earliest.via == "self.log" and earliest.stage in _EVALUATION:
        advice += f" {_REPAIR}"
    return Cause(_states(odd), summary, advice, at=earliest)


def _stopped_alone(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    going_on = [side for side in divergence.sides if side.call.stage == "train" and side.call.batch is not None]
    done = [side for side in divergence.sides if side.call.hook in ("on_train_end", "on_fit_end", "teardown")]
    return _stopped(_states(done)) if going_on and done else None


def _stopped(states: Sequence[RankState]) -> Cause:
    advice = f"Set trainer.should_stop on every rank, or on none. If it is set in validation, {_REPAIR}"
    return Cause(states, f"{who(states)} stopped training while the other ranks went on", advice)


def _metric_states_differ(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    calls = [side.call for side in divergence.sides]
    if divergence.field not in ("dtype", "count") or not all(
        call.via in ("compute()", "self.log") and call.op == "all_gather" for call in calls
    ):
        return None
    summary = f"the state of the metric {calls[0].name!r} has different {_FIELDS[divergence.field]} on {_on(odd)}"
    return Cause(_states(odd), summary, _RAGGED)


def _logged_values_differ(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    calls = [side.call for side in divergence.sides]
    logged = [call for call in calls if call.via == "self.log"]
    if not logged or any(call.site and call.via not in ("self.log", "compute()") for call in calls):
        return None
    if divergence.field not in ("op", "name") or (
        divergence.field == "op" and len(odd) < len(calls) and any(side.call.via == "compute()" for side in odd)
    ):
        return None
    names = " and ".join(repr(name) for name in list(dict.fromkeys(call.name for call in calls if call.name))[:3])
    if all(call.via in ("self.log", "compute()") for call in calls):
        summary = f"the ranks were about to mix up different logged values: {names}"
    else:
        summary = f"only some ranks sync the logged value {logged[0].name!r}"
    in_step = any(call.stage == "train" and call.batch is not None for call in logged)
    fix = "In a training step, log the same keys in the same order on every rank." if in_step else _REPAIR
    return Cause(_states(odd), summary, f"Lightning pairs synced values by their order, not by their names. {fix}")


def _arguments_differ(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    calls = [side.call for side in divergence.sides]
    if divergence.field in ("op", "name") or len({call.via for call in calls}) > 1:
        return None
    advice = {
        "count": "The tensors must have the same size on every rank. To join outputs of different lengths, use "
        "gather_all().",
        "dtype": "Cast the tensor to one dtype on every rank. An empty list, for one, becomes float32.",
    }.get(divergence.field, f"Pass the same {divergence.field} on every rank.")
    return Cause(
        _states(odd), f"{calls[0].op} was called with different {_FIELDS[divergence.field]} on {_on(odd)}", advice
    )


_ONE_SIDED = {
    "compute()": "compute() gathers from every rank. Call it on all ranks and print on rank 0.",
    "save_checkpoint": "save_checkpoint() ends in a barrier. Call it on all ranks: only rank 0 writes the file.",
    "backward": "Every rank must run backward in every step. To skip a batch, multiply its loss by zero.",
}


def _extra_or_skipped(divergence: Divergence, odd: Sequence[Side]) -> Cause:
    culprits = _states(odd)
    sides = [*odd, *divergence.sides]
    advice = next((_ONE_SIDED[side.call.via] for side in sides if side.call.via in _ONE_SIDED), None) or (
        "Every rank must make the same collectives in the same order. Look for an `if` on the rank or the data, "
        "or a @rank_zero_only, around the line shown."
    )
    if all(side.call.via == "compute()" for side in sides):
        advice = f"Call compute() for the same metrics in the same order. If a list state differs in length, {_REPAIR}"
    elif not any(side.call.site for side in sides) and advice not in _ONE_SIDED.values():
        advice = (
            "Lightning's own calls differ, so the ranks took different decisions: on should_stop, a checkpoint, or "
            f"whether to validate. If a logged value or should_stop differs between ranks, {_REPAIR}"
        )
    if len(odd) == len(divergence.sides):
        return Cause(culprits, f"{_on(odd)} called different collectives", advice)
    if not any(side.call.site for side in odd) and any(side.call.site for side in sides):
        return Cause(culprits, f"{who(culprits)} skipped a collective that the other ranks called", advice)
    return Cause(culprits, f"{who(culprits)} called a collective that the other ranks did not", advice)


def _on(odd: Sequence[Side]) -> str:
    return " and ".join(who(side.states) for side in odd) if len(odd) <= 2 else who(_states(odd))


_RULES: tuple[Callable[[Divergence, Sequence[Side]], Cause | None], ...] = (
    _skipped_in_a_batch,
    _stopped_alone,
    _metric_states_differ,
    _logged_values_differ,
    _arguments_differ,
)
