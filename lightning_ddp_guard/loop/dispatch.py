"""Wraps a method of Lightning's for as long as anybody subscribes to it, and sends its calls on as events.

The wrappers go on Lightning's classes, since hooks may pickle or copy the Trainer and its parts at any time.
"""

import bisect
import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._patching import Patches
from lightning_ddp_guard.compat.features import owner_of
from lightning_ddp_guard.compat.lightning.results import Results
from lightning_ddp_guard.loop.events import NOTICES, POINTS, Order, Point, Proceed, Span, Subscriber, events_of
from lightning_ddp_guard.loop.position import LoopPosition
from lightning_ddp_guard.loop.tracker import HookCalls

if TYPE_CHECKING:
    import lightning.pytorch as pl

_loops: dict[int, "_Loop"] = {}  # by the Trainer's id, while it has a scope


class Scope(contextlib.ExitStack):
    """Subscriptions to one Trainer's loops, which end together when it is closed. Scopes may end in any order."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        super().__init__()
        if id(trainer) not in _loops:
            _loops[id(trainer)] = _Loop(trainer)
        self._loop = _loops[id(trainer)]
        self._loop.scopes += 1
        self.callback(self._loop.leave)
        self.trainer, self.position, self.hooks = trainer, self._loop.position, self._loop.hooks
        self.patches = self.enter_context(Patches())  # for what is no part of the loops, such as loaders and metrics

    def subscribe(self, *subscribers: Subscriber) -> None:
        for subscriber in subscribers:
            for name in events_of(type(subscriber)):
                handler = getattr(subscriber, name)
                if name in NOTICES:
                    self._append(self.hooks.listeners[name], handler)
                    continue
                point = POINTS[name]
                entry = _Entry(subscriber.order, point, handler)
                for route in self._loop.routes_of(point):
                    self.callback(route.add(entry).remove, entry)

    def on_log(self, results: Results, note: Callable[[str], bool]) -> None:
        """Call ``note(key)`` for each logged value. Where it returns true, the step's value is not synced."""
        self._append(self._loop.values_of(results).notes, note)

    def on_read(self, results: Results, read: Callable[[], Mapping[str, Any]]) -> None:
        """Let ``read`` answer every request for the epoch's values."""
        self._append(self._loop.values_of(results).readers, read)

    def deferred_sync(self, results: Results) -> "DeferredSync":
        return self._loop.values_of(results).deferred

    def _append(self, listeners: list[Any], listener: object) -> None:
        listeners.append(listener)
        self.callback(listeners.remove, listener)


class _Entry(NamedTuple):
    order: Order
    point: Point
    handler: Callable[..., Any]


class _Route:
    """One method of one class, or a function of a module, and those who subscribe to it. Any thread may call it."""

    def __init__(self, target: Any, name: str) -> None:
        self.owners: set[int] = set()  # the ids of the Trainer's own instances; none where every call counts
        self._target, self._name, self._patches = target, name, Patches()
        self._spans: list[_Entry] = []
        self._slots: list[_Entry] = []

    def add(self, entry: _Entry) -> "_Route":
        if not self._spans and not self._slots:
            self._patches.wrap(self._target, self._name, self._call)
        if entry.point.is_slot:
            self._slots = [*self._slots, entry]
        else:  # a new list, since a call that is under way may be going through the old one
            self._spans = list(self._spans)
            bisect.insort(self._spans, entry, key=lambda each: each.order)
        return self

    def remove(self, entry: _Entry) -> None:
        self._spans = [each for each in self._spans if each is not entry]
        self._slots = [each for each in self._slots if each is not entry]
        if not self._spans and not self._slots:
            self._patches.undo()

    def _call(self, wrapped: Proceed, owner: object, args: Any, kwargs: Any) -> Any:
        if self.owners and id(owner) not in self.owners:
            return wrapped(*args, **kwargs)
        # The spans are generators, stepped by hand: contextlib's machinery would cost more than most of them do.
        begun: list[Span] = []
        try:
            for _, point, handler in self._spans:
                if len(args) < point.arguments:
                    args, kwargs = _by_position(wrapped, args, kwargs)
                span = handler(*(owner,) * point.takes_owner, *args[: point.arguments])
                if instead := next(span):
                    args = (instead.argument, *args[1:])
                begun.append(span)
            if self._slots:
                _, point, handler = self._slots[-1]
                if len(args) < point.arguments:
                    args, kwargs = _by_position(wrapped, args, kwargs)
                proceed = functools.partial(_pass_on, wrapped, args[point.arguments :], kwargs)
                result = handler(proceed, *(owner,) * point.takes_owner, *args[: point.arguments])
            else:
                result = wrapped(*args, **kwargs)
            while begun:
                next(begun.pop(), None)
            return result
        except BaseException:
            with contextlib.ExitStack() as spans:  # each of them gets the error, as in a `with` block
                for span in begun:
                    spans.push(contextlib.contextmanager(iter)(span))
                raise


def _by_position(wrapped: Proceed, args: Any, kwargs: Any) -> tuple[Any, Any]:
    bound = inspect.signature(wrapped).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args, bound.kwargs


def _pass_on(wrapped: Proceed, rest: Any, kwargs: Any, /, *known: Any, **more: Any) -> Any:
    return wrapped(*known, *rest, **{**more, **kwargs})


class DeferredSync:
    """Whoever has put off the sync of a step's value leaves a way to make it, for a script that reads the value."""

    run: Callable[[], None] | None = None  # called before any read of the step's values
    is_due = False  # it is called as soon as the value has been logged


class _LoggedValues(NamedTuple):
    """Those who follow one of Lightning's collections of logged values."""

    results: Results
    notes: list[Callable[[str], bool]]
    readers: list[Callable[[], Mapping[str, Any]]]
    deferred: DeferredSync


class _Loop:
    """What the scopes of one Trainer share."""

    def __init__(self, trainer: "pl.Trainer") -> None:
        self.scopes = 0
        self.position = LoopPosition(trainer)
        self._trainer, self._patches = trainer, Patches()
        self.hooks = HookCalls(trainer, self.position, self._patches)
        self._routes: dict[tuple[Any, str], _Route] = {}
        self._values: dict[int, _LoggedValues] = {}  # by the collection's id

    def leave(self) -> None:
        self.scopes -= 1
        if not self.scopes:
            self._patches.undo()
            del _loops[id(self._trainer)]

    def routes_of(self, point: Point) -> set[_Route]:
        """A place that this Lightning lacks has none. Whoever cannot do without it lists it in a ``Feature``."""
        routes = set()
        for path in point.paths:
            with tolerating(ImportError, AttributeError, when=f"looking for {path}"):
                owner, name = owner_of(path, self._trainer)
                target = owner if ":" in path else type(owner)
                getattr(target, name)
                route = self._routes.setdefault((target, name), _Route(target, name))
                if target is not owner:
                    route.owners.add(id(owner))
                routes.add(route)
        return routes

    def values_of(self, results: Results) -> _LoggedValues:
        if not self._values:
            results.mark_defaults(self._patches)
            self._patches.wrap(type(results.collection), "update_metrics", self._log)
            self._patches.wrap(type(results.collection), "metrics", self._read)
        return self._values.setdefault(id(results.collection), _LoggedValues(results, [], [], DeferredSync()))

    def _log(self, wrapped: Proceed, collection: object, args: Any, kwargs: Any) -> Any:
        values, is_deferred = self._values.get(id(collection)), False
        key = args[0] if args else next(iter(kwargs.values()))
        for note in values.notes if values else ():
            is_deferred |= note(key)
        if not (values and is_deferred):
            return wrapped(*args, **kwargs)
        values.results.without_sync(key, functools.partial(wrapped, *args, **kwargs))
        if values.deferred.is_due and values.deferred.run:
            values.deferred.run()
        return None

    def _read(self, wrapped: Proceed, collection: object, args: Any, kwargs: Any) -> Any:
        values, on_step = self._values.get(id(collection)), args[0] if args else kwargs.get("on_step")
        if values and values.readers and not on_step:
            return values.readers[-1]()
        if values and on_step and values.deferred.run:
            values.deferred.run()
        return wrapped(*args, **kwargs)
