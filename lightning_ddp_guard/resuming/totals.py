"""Carries an epoch's totals over a restart.

A resumed epoch goes on from its logged averages and torchmetrics states. The script's own lists are only lent to the
hooks that end it, since a script may also use one to count what this process has done.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from lightning_ddp_guard.compat.lightning.results import LogCall
from lightning_ddp_guard.compat.torch import metrics
from lightning_ddp_guard.loop import Scope
from lightning_ddp_guard.loop.snapshots import EpochTotals, Grown, Totals

if TYPE_CHECKING:
    import lightning.pytorch as pl

_MOST_BYTES, _OF_ALL_RANKS = 1 << 22, 1 << 28
_OVERHEAD = {Tensor: 400, object: 16}  # of an item, in bytes: many small tensors are slow to copy and to save


class CarriedTotals:
    """Turns totals into a checkpoint's data, and gives a resumed epoch its earlier ones."""

    def __init__(self, trainer: "pl.Trainer", present: EpochTotals) -> None:
        self._trainer, self._present, self._results = trainer, present, present.results
        self._unlogged: dict[str, Any] = {}  # restored entries that no step has logged again
        self._earlier: dict[tuple[str, str], Any] = {}  # restored attributes

    def as_state(self, totals: Totals) -> dict[str, Any]:
        """As data that ``weights_only=True`` accepts. What is too large for that, or not plain, is listed as lost."""
        packer = _Packer(min(_MOST_BYTES, _OF_ALL_RANKS // self._trainer.world_size))
        calls = {key: structs.asdict(self._results.log_call(key)) for key in totals.logged}
        logged = self._unlogged | {key: (calls[key], total) for key, total in totals.logged.items()}
        attributes = dict(self._earlier)
        for name, value in totals.attributes.items():
            if type(value) is Grown:
                attributes[name] = [*attributes.get(name, ()), *value.items[: value.length]]
            else:
                attributes.setdefault(name, value)
        parts: dict[str, dict[Any, Any]] = {"logged": logged, "metrics": totals.metrics, "attributes": attributes}
        return {**{part: packer.pack_each(values) for part, values in parts.items()}, "lost": packer.lost}

    def put(self, state: dict[str, Any], scope: Scope) -> bool:
        """After the resumed epoch's ``start_epoch``. ``scope`` lasts until its end. Returns whether all is back."""
        device = self._trainer.strategy.root_device
        self._unlogged, states, attributes = (
            _unpack(state[part], device) for part in ("logged", "metrics", "attributes")
        )
        for name in states.keys() & self._present.metrics.keys():
            metrics.set_progress(self._present.metrics[name], states[name])
        # A list that is not blank has been restored by the script itself.
        self._earlier = {name: value for name, value in attributes.items() if self._present.is_blank(name)}
        scope.on_log(self._results, self._note)
        return not any(type(name) is str or self._present.is_blank(name) for name in state["lost"])

    @contextlib.contextmanager
    def ending(self, *, has_trained: bool) -> Iterator[None]:
        """Around the hooks that end an epoch. A number is lent only if no step has run here to change it."""
        for key, (call, _) in list(self._unlogged.items()):
            self._results.add_entry(key, LogCall(**call))
            self._note(key)
        earlier, self._earlier = self._earlier, {}
        with contextlib.ExitStack() as loans:
            for (owner, name), value in earlier.items():
                if type(value) is list or not has_trained:
                    loans.enter_context(_lent(self._present.owners[owner], name, value))
            yield

    def _note(self, key: str) -> bool:
        if key in self._unlogged:
            self._results.set_running_total(key, self._unlogged.pop(key)[1])
        return False


@contextlib.contextmanager
def _lent(attributes: dict[str, Any], name: str, earlier: Any) -> Iterator[None]:
    own = attributes[name]
    if type(own) is list:
        own[:0] = earlier
    else:
        attributes[name] = earlier
    yield
    if type(own) is list and own and own[0] is next(iter(earlier), None):
        del own[: len(earlier)]
    elif attributes.get(name) is earlier:
        attributes[name] = own


class _Packer:
    """Turns values into plain data and tensors, up to a number of bytes in all. Every dict in the result is a tag."""

    def __init__(self, room: int) -> None:
        self.lost: list[Any] = []
        self._room = room

    def pack_each(self, values: dict[Any, Any]) -> dict[str, Any]:
        packed = {}
        for name, value in values.items():
            room = self._room
            try:
                packed[name] = self._pack(value)
            except (TypeError, OverflowError):
                self._room = room
                self.lost.append(name)
                if type(value) is list:  # a hook that averages the list needs something to average
                    packed |= _Packer(room).pack_each({name: value[-1:]})["dict"] if len(value) > 1 else {}
        return {"dict": packed}

    def _pack(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return {"numpy": self._pack(torch.from_numpy(np.array(value)))}
        is_tensor = type(value) is Tensor and not value.is_sparse
        self._room -= _OVERHEAD[Tensor] + value.untyped_storage().nbytes() if is_tensor else _OVERHEAD[object]
        if self._room < 0:
            raise OverflowError
        if is_tensor:
            return value.detach() if value.is_cpu else {"device": value.detach()}
        if type(value) is Grown:
            return self._pack(value.items[: value.length])
        if type(value) in (list, tuple):
            return type(value)(map(self._pack, value))
        if type(value) is dict:
            return {"dict": {self._pack(name): self._pack(each) for name, each in value.items()}}
        if type(value) not in (int, float, bool, str, type(None)):
            raise TypeError
        return value


def _unpack(value: Any, device: torch.device) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_unpack(each, device) for each in value)
    if type(value) is not dict:
        return value
    ((tag, inner),) = value.items()
    if tag == "dict":
        return {name: _unpack(each, device) for name, each in inner.items()}
    return inner.numpy()[()] if tag == "numpy" else inner.to(device)
