"""The private side of process groups: their backends, what those count, and their timeouts.

A group has a backend for each type of device, and each backend has a sequence of its own. ``cpu:gloo,cuda:nccl`` is one
group with two sequences, of which the *main* one carries the training.
"""

import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import distributed_c10d

from lightning_ddp_guard._errors import tolerating
from lightning_ddp_guard._patching import Patches, Proceed
from lightning_ddp_guard.compat.features import Feature, names_in

STOCK_TIMEOUT = timedelta(minutes=30)

_C10D = "torch.distributed.distributed_c10d"
TIMEOUTS = Feature(
    "process groups keep their own timeouts, and may speak before the guard",
    (f"{_C10D}:_world.pg_map", f"{_C10D}:_register_process_group"),
)
BACKENDS = names_in("torch.distributed:ProcessGroup", "_get_backend", "_device_types")
_TAKE_TIMEOUTS = (
    (distributed_c10d, "_new_process_group_helper"),
    (distributed_c10d, "_set_pg_timeout"),
    (dist.ProcessGroup, "set_timeout"),
    (dist.ProcessGroup, "monitored_barrier"),
)

_labels: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class MainBackend(NamedTuple):
    counter: Callable[[], int]  # how many operations it has enqueued. It is a plain integer: no device is involved
    counts_messages: bool = False  # gloo counts each send and recv as one operation, and neither call blocks
    devices: frozenset[str] | None = None  # the types that it serves, if the group has another backend too


def main_backend(group: Any, device: str | None) -> MainBackend:
    """That of the ``device`` type, or else of an accelerator. Raises RuntimeError for a backend that counts nothing."""
    by_device = {each.type: group._get_backend(each) for each in group._device_types}
    if not by_device:  # a group that is written in Python, and is its own backend
        by_device = {"cpu": group}
    main = by_device[min(by_device, key=lambda kind: (kind != device, kind == "cpu"))]
    served = frozenset(kind for kind, backend in by_device.items() if backend is main)
    if served == by_device.keys():
        found = MainBackend(group._get_sequence_number_for_group, main.name() == "gloo")
    else:
        found = MainBackend(main._get_sequence_number_for_group, main.name() == "gloo", served)
    found.counter()
    return found


def device_types(group: Any) -> frozenset[str]:
    """Those for which the group has a backend. It refuses any other tensor. Empty if it does not tell."""
    return frozenset(device.type for device in group._device_types)


def label_of(group: Any) -> str:
    """A name that a group's members agree on. The groups of one split may share torch's, so it has a rank too.

    It is empty for a group that torch.distributed did not make.
    """
    if group not in _labels:
        label = ""
        with tolerating(KeyError, ValueError, RuntimeError, AttributeError, when="naming a subgroup"):
            label = f"{str(group.group_name)[:40]} of rank {min(dist.get_process_group_ranks(group))}"
        _labels[group] = label
    return _labels[group]


def members_of(label: str) -> list[int]:
    """The ranks of the group that has this label, or none."""
    with tolerating(KeyError, ValueError, RuntimeError, StopIteration, when="looking for a subgroup"):
        return dist.get_process_group_ranks(next(group for group, its in _labels.items() if its == label))
    return []


def subgroup_labels() -> list[str]:
    """Of those of which this rank is a member. It reads Python's tables alone, so any thread may ask."""
    labels = (label_of(group) for group in all_groups() if group is not dist.group.WORLD)
    return list(filter(None, labels))


def all_groups() -> list[Any]:
    """Those of which this rank is a member."""
    return list(getattr(getattr(distributed_c10d, "_world", None), "pg_map", ()))


def on_new_group(patches: Patches, listener: Callable[[Any], None]) -> None:
    """Tell ``listener`` of each group that is made, however it is made, once it has its backends."""

    def register(wrapped: Proceed, _: object, args: Any, kwargs: Any) -> Any:
        result = wrapped(*args, **kwargs)
        listener([*args, *kwargs.values()][-1])
        return result

    patches.wrap(distributed_c10d, "_register_process_group", register)


def on_timeout(patches: Patches, listener: Callable[[timedelta, bool], None]) -> None:
    """Tell ``listener`` of each timeout that is given to a group or a call, and whether it is for the world group."""

    def tell(wrapped: Proceed, instance: object, args: Any, kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        group = next((each for each in (instance, *given) if isinstance(each, dist.ProcessGroup)), dist.group.WORLD)
        for timeout in (each for each in given if isinstance(each, timedelta)):
            listener(timeout, "timeout" in wrapped.__name__ and group is dist.group.WORLD)
        return wrapped(*args, **kwargs)

    for owner, name in _TAKE_TIMEOUTS:
        if hasattr(owner, name):
            patches.wrap(owner, name, tell)


def timeout_of(group: Any) -> timedelta | None:
    """The group's timeout, where its backend tells."""
    with tolerating(AttributeError, RuntimeError, ValueError, when="reading a group's timeout"):
        timeout: timedelta = min(group._get_backend(device).options._timeout for device in group._device_types)
        return timeout
    return None


def set_timeout(group: Any, timeout: timedelta) -> None:
    """It applies to the operations that start from now on."""
    for device in group._device_types:
        with tolerating(AttributeError, RuntimeError, when="setting a group's timeout"):
            backend = group._get_backend(device)
            (getattr(backend, "set_timeout", None) or backend._set_default_timeout)(timeout)
