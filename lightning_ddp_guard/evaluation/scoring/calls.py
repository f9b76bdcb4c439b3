"""The ``Value`` of a call. Calls are also where samples are kept, gathered, logged, printed and saved."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING

from torch import nn
from torchmetrics import CatMetric, Metric, MetricCollection

from lightning_ddp_guard.evaluation.scoring import operations, source
from lightning_ddp_guard.evaluation.scoring.context import Context
from lightning_ddp_guard.evaluation.scoring.values import (
    UNKNOWN,
    Disorder,
    Form,
    Logged,
    Misuse,
    Source,
    Value,
    bundled,
    mixed,
)
from lightning_ddp_guard.syncing.uses import Use

if TYPE_CHECKING:
    from lightning_ddp_guard.evaluation.scoring.expressions import Expressions

Follow = Callable[[FunctionType, Sequence[Value], Mapping[str, Value], Context], Value | None]

_FILLING = ("append", "extend", "add", "update", "insert", "appendleft", "add_")
_SHOWING = ("print", "pprint", "rank_zero_info", "log_metrics", "log_metric", "add_scalar", "add_scalars")
_SHOWING_AS_METHOD = ("info", "warning", "write", "log")
_SAVING = ("save", "savetxt", "to_csv", "dump")
_PAIRING = ("zip", "eq", "equal", "allclose", "array_equal")
_RANK_FUNCTIONS = re.compile(r"get_(\w+_)?rank|is_(main_process|rank_zero|master)")
_MAY_GATHER = re.compile(r"gather|reduce|sync|broadcast|collect_results")


@dataclass
class _Call:
    node: ast.Call
    name: str
    path: str  # the source of what stands before the name: `self.trainer.strategy`
    receiver: Value | None  # None for a plain function
    function: Value
    arguments: list[Value]
    keywords: dict[str, Value]

    @property
    def operands(self) -> list[Value]:
        """The arguments, after a method's object."""
        if self.receiver is None or source.is_a(self.receiver.known, ModuleType):
            return self.arguments
        return [self.receiver, *self.arguments]

    @property
    def given(self) -> list[Value]:
        return [*self.arguments, *self.keywords.values()]

    def argument(self, position: int, keyword: str) -> Value:
        return self.arguments[position] if position < len(self.arguments) else self.keywords.get(keyword, Value())


class Calls:
    """Evaluates the calls of one context."""

    def __init__(self, context: Context, expressions: "Expressions", follow: Follow) -> None:
        self._context, self._trace, self._expressions, self._follow = context, context.trace, expressions, follow

    def value(self, node: ast.Call) -> Value:
        """Each rule gives None for a call that is not its own."""
        call = self._read(node)
        rules = self._collective, self._users, self._log, self._metric, self._module, self._container, self._other
        for rule in rules:
            if (result := rule(call)) is not None:
                return result
        self._note_output(call)
        if call.name in _PAIRING or operations.is_score(call.name):
            note_pairing(self._context, node, [*call.operands, *call.keywords.values()])
        return self._result(call.name, call.operands, call.keywords)

    def _read(self, node: ast.Call) -> _Call:
        value, receiver, name, path = self._expressions.value, None, "", ""
        if isinstance(node.func, ast.Attribute):
            receiver, name, path = value(node.func.value), node.func.attr, ast.unparse(node.func.value)
            if path == "super()":
                receiver = next(iter(self._context.names.values()), Value())
            function = Value(known=source.attribute(receiver.known, name))
        else:
            function, name = value(node.func), getattr(node.func, "id", "")
        if source.is_a(function.known, FunctionType):  # whatever it was imported as
            name = function.known.__name__
        arguments: list[Value] = []
        for argument in node.args:
            given = value(argument)
            arguments += given.fields.values() if isinstance(argument, ast.Starred) and given.fields else [given]
        keywords: dict[str, Value] = {}
        for keyword in node.keywords:
            given = value(keyword.value)
            keywords |= {keyword.arg: given} if keyword.arg else given.fields or {"**": given}
        return _Call(node, name, path, receiver, function, arguments, keywords)

    def _result(self, name: str, operands: Sequence[Value], keywords: Mapping[str, Value]) -> Value:
        if not self._context.in_step:
            return operations.result_of(name, operands, keywords)
        if name in operations.SIZES:
            return Value()
        is_reduced = name in ("mean", "sum", "item") or operations.is_score(name)
        is_batch = any(operand.is_batches for operand in operands) and not is_reduced
        return mixed([*operands, *keywords.values()]).but(is_batches=is_batch)

    def _collective(self, call: _Call) -> Value | None:
        span, known = self._context.span(call.node), call.function.known
        origin = known.__module__ or "" if source.is_a(known, FunctionType) else ""
        is_torchs = origin.startswith("torch.distributed")
        if call.name == "gather_all" or (call.name == "all_gather" and not is_torchs and call.receiver):
            self._trace.gathers.append(span)
            data, interleave = call.argument(0, "data"), call.argument(1, "interleave").known
            whole = Value(Source.ALL_RANKS, data.form, is_compound=data.is_compound)
            if not data.is_share(Form.SAMPLES):
                return whole
            if (interleave is UNKNOWN and (len(call.given) < 2 or call.name == "all_gather")) or interleave is False:
                return whole.but(disorder=Disorder(call.name, span.start))
            return whole.but(disorder=Disorder(call.name, span.start, by_batch=True) if data.is_batches else None)
        if not Use((*call.path.split("."), call.name), span.start, origin=origin).carries_data():
            return None
        self._trace.is_lost = True
        whole = Value(Source.ALL_RANKS, is_compound=bundled(call.given).is_compound)
        if call.name.startswith("all_gather") and call.argument(1, "").is_share(Form.SAMPLES):
            whole = whole.but(disorder=Disorder(call.name, span.start))
        for filled in call.node.args[:1]:
            self._expressions.assign(filled, whole)
        return whole

    def _users(self, call: _Call) -> Value | None:
        """A call of the user's own function or method."""
        function, arguments = source.own_function(call.function.known), call.arguments
        owner = call.receiver.known if call.receiver else UNKNOWN
        if call.receiver and owner is not UNKNOWN and not source.is_a(owner, Metric | ModuleType):
            function = source.method(owner, call.name, self._context.stack[-1] if call.path == "super()" else None)
            if function and function.__code__.co_varnames[:1] in (("self",), ("cls",)):
                arguments = [call.receiver, *arguments]
        if function is None or call.name == "forward":
            return None
        context = replace(self._context, outermost=self._context.location(call.node))
        result = self._follow(function, arguments, call.keywords, context)
        if result is None:
            return None
        scores_all = any(value.is_share(Form.SAMPLES) for value in call.given) and not self._context.in_step
        if operations.is_score(call.name):
            result = result.but(disorder=None)
        if scores_all and result.source is Source.SHARE and operations.is_area(call.name):
            return result.but(form=Form.SCORE, not_a_mean=call.name)
        return result

    def _log(self, call: _Call) -> Value | None:
        if call.receiver is None or call.receiver.known is not self._trace.module:
            return None
        if call.name == "log":
            values = [(call.argument(0, "name").known, call.argument(1, "value"))]
        elif call.name == "log_dict":
            dictionary = call.argument(0, "dictionary")
            values = list(dictionary.fields.items()) if dictionary.fields else [(None, dictionary)]
        else:
            return None
        context, span = self._context, self._context.span(call.node)
        for name, value in values:
            key = name if type(name) is str else None
            self._trace.logged.append(
                Logged(span, context.hook, key, value.source, value.not_a_mean, context.on_some_ranks)
            )
        return Value()

    def _metric(self, call: _Call) -> Value | None:
        """A method of a torchmetrics object. Unless told otherwise, it syncs in ``compute``."""
        metric = call.receiver.known if call.receiver else UNKNOWN
        if not source.is_a(metric, Metric | MetricCollection):
            return None
        if call.name == "update":
            self._feed(metric, call)
            return Value()
        if call.name in ("sync", "sync_context"):
            self._trace.is_lost = True
        if call.name != "compute":
            return None
        if source.is_a(metric, Metric) and not metric.sync_on_compute:
            return self._score_with(metric, [self._trace.kept.get((id(metric), ""), Value())], {})
        disorder = Disorder("CatMetric", self._context.span(call.node).start)
        return Value(Source.ALL_RANKS, disorder=disorder if source.is_a(metric, CatMetric) else None)

    def _module(self, call: _Call) -> Value | None:
        """A module that is called, be it a network, a loss or a metric, works on what it is given alone."""
        module = call.function.known
        if not source.is_a(module, nn.Module):
            return None
        if source.attribute(module, "dist_sync_on_step") is True:
            return Value(Source.ALL_RANKS)
        self._feed(module, call)
        return self._score_with(module, call.arguments, call.keywords)

    def _feed(self, metric: object, call: _Call) -> None:
        self._trace.kept[id(metric), ""] = Value(bundled(call.given).source, Form.SAMPLES)

    def _score_with(self, module: object, arguments: list[Value], keywords: dict[str, Value]) -> Value:
        found = {name: source.attribute(module, name) for name in ("average", "multidim_average")}
        settings = {name: Value(known=known) for name, known in found.items() if known is not UNKNOWN}
        return self._result(type(module).__name__, arguments, keywords | settings)

    def _container(self, call: _Call) -> Value | None:
        """A method of a list or a dict."""
        container = call.receiver
        if (
            container is None
            or not isinstance(call.node.func, ast.Attribute)
            or source.is_a(container.known, ModuleType)
        ):
            return None
        if call.name in _FILLING and call.given:
            item = call.given[0] if len(call.given) == 1 else bundled(call.given)
            self._expressions.put_into(call.node.func.value, item, as_item=call.name == "append")
            return mixed([container, item])
        if call.name in ("setdefault", "get"):
            return mixed([container]).but(place=container.place)
        if call.name == "items" and container.fields:
            pairs = [value.but(fields={0: Value(known=key), 1: value}) for key, value in container.fields.items()]
            return container.but(fields=dict(enumerate(pairs)))
        return None

    def _other(self, call: _Call) -> Value | None:
        context = self._context
        if call.name == "getattr" and type(call.argument(1, "").known) is str:
            return self._expressions.attribute(call.arguments[0], call.arguments[1].known, call.node)
        if call.name == "predict" and context.from_line in range(call.node.lineno, context.span(call.node).last + 1):
            return self._trace.predictions
        if call.name == "broadcast" and call.argument(0, "obj").is_share(Form.SCORE) and not context.in_step:
            self._trace.shown.append(context.location(call.node))
        if _RANK_FUNCTIONS.fullmatch(call.name):
            return Value(of_rank=True)
        if call.name == "compute" and not call.given:
            return Value(Source.ALL_RANKS)
        is_of_tensors = call.path in ("torch", "functools") or (call.receiver or Value()).source is Source.SHARE
        if _MAY_GATHER.search(call.name) and not is_of_tensors:
            return Value(Source.ALL_RANKS)
        return None

    def _note_output(self, call: _Call) -> None:
        """Note a call that shows one rank's score, or saves samples out of order."""
        context, given = self._context, bundled(call.given)
        if context.in_step or context.may_not_run:
            return
        is_method = call.receiver is not None and call.receiver.source is Source.NONE
        is_output = call.name in _SHOWING_AS_METHOD and is_method and call.path not in ("torch", "np", "numpy", "math")
        is_shown = call.name in _SHOWING or is_output
        is_rank_zeros = context.on_some_ranks or call.name == "rank_zero_info" or "logger.experiment" in call.path
        is_rank_zeros |= is_method and call.name in ("print", "log_metrics")
        if is_shown and is_rank_zeros and given.is_share(Form.SCORE) and not (given.of_rank or given.names_rank):
            self._trace.shown.append(context.location(call.node))
        for value in [*call.operands, *call.keywords.values()]:
            disorder = value.disorder
            if disorder and not value.is_compound and (call.name in _SAVING or (is_shown and disorder.by_batch)):
                self._trace.misuses.append(Misuse(disorder, context.location(call.node), is_paired=False))


def note_pairing(context: Context, node: ast.expr, operands: Sequence[Value]) -> None:
    """The operands are matched row by row. Note it if one is in the dataset's order and another is not."""
    disorder = next((operand.disorder for operand in operands if operand.disorder), None)
    if disorder and any(operand.is_column for operand in operands) and not context.may_not_run:
        context.trace.misuses.append(Misuse(disorder, context.location(node), is_paired=True))
