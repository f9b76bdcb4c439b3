"""The causes of a mismatch in a loop that no Trainer runs: some ranks are in a training step, and others are not."""

from collections.abc import Sequence

from lightning_ddp_guard.diagnosis.pairing import Divergence, Side, states_of
from lightning_ddp_guard.diagnosis.rules.evidence import Cause, States, who
from lightning_ddp_guard.records import Call, Caller, PlainStep, RankState

_EVEN = (
    "Every rank must take the same number of training steps. Make the shards equal, or run the loop under DDP's join()."
)
_EITHER = (
    "Every rank must make the same collectives between the same steps. Look for an `if` on the rank or the data around "
    "the line shown, for ranks with fewer batches than others, and for a no_sync() or an unused parameter on only some."
)


def is_step(call: Call) -> bool:
    """Whether the call belongs to a training step. In a forward, one of the user's own may be the fault."""
    return call.hook == PlainStep.BACKWARD or (call.hook == PlainStep.FORWARD and call.via != Caller.DIRECT)


def out_of_step(divergence: Divergence, odd: Sequence[Side]) -> Cause | None:
    """Some ranks train, while others make another call. Those are the culprits, unless they are the majority."""
    training = [side for side in divergence.sides if is_step(side.call)]
    others = [side for side in divergence.sides if side not in training]
    if not training or not others:
        return None
    if cause := _ran_out(states_of(others), training[0].states[0], training[0].call):
        return cause
    callers, trainers, op = states_of(others), states_of(training), others[0].call.op
    if all(side in odd for side in others):
        return Cause(callers, f"{who(callers)} called {op} while {who(trainers)} took a training step", _EITHER)
    return Cause(states_of(odd), f"{who(trainers)} took a training step while {who(callers)} called {op}", _EITHER)


def finished_early(gone: States, waiters: States, waiter: RankState) -> Cause | None:
    """``gone`` have returned, and the first call that they lack belongs to a training step."""
    call = waiter.call_at(min(state.reached for state in gone))
    if call is None or not is_step(call):
        return None
    if cause := _ran_out(gone, waiter, call):
        return cause
    if len(waiters) < len(gone):
        return Cause(waiters, f"{who(waiters)} went on training when the other ranks had finished", _EVEN, call)
    return Cause(gone, f"{who(gone)} finished while {who(waiters)} went on training", _EVEN, call)


def _ran_out(others: States, training: RankState, call: Call) -> Cause | None:
    """Their loaders were seen to end sooner. They are the culprits, however many they are."""
    steps = training.backwards + (call.hook == PlainStep.FORWARD)
    epochs = training.train_passes, -training.train_batches
    short = [each for each in others if each.backwards < steps and (each.train_passes, -each.train_batches) > epochs]
    if not short:
        return None
    summary = f"{who(short)} ran out of training batches after {short[0].train_batches}, while others went on"
    return Cause(short, summary, _EVEN, call)
