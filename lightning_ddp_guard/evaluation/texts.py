"""``self.all_gather`` gathers tensors and numbers, and hands any text back as it came."""

import os
from typing import Any

from torch import Tensor

from lightning_ddp_guard.compat.lightning.gathers import leaves, on_all_gather
from lightning_ddp_guard.compat.lightning.results import users_line
from lightning_ddp_guard.loop import Order, Scope, Span, Subscriber
from lightning_ddp_guard.records import Finding, Stage, group_by
from lightning_ddp_guard.syncing.reporter import Reporter


def ungathered_text(result: Any) -> str | None:
    """A text that was meant to be gathered: one of several in its field, or in a result with no tensor at all.

    A single text beside tensors is a label, such as the name of the stage.
    """
    found = list(leaves(result))
    texts = [(field, str(leaf)) for field, leaf in found if isinstance(leaf, str | bytes | os.PathLike)]
    has_tensors = any(isinstance(leaf, Tensor) for _, leaf in found)
    fields = group_by(texts, lambda text: text[0]).values()
    return next((field[0][1] for field in fields if len(set(field)) > 1 or not has_tensors), None)


class UngatheredTexts(Subscriber):
    """Reports the first such call, once its pass or epoch is over: a step that prints would seem to leave a trace."""

    order = Order.EVALUATION

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._has_found = reporter, False
        self._unreported: list[Finding] = []

    def follow(self, scope: Scope) -> None:
        on_all_gather(scope.patches, scope.trainer, self._observe)
        scope.subscribe(self)

    def _observe(self, _: Any, result: Any) -> None:
        if not self._has_found and (text := ungathered_text(result)) is not None:
            summary = f"self.all_gather handed back texts such as {text[:40]!r} as they came, so each rank has its own."
            fix = "It gathers only tensors and numbers. For texts, use gather_all() or dist.all_gather_object()."
            self._has_found = True
            self._unreported.append(Finding("not-gathered", summary, fix, location=users_line(), certain=False))

    def evaluating(self, owner: Any) -> Span:
        return self.ending_epoch()

    def ending_epoch(self) -> Span:
        yield None
        findings, self._unreported = self._unreported, []
        self._reporter.findings(Stage.VALIDATION, findings)
