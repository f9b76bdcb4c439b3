"""Step in on one object's method without putting anything on the object, which must stay picklable.

The wrapper goes on the object's class, and lets the calls of every other instance through.
"""

from collections.abc import Callable
from typing import Any, cast

import wrapt

from lightning_ddp_guard._patching import Patches

Proceed = Callable[..., Any]  # the intercepted method as it was, bound to its object


def intercept(patches: Patches, target: object, name: str, handler: Callable[..., Any]) -> None:
    """Turn ``target.name(...)`` into ``handler(proceed, ...)``. A property's ``proceed`` takes no argument."""

    def wrapper(wrapped: Proceed, instance: object, args: Any, kwargs: Any) -> Any:
        if instance is target:
            return handler(wrapped, *args, **kwargs)
        return wrapped(*args, **kwargs)

    cls = type(target)
    if isinstance(original := getattr(cls, name), property):  # wrapt wraps callables only, so the getter is wrapped
        getter: Any = wrapt.FunctionWrapper(cast(Proceed, original.fget), wrapper)
        patches.set(cls, name, property(lambda instance: getter.__get__(instance, cls)()))
    else:
        patches.wrap(cls, name, wrapper)
