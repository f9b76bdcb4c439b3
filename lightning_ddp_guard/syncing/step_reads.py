"""Gives a script the synced values of an evaluation step, if it reads them before the pass has ended.

The ranks do not step together, so each keeps its values. A reader asks for those of its own step, and the others answer
when they read too, or once their batches have ended. Values pair by how often their key was logged, as in Lightning.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from lightning_ddp_guard.compat.lightning.results import Results
from lightning_ddp_guard.compat.torch.c10d import collectives_made
from lightning_ddp_guard.loop import Order, Proceed, Scope, Span, Subscriber
from lightning_ddp_guard.syncing.exchange import exchange, to_floats

Question = dict[str, int]  # by key, how often the reader has logged it


class StepReads(Subscriber):
    """Keeps one pass's per-step values, and answers reads of ``trainer.logged_metrics``."""

    order = Order.EVALUATION
    _ask: Callable[[Question], Sequence[Question] | None]

    def __init__(self, results: Results, reduce: Callable[[str, Any], Any]) -> None:
        self.just_logged: str | None = None
        self._results, self._reduce = results, reduce
        self._values: defaultdict[str, list[Tensor]] = defaultdict(list)
        self._answers: list[dict[tuple[str, int], float]] = []  # each rank's, to the latest questions
        self._synced: dict[str, Tensor] = {}  # by label
        self._is_stale = self._has_collectives = False
        self._count_before: int | None = None  # of the collectives, before the batch in progress

    def follow(self, scope: Scope, ask: Callable[[Question], Sequence[Question] | None]) -> None:
        """``ask`` returns the questions of all who asked with it, or None if nobody could answer."""
        deferred = scope.deferred_sync(self._results)
        scope.patches.set(deferred, "run", self._keep)
        scope.patches.set(deferred, "is_due", True)
        scope.patches.set(self, "_ask", ask)
        scope.subscribe(self)

    def evaluation_batch(self, batch: Any, index: int, loader: int) -> Span:
        self._count_before = collectives_made()
        yield None
        self._has_collectives |= collectives_made() != self._count_before
        self._count_before = None

    def read_logged_values(self, proceed: Proceed) -> Any:
        values = proceed()
        if self._count_before is None or not self._values:
            return values
        # A question could not pair with a collective that the others make in their next step.
        self._has_collectives |= collectives_made() != self._count_before
        if self._has_collectives:
            return values
        if self._is_stale:
            self._sync()
            self._is_stale, self._count_before = False, collectives_made()
        return values | self._synced  # a copy: the row for the logger keeps this rank's own

    def answer(self, questions: Sequence[Question]) -> None:
        """A collective."""
        asked = {(key, count) for question in questions for key, count in question.items()}
        known = [(key, count) for key, count in asked if count <= len(self._values.get(key, ()))]
        values = to_floats([self._values[key][count - 1] for key, count in known])
        self._answers = exchange("the values of a step", dict(zip(known, values, strict=True)))

    def _keep(self) -> None:
        key, self.just_logged = self.just_logged, None
        if key is not None:
            self._values[key].append(self._results.step_value(key))
            self._is_stale = True

    def _sync(self) -> None:
        """Ask again for as long as another reader has yet to get this far."""
        mine = {key: len(values) for key, values in self._values.items()}
        while (questions := self._ask(mine)) is not None:
            if all(sum(question.values()) >= sum(mine.values()) for question in questions):
                break
        else:
            return
        for key, count in mine.items():
            call = self._results.log_call(key)
            if call.logger:
                values = np.array([theirs[key, count] for theirs in self._answers if (key, count) in theirs])
                value = float(self._reduce(call.reduction, values))
                self._synced[call.label("_step")] = self._values[key][-1].new_tensor(value)
