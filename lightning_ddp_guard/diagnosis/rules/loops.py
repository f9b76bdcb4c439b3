"""The causes of a mismatch that lie in the loops: some ranks ran out of batches, stopped, or left out a backward."""

from collections.abc import Sequence

from lightning_ddp_guard.diagnosis.pairing import Divergence, Side, states_of
from lightning_ddp_guard.diagnosis.rules.evidence import Cause, States, who
from lightning_ddp_guard.records import Call, Caller, RankState, Stage, name_site

EVALUATION = (Stage.SANITY, Stage.VALIDATION, Stage.TEST, Stage.PREDICT)


def ran_out(divergence: Divergence) -> Cause | None:
    """Some ranks had fewer batches than others. They are the culprits, however many they are."""
    for side in divergence.sides:
        others = states_of(other for other in divergence.sides if other is not side)
        if cause := out_of_batches(others, side.states[0], side.call):
            return cause
        if cause := without_batches(states_of(divergence.sides), side.states, side.call):
            return cause
    return None


def out_of_batches(others: States, waiter: RankState, call: Call) -> Cause | None:
    """``waiter`` is in a batch of a pass that some of ``others`` have finished."""
    if call.batch is None:
        return None
    if call.stage == Stage.TRAIN:
        short = [state for state in others if state.train_passes > waiter.train_passes]
        short = [state for state in short if state.train_batches <= call.batch or state.epoch != call.epoch]
        if not short:
            return None
        advice = (
            "Every rank must take the same number of training steps. Make the shards equal, or set "
            "limit_train_batches to the length of the shortest."
        )
        summary = f"{who(short)} ran out of training batches after {short[0].train_batches}, while others went on"
        return Cause(short, summary, advice, at=call, in_training="keeps ranks with uneven data in step")
    short = [state for state in others if state.eval_passes > waiter.eval_passes]
    short = [state for state in short if state.eval_batches <= waiter.batches]
    if call.stage not in EVALUATION or not short:
        return None
    repaired = "this"
    if call.via == Caller.SHARDED_BLOCK:
        advice = "Each forward gathers weights from every rank, so the shards must be equal."
    elif call.via in (Caller.LOG, Caller.DDP):
        advice = f"{call.via} syncs in each step, so the shards must be equal."
    else:
        repaired = ""
        advice = (
            "A collective in a step needs the same number of batches on every rank. Keep the outputs and call "
            "gather_all() once at the end of the epoch, or make the shards equal."
        )
    summary = f"{who(short)} ran out of {call.stage} batches after {short[0].eval_batches}, while others went on"
    return Cause(short, summary, advice, call, repaired)


def without_batches(states: States, fed: States, call: Call) -> Cause | None:
    """A rank with an empty shard logs nothing, so it has nothing to sync at the end of the pass."""
    if call.via != Caller.LOG or call.stage not in EVALUATION or not any(state.eval_batches for state in fed):
        return None
    empty = [state for state in states if state.eval_passes >= fed[0].eval_passes and state.eval_batches == 0]
    if not empty:
        return None
    summary = f"{who(empty)} had no {call.stage} batch, and so did not log {call.name!r}"
    return Cause(empty, summary, "Its shard is empty. Give every rank at least one batch.", call, "this")


def stopped_alone(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    """Some ranks are in a training batch while others are in the hooks that end ``fit``."""
    going_on = any(call.stage == Stage.TRAIN and call.batch is not None for call in divergence.calls)
    done = [side for side in divergence.sides if side.call.hook in ("on_train_end", "on_fit_end", "teardown")]
    return stopped(states_of(done)) if going_on and done else None


def stopped(states: States) -> Cause:
    summary = f"{who(states)} stopped training while the other ranks went on"
    if any(state.facts.should_stop for state in states):
        advice = "Set trainer.should_stop on every rank, or on none."
        return Cause(states, summary, advice, repaired="a stop that is set in validation")
    advice = "The cause is unknown. Check that max_epochs, max_steps and the loaders' lengths are alike on every rank."
    return Cause(states, summary, advice)


def backward_left_out(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    """Some ranks reduce gradients, and others have gone on without."""
    reducing = next((side for side in divergence.sides if side.call.via == Caller.BACKWARD), None)
    if reducing is None:
        return None
    past = [side for side in divergence.sides if not _may_yet_reduce(side, reducing)]
    return fewer_backwards(states_of(past), reducing.states[0], reducing.call)


def _may_yet_reduce(side: Side, reducing: Side) -> bool:
    """At a collective of the user's in the same batch, or as the epoch starts, backward is still to come."""
    is_starting = side.call.hook in ("on_train_start", "on_train_epoch_start") and reducing.call.batch == 0
    return side.call.site is not None and (is_starting or side.call.batch == reducing.call.batch)


def fewer_backwards(states: States, reducing: RankState, call: Call) -> Cause | None:
    fewer = [state for state in states if state.backwards < reducing.backwards]
    if not fewer:
        return None
    if site := fewer[0].facts.plain_backward:
        summary = f"{who(fewer)} called backward() at {name_site(site)}, where other ranks used manual_backward"
        advice = "Only self.manual_backward(loss) lets DDP average the gradients. Use it in place of loss.backward()."
        return Cause(fewer, summary, advice, at=call)
    advice = "Every rank must run backward in every step. To skip a batch, multiply its loss by zero."
    return Cause(fewer, f"{who(fewer)} skipped a backward that other ranks ran", advice, at=call)
