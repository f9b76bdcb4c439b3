"""Step in on one object's method without putting anything on the object, which must stay picklable."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from lightning_ddp_guard._patching import Patches


def intercept(patches: Patches, target: object, name: str, handler: Callable[..., Any]) -> None:
    """Turn ``target.name(...)`` into ``handler(proceed, ...)``, where ``proceed`` is the method as it was.

    A property's ``proceed`` takes no argument. Other instances of the class behave as before.
    """
    original = getattr(type(target), name)
    function = original.fget if isinstance(original, property) else original
    assert function is not None
    proceed = MethodType(function, target)

    def intercepted(self: object, *args: Any, **kwargs: Any) -> Any:
        return handler(proceed, *args, **kwargs) if self is target else function(self, *args, **kwargs)

    patches.set(type(target), name, property(intercepted) if isinstance(original, property) else intercepted)
