"""Walk through the user's statements in order, with a ``Value`` in place of each object.

Both branches of a test are taken, and a loop's body once. Expressions are left to ``expressions``, which comes back
here for each call of the user's own functions.
"""

import ast
import re
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

from lightning_ddp_guard.evaluation.scoring.context import Context, Trace
from lightning_ddp_guard.evaluation.scoring.expressions import Expressions
from lightning_ddp_guard.evaluation.scoring.source import Definition, Sources, body_of
from lightning_ddp_guard.evaluation.scoring.values import UNKNOWN, Source, Value, bundled
from lightning_ddp_guard.syncing.code_scan import scope_of

_MOST_DEPTH, _MOST_CALLS = 6, 500
_ASKS_IF_DISTRIBUTED = re.compile(r"world_size|is_initialized|num_devices|device_count|distributed|ddp", re.IGNORECASE)


class Flow:
    """Reads functions, and notes in ``trace`` what becomes of the samples."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.sources = trace, Sources()
        self._calls = 0

    def call(
        self, function: FunctionType, arguments: Sequence[Value], keywords: Mapping[str, Value], caller: Context
    ) -> Value | None:
        """What the function returns, or None if it cannot be read. A method's object is the first argument."""
        code = function.__code__
        definition = self.sources.definition(code)
        self._calls += 1
        if definition is None or code in caller.stack or len(caller.stack) > _MOST_DEPTH or self._calls > _MOST_CALLS:
            return None
        decorators = " ".join(map(ast.unparse, getattr(definition, "decorator_list", [])))
        names = _bind(definition, arguments, keywords)
        context = caller.entering(code, scope_of(function), names)
        context.on_some_ranks |= bool(re.search(r"rank_?(zero|0)|main_process|master_only", decorators))
        self.run(body_of(definition), context)
        returned = context.returned
        return returned[0] if len(returned) == 1 else _either(returned)

    def run(self, statements: Sequence[ast.stmt], context: Context) -> None:
        for statement in statements:
            if (statement.end_lineno or 0) >= context.from_line:
                self._run(statement, context)

    def _run(self, statement: ast.stmt, context: Context) -> None:
        expressions = Expressions(context, self.call)
        match statement:
            case ast.Assign(targets=targets, value=value):
                result = expressions.value(value)
                for target in targets:
                    accumulates = re.search(rf"{re.escape(ast.unparse(target))}\b", ast.unparse(value))
                    expressions.assign(target, result, accumulates=bool(accumulates))
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                expressions.assign(target, expressions.value(value))
            case ast.AugAssign(target=target, value=value):
                expressions.add_to(target, expressions.value(value))
            case ast.Expr(value=value):
                expressions.value(value)
            case ast.Return(value=ast.expr() as value):
                context.returned.append(expressions.value(value))
            case ast.If():
                self._branch(statement, expressions.value(statement.test), context)
            case ast.For(target=target, iter=iterable, body=body):
                for item in expressions.items(iterable):
                    expressions.assign(target, item)
                    self.run(body, context)
            case ast.With(items=managers, body=body):
                for manager in managers:
                    expressions.value(manager.context_expr)
                self.run(body, context)
            case ast.While(body=body):
                self.run(body, context)
            case ast.Try(body=body, orelse=orelse, finalbody=finalbody):
                self.run([*body, *orelse, *finalbody], context)
            case ast.Match(cases=cases):
                self.run([inner for case in cases for inner in case.body], context)

    def _branch(self, statement: ast.If, test: Value, context: Context) -> None:
        """Take both ways. Where one leaves the function or the loop, the rest of that stands under the test too."""
        before = context.on_some_ranks, context.may_not_run
        after = before
        is_about_the_setup = not test.of_rank and bool(_ASKS_IF_DISTRIBUTED.search(ast.unparse(statement.test)))
        is_settled = type(test.known) is bool and test.source is Source.NONE
        for way, body in ((True, statement.body), (False, statement.orelse)):
            context.on_some_ranks = before[0] or test.of_rank
            context.may_not_run = before[1] or is_about_the_setup or (is_settled and test.known is not way)
            self.run(body, context)
            if body and isinstance(body[-1], ast.Return | ast.Continue):
                is_taken = is_about_the_setup or (is_settled and test.known is way)
                after = after[0] or test.of_rank, after[1] or is_taken
        context.on_some_ranks, context.may_not_run = after


def _either(values: list[Value]) -> Value:
    """One of several return values."""
    gathered = [value for value in values if value.source is Source.ALL_RANKS]
    return gathered[0].but(known=UNKNOWN) if len(gathered) == 1 else bundled(values)


def _bind(definition: Definition, arguments: Sequence[Value], keywords: Mapping[str, Value]) -> dict[str, Value]:
    """The function's parameters, as Python would fill them."""
    parameters = definition.args
    positional = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
    named = [*positional, *(each.arg for each in parameters.kwonlyargs)]
    names: dict[str, Any] = dict.fromkeys(named, Value())
    names |= zip(positional, arguments, strict=False)
    names |= {name: value for name, value in keywords.items() if name in named}
    if parameters.vararg:
        rest = arguments[len(positional) :]
        names[parameters.vararg.arg] = bundled(rest).but(fields=dict(enumerate(rest)))
    if parameters.kwarg:
        others = {name: value for name, value in keywords.items() if name not in named}
        names[parameters.kwarg.arg] = bundled(others.values()).but(fields=others)
    return names
