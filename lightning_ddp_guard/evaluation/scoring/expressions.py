"""The ``Value`` of each expression, and the effect of each assignment. Calls are left to ``calls``."""

import ast
import re
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from lightning_ddp_guard.evaluation.scoring import source
from lightning_ddp_guard.evaluation.scoring.calls import Calls, Follow, note_pairing
from lightning_ddp_guard.evaluation.scoring.context import Context
from lightning_ddp_guard.evaluation.scoring.operations import RATIO, SIZES
from lightning_ddp_guard.evaluation.scoring.values import UNKNOWN, Form, Place, Source, Value, bundled, mixed

NAMES_A_RANK = re.compile(r"rank|local|shard", re.IGNORECASE)
_RANKS = ("is_global_zero", "global_rank", "local_rank", "node_rank", "is_main_process")
_SYNCED = ("callback_metrics", "logged_metrics", "progress_bar_metrics")
_MOST_ITEMS = 32  # of a loop that is read once for each


class Expressions:
    """Evaluates in one context. ``follow`` reads a function of the user's."""

    def __init__(self, context: Context, follow: Follow) -> None:
        self._context, self._trace, self._follow = context, context.trace, follow

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value=constant):
                return _constant(constant)
            case ast.Name(id=name):
                return self._name(name)
            case ast.Attribute(value=owner, attr=name):
                return self.attribute(self.value(owner), name, node)
            case ast.Subscript(value=container, slice=index):
                return self._item(self.value(container), index)
            case ast.Call():
                return Calls(self._context, self, self._follow).value(node)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return _display({n: self.value(item) for n, item in enumerate(items)}, _is_plain(items))
            case ast.Dict():
                return self._dict(node)
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                return self._comprehension(node)
            case ast.JoinedStr(values=parts):
                return self._text([self.value(part) for part in parts])
            case ast.FormattedValue(value=inner) | ast.Starred(value=inner):
                return self.value(inner)
            case ast.NamedExpr(target=target, value=inner):
                self.assign(target, result := self.value(inner))
                return result
            case ast.IfExp(test=test, body=body, orelse=orelse):
                return bundled([self.value(body), self.value(orelse)]).but(of_rank=self.value(test).of_rank)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                fact = self.value(operand)
                return mixed([fact]).but(known=not fact.known if type(fact.known) is bool else UNKNOWN)
            case ast.BinOp() | ast.Compare():
                return self._operation(node)
            case ast.Lambda():
                return Value()
        return mixed(self.value(child) for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr))

    def items(self, node: ast.expr) -> list[Value]:
        """What a loop gets: each item of a dict or tuple that was written out, or else one that stands for all."""
        iterable = self.value(node)
        if iterable.fields and len(iterable.fields) <= _MOST_ITEMS and 0 in iterable.fields:
            return list(iterable.fields.values())
        item = mixed([iterable]).but(place=iterable.place, disorder=iterable.disorder)
        return [item.but(form=Form.PART) if item.form is Form.SAMPLES and not iterable.is_grouped else item]

    def attribute(self, owner: Value, name: str, node: ast.expr) -> Value:
        context = self._context
        if name in _RANKS:
            return Value(of_rank=True)
        if name in _SYNCED:
            return Value(Source.ALL_RANKS)
        if name == "lightning_module":
            return Value(known=self._trace.module)
        if owner.known is UNKNOWN:
            return self._attribute_of_unknown(owner, name, node)
        known = source.attribute(owner.known, name)
        if known is UNKNOWN and (getter := source.method(owner.known, name)) and _is_property(owner.known, name):
            return self._follow(getter, [owner], {}, context) or Value()
        held = self._held((id(owner.known), name), known)
        if held.source is Source.NONE and owner.source is not Source.NONE and name not in SIZES:
            return mixed([owner])
        return held

    def assign(self, target: ast.expr, value: Value, *, accumulates: bool = False) -> None:
        """``accumulates`` says that the value was computed from the target."""
        match target:
            case ast.Name(id=name):
                self._context.names[name] = _updated(self._context.names.get(name), value)
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                field = mixed([value]).but(is_batches=value.is_batches and self._context.in_step)
                for n, part in enumerate(parts):
                    self.assign(part, (value.fields or {}).get(n) or field)
            case ast.Attribute() if self._context.in_step and value.form is Form.PART:
                if accumulates:
                    self.put_into(target, value)
            case ast.Attribute():
                self._keep(self.value(target).place, value.but(known=UNKNOWN))
            case ast.Subscript(value=container, slice=index):
                self._set_item(container, self.value(index), value, accumulates)

    def add_to(self, target: ast.expr, value: Value) -> None:
        """``target += value``."""
        if isinstance(target, ast.Name) and not self._context.in_step and value.source is Source.SHARE:
            before = self.value(target)
            if source.is_number(before.known) or before.form is Form.SCORE:  # a running total
                self.assign(target, bundled([before, value.but(form=Form.SCORE)]))
                return
        self.put_into(target, value)

    def put_into(self, container: ast.expr, value: Value, *, as_item: bool = False) -> None:
        """The container, which is a list, a dict or a total, gains the value."""
        before = self.value(container)
        after = bundled([before, value])
        if after.form is Form.PART and (before.place or not self._context.in_step):
            after = after.but(form=Form.SAMPLES)
        if self._context.in_step:
            is_grouped = isinstance(container, ast.Subscript | ast.Call)
            after = after.but(is_batches=as_item and value.is_batches, is_grouped=is_grouped)
        while isinstance(container, ast.Subscript):
            container = container.value
        if before.place:
            self._keep(before.place, after)
        if isinstance(container, ast.Name) and (container.id in self._context.names or not before.place):
            self.assign(container, after.but(place=before.place))

    def _name(self, name: str) -> Value:
        if name in self._context.names:
            return self._context.names[name]
        if name in self._context.scope:
            known = self._context.scope[name]
            return self._held((id(known), "") if source.is_a(known, list | dict) else None, known)
        return Value()

    def _held(self, place: Place | None, known: Any) -> Value:
        """What an attribute or a global holds: samples that were put there, or the object that is there now."""
        if place in self._trace.kept:
            kept = self._trace.kept[place]
            is_total = kept.form is Form.SAMPLES and source.is_number(known)
            return kept.but(place=place, form=Form.SCORE if is_total else kept.form)
        return Value(known=known, place=place, is_column=source.rows(known) in self._trace.dataset_sizes)

    def _attribute_of_unknown(self, owner: Value, name: str, node: ast.expr) -> Value:
        if name == "predictions" and "predict_loop" in ast.unparse(node):
            return self._trace.predictions
        if name in ("targets", "labels") and re.search(r"set\b", ast.unparse(node)) and owner.source is Source.NONE:
            return Value(is_column=bool(self._trace.dataset_sizes))
        if not self._context.hook and owner.source is Source.NONE:  # a local variable of the caller, such as `model`
            place = next((place for place in self._trace.kept if place[1] == name), None)
            if place:
                return self._held(place, source.attribute(self._trace.module, name))
        return Value() if name in SIZES else mixed([owner]).but(place=owner.place)

    def _item(self, container: Value, index: ast.expr) -> Value:
        key = self.value(index)
        if container.fields and source.is_a(key.known, str | int) and key.known in container.fields:
            return container.fields[key.known]
        item = mixed([container, key.but(names_rank=False)]).but(place=container.place)
        if container.source is not Source.NONE:
            item = item.but(form=container.form, not_a_mean=container.not_a_mean)
        if self._context.in_step:  # a field of the batch, unless a variable picks one sample
            return item.but(is_batches=container.is_batches and not isinstance(index, ast.Name))
        is_slice = isinstance(index, ast.Slice | ast.Tuple)
        if type(key.known) is str or (is_slice and not _has_step(index) and key.source is Source.NONE):
            return item.but(disorder=container.disorder, is_column=container.is_column)
        if item.form is Form.SAMPLES and key.source is Source.NONE and not (is_slice or container.is_grouped):
            return item.but(form=Form.PART)
        return item

    def _set_item(self, container: ast.expr, key: Value, value: Value, accumulates: bool) -> None:
        before = self.value(container)
        if isinstance(container, ast.Name) and before.fields is not None and type(key.known) is str:
            self.assign(container, _display({**before.fields, key.known: value}))
        elif accumulates or key.known is UNKNOWN or not self._context.in_step or not before.place:
            self.put_into(container, value)

    def _keep(self, place: Place | None, value: Value) -> None:
        is_skipped = self._context.may_not_run and value.source is Source.SHARE
        if place and value.source is not Source.NONE and not is_skipped:
            self._trace.kept[place] = _updated(self._trace.kept.get(place), value)

    def _dict(self, node: ast.Dict) -> Value:
        keys = [self.value(key) if key else Value() for key in node.keys]
        values = [self.value(value) for value in node.values]
        if all(type(key.known) is str for key in keys):
            return _display({key.known: value for key, value in zip(keys, values, strict=True)})
        return _display(dict(enumerate([*keys, *values])), is_plain=False)

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp) -> Value:
        outer = dict(self._context.names)
        for generator in node.generators:
            items = self.items(generator.iter)
            self.assign(generator.target, items[0] if len(items) == 1 else bundled(items))
        item = self.value(node.value if isinstance(node, ast.DictComp) else node.elt)
        self._context.names.clear()
        self._context.names.update(outer)
        result = mixed([item]).but(disorder=item.disorder)
        return result.but(form=Form.SAMPLES) if item.form is Form.PART and not self._context.in_step else result

    def _text(self, parts: list[Value]) -> Value:
        if all(type(part.known) is str for part in parts):
            return _constant("".join(part.known for part in parts))
        return bundled(parts)

    def _operation(self, node: ast.BinOp | ast.Compare) -> Value:
        right_side = node.right if isinstance(node, ast.BinOp) else node.comparators[0]
        operator = node.op if isinstance(node, ast.BinOp) else node.ops[0]
        left, right = self.value(node.left), self.value(right_side)
        if type(left.known) is type(right.known) is str:
            if isinstance(operator, ast.Add):
                return _constant(left.known + right.known)
            if isinstance(operator, ast.Eq | ast.NotEq):
                return Value(known=(left.known == right.known) == isinstance(operator, ast.Eq))
        note_pairing(self._context, node, [left, right])
        result = mixed([left, right]).but(is_batches=self._context.in_step and (left.is_batches or right.is_batches))
        if source.is_number(right.known):
            result = result.but(disorder=left.disorder, is_column=left.is_column)
        if result.is_share(Form.SCORE) and not result.not_a_mean:
            if isinstance(operator, ast.Pow):
                return result.but(not_a_mean="a power")
            if isinstance(operator, ast.Div) and right.source is Source.SHARE and isinstance(right_side, ast.BinOp):
                return result.but(not_a_mean=RATIO)
        return result


def _constant(constant: Any) -> Value:
    return Value(known=constant, names_rank=type(constant) is str and bool(NAMES_A_RANK.search(constant)))


def _display(fields: Mapping[Any, Value], is_plain: bool = True) -> Value:
    """A dict, list or tuple that is written out. Unless it ``is_plain``, its fields cannot be told apart."""
    whole = bundled([*fields.values(), *map(_constant, fields)])
    samples = [value for value in fields.values() if value.source is not Source.NONE]
    if len(samples) == 1 and not any(value.is_column for value in fields.values()):
        whole = whole.but(disorder=samples[0].disorder)
    return whole.but(fields=fields if is_plain else None, is_compound=whole.is_compound or len(samples) > 1)


def _updated(before: Value | None, value: Value) -> Value:
    """A variable that was gathered on one branch counts as gathered, whatever the other branch gives it."""
    if before and before.source is Source.ALL_RANKS and value.source is Source.SHARE:
        return before
    return value


def _is_plain(items: Sequence[ast.expr]) -> bool:
    return not any(isinstance(item, ast.Starred) for item in items)


def _has_step(index: ast.expr) -> bool:
    return any(isinstance(part, ast.Slice) and part.step for part in ast.walk(index))


def _is_property(owner: Any, name: str) -> bool:
    return not source.is_a(owner, ModuleType) and isinstance(getattr(type(owner), name, None), property)
