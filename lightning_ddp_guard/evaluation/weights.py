"""Do the ranks evaluate the same weights? A hook may swap in an average that only rank 0 has kept."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch

from lightning_ddp_guard.evaluation.context import EvaluationContext
from lightning_ddp_guard.loop import Order, Scope, Span, Subscriber
from lightning_ddp_guard.records import Finding, name_ranks
from lightning_ddp_guard.syncing.replicas import ReplicaSample, Sums, differing


class EvaluatedWeights(Subscriber):
    """Samples what one pass evaluates: the trainable parameters after its first hooks, and the frozen ones that run.

    ``before`` has every rank's sample from before those hooks.
    """

    order = Order.EVALUATION

    def __init__(self, state: EvaluationContext, before: Sequence[ReplicaSample | None]) -> None:
        self.sums: Sums = {}
        self._hooks = contextlib.ExitStack()
        self._state, self._before = state, [sample for sample in before if sample is not None]

    def follow(self, scope: Scope) -> None:
        """Only a layer whose frozen parameters differ gets a hook."""
        if not self._before:
            return
        scope.subscribe(self)
        scope.push(self._hooks)
        trainer, first = scope.trainer, self._before[0]
        own = self._before[trainer.global_rank].frozen
        for name in own.keys() & {name for other in self._before for name in differing(first.frozen, other.frozen)}:
            layer = trainer.lightning_module.get_submodule(name.rpartition(".")[0])
            # A module with children may run without that parameter, and a scripted one takes no hook.
            if not [*layer.children()] and not isinstance(layer, torch.jit.ScriptModule):
                hook = functools.partial(_ran, self.sums, name, own[name])
                self._hooks.enter_context(layer.register_forward_pre_hook(hook))

    def starting_pass(self) -> Span:
        yield None
        if sample := self._state.sample_replica():
            self.sums |= sample.sums

    def stop(self) -> None:
        """The batches have ended, and the hooks that follow may save the module."""
        self._hooks.close()

    def findings(self, everyone: Sequence[Sums]) -> Iterator[Finding]:
        """Parameters that had drifted apart before the pass have a finding already."""
        drifted = {name for other in self._before for name in differing(self._before[0].sums, other.sums)}
        return weights_differ(everyone, drifted, is_certain=self._state.trainer.state.fn == "fit")


def _ran(sums: Sums, name: str, own: tuple[float, float], *_: object) -> None:
    sums[name] = own


def weights_differ(everyone: Sequence[Sums], known: set[str], *, is_certain: bool) -> Iterator[Finding]:
    """Outside ``fit``, each rank may be meant to score a model of its own."""
    names = {rank: sorted(set(differing(everyone[0], theirs)) - known) for rank, theirs in enumerate(everyone)}
    if ranks := [rank for rank in names if names[rank]]:
        summary = f"The weights that {name_ranks(ranks)} evaluated are not rank 0's: {names[ranks[0]][0]!r} differs."
        fix = (
            "The scores mix different models. If a hook swaps in other weights, or the module keeps a moving average, "
            "do so on every rank. strategy.broadcast() changes nothing in place: use what it returns."
        )
        yield Finding("replicas-differ", summary, fix, ranks=tuple(ranks), certain=is_certain)
