"""The one way in which the guard changes other people's objects, so that every change can be undone."""

import contextlib
from collections.abc import Callable
from typing import Any, cast

import wrapt

Proceed = Callable[..., Any]  # a wrapped function as it was, bound to its object if it is a method
Wrapper = Callable[[Proceed, Any, tuple[Any, ...], dict[str, Any]], Any]

_ABSENT = object()


class Patches(contextlib.ExitStack):
    """A set of replaced attributes of modules, classes or instances, which are restored last first.

    That happens at ``undo``, or at the end of a ``with`` block. Where somebody has since put a patch of their own over
    ours, theirs stays.
    """

    undo = contextlib.ExitStack.close

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set ``owner.name``, remembering whether the owner had a value of its own."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.callback(_restore, owner, name, before, value)

    def wrap(self, owner: Any, name: str, wrapper: Wrapper) -> None:
        """Send calls of ``owner.name`` to ``wrapper(wrapped, instance, args, kwargs)``, as wrapt defines it.

        For a property, that is its getter.
        """
        _, _, original = wrapt.resolve_path(owner, name)
        if isinstance(original, property):
            getter: Any = wrapt.FunctionWrapper(cast(Proceed, original.fget), wrapper)
            self.set(owner, name, property(lambda instance: getter.__get__(instance, owner)()))
        else:
            self.set(owner, name, wrapt.FunctionWrapper(original, wrapper))

    def intercept(self, target: object, name: str, handler: Callable[..., Any]) -> None:
        """Turn ``target.name(...)`` into ``handler(proceed, ...)``. A property's ``proceed`` takes no argument.

        Nothing is put on the object, which must stay picklable. The wrapper goes on its class, and lets the calls of
        every other instance through.
        """

        def wrapper(wrapped: Proceed, instance: object, args: Any, kwargs: Any) -> Any:
            if instance is target:
                return handler(wrapped, *args, **kwargs)
            return wrapped(*args, **kwargs)

        self.wrap(type(target), name, wrapper)


def _restore(owner: Any, name: str, before: Any, value: Any) -> None:
    if vars(owner).get(name) is not value:
        return
    if before is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, before)
