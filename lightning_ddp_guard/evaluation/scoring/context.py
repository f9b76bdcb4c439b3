"""The state of a reading: what it has found so far, and where in the user's code it stands."""

import ast
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

from lightning_ddp_guard.evaluation.scoring.values import Logged, Misuse, Place, Span, Value
from lightning_ddp_guard.records import Location


@dataclass
class Trace:
    """What has become of the samples in the code read so far."""

    module: Any
    dataset_sizes: frozenset[int] = frozenset()  # of the loaders whose samples are dealt to the ranks in turn
    kept: dict[Place, Value] = field(default_factory=dict)  # between the hooks
    predictions: Value = field(default_factory=Value)  # what Trainer.predict returns
    logged: list[Logged] = field(default_factory=list)
    shown: list[Location] = field(default_factory=list)  # scores of a share that one rank prints or gives to a logger
    misuses: list[Misuse] = field(default_factory=list)
    gathers: list[Span] = field(default_factory=list)  # those whose effect the reading can follow
    is_lost: bool = False  # it has met a collective that works in place, and may change any value


@dataclass
class Context:
    """One function that is being read."""

    trace: Trace
    hook: str  # the one in which the reading began; empty in the code that called the Trainer
    in_step: bool = False
    stack: tuple[CodeType, ...] = ()
    scope: dict[str, Any] = field(default_factory=dict)  # the globals and the closure
    names: dict[str, Value] = field(default_factory=dict)  # the local variables
    returned: list[Value] = field(default_factory=list)
    on_some_ranks: bool = False  # under a test of the rank
    may_not_run: bool = False  # under a test that fails here, or that asks whether the job is distributed
    from_line: int = 0  # the statements before it have run already
    outermost: Location | None = None  # the line of the hook that has led here

    def entering(self, code: CodeType, scope: dict[str, Any], names: dict[str, Value]) -> "Context":
        return replace(self, stack=(*self.stack, code), scope=scope, names=names, returned=[], from_line=0)

    def span(self, node: ast.expr) -> Span:
        return Span(self.stack[-1].co_filename, node.lineno, node.end_lineno or node.lineno)

    def location(self, node: ast.expr) -> Location:
        """The line to show the user: that of the hook, and not one in a helper which prints whatever it is given."""
        return self.outermost or self.span(node).start
