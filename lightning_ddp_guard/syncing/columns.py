"""The epoch's logged values as they travel: a ``RankValue`` from each rank, and a ``GatheredValue`` of all.

A *column* is a key with its spec, and its id is a digest of the two, so every rank gives it the same id unasked. A rank
describes a column only while no exchange has done so. From then on a thousand ranks' values are one array, and no
Python code runs for each rank and key.
"""

import hashlib
import pickle
import zlib
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from lightning_ddp_guard.compat.lightning.results import LogCall
from lightning_ddp_guard.records import Location
from lightning_ddp_guard.syncing.copies import Copies

Packed = tuple[bytes, bytes]  # the rows, and the columns that are new

_WIDTH = 5  # of a row of float64: the column's id, total, weight, has_batch_size, double
_ID_BYTES = 6  # a float64 holds them exactly


class ValueSpec(Struct, frozen=True):
    """What stays the same of a logged value from step to step.

    Most values accumulate over the batches. One without ``on_epoch`` has a spec only if something monitors it in
    training, and then stands for the last step.
    """

    call: LogCall
    training: bool = False
    monitor: str = ""  # the class of the callback or scheduler that monitors it
    location: Location | None = None

    @property
    def from_start(self) -> bool:
        """Whether it was logged before any batch."""
        return self.call.on_epoch and self.call.hook.endswith("_start") and "batch" not in self.call.hook

    @property
    def from_end(self) -> bool:
        """Whether it was logged at the epoch's end, where Lightning has no batch to weigh it by."""
        return self.call.on_epoch and self.call.hook.endswith("_epoch_end")

    @property
    def synced(self) -> bool:
        """Whether Lightning would make a collective to read it."""
        return self.call.attribute is not None or (self.call.sync_dist and not self.call.rank_zero_only)

    @property
    def reducible(self) -> bool:
        """Whether it is reduced although it was logged without ``sync_dist``. A sum may have been summed already."""
        wanted = (bool(self.monitor) or not self.training) and not self.call.declines_sync
        return wanted and not (self.from_start or self.from_end) and self.call.reduction != "sum"


class RankValue(Struct, frozen=True):
    """What one rank has accumulated of a logged value. For a metric object, only that it was logged."""

    spec: ValueSpec
    total: float = 0.0  # for a mean, still to be divided by the weight
    weight: float = 1.0
    has_batch_size: bool = False  # it is from the epoch's end, and the user gave batch_size=
    double: bool = False


class GatheredValue(Struct, frozen=True):
    """One logged value on the ranks that logged it: the fields of their ``RankValue``, as arrays in rank order."""

    spec: ValueSpec  # the lowest rank's
    ranks: NDArray[np.int64]
    parts: NDArray[np.float64]  # a row for each rank: total, weight, has_batch_size, double
    is_synced_anywhere: bool  # by the spec of some rank

    @property
    def values(self) -> NDArray[np.float64]:
        total, weight = self.parts[:, 0], self.parts[:, 1]
        with np.errstate(all="ignore"):
            return np.where(weight != 0, total / weight, np.nan)

    @property
    def has_batch_size(self) -> bool:
        """Whether it is from the epoch's end, and some rank gave ``batch_size=``."""
        return bool(self.parts[:, 2].any())

    @property
    def agree(self) -> bool:
        """Whether all the ranks have the same value."""
        return np.allclose(self.values, self.values[0], rtol=1e-6, atol=0, equal_nan=True)

    @property
    def double(self) -> bool:
        return bool(self.parts[0, 3])

    def without(self, copies: Copies) -> "GatheredValue":
        counts = np.isin(self.ranks, copies.counted(self.ranks.tolist()))
        return GatheredValue(self.spec, self.ranks[counts], self.parts[counts], self.is_synced_anywhere)

    def updated(self, newer: "GatheredValue") -> "GatheredValue":
        """With the parts of ``newer`` in place of those that the same ranks sent before."""
        ranks, rows = np.unique(np.concatenate([newer.ranks, self.ranks]), return_index=True)
        spec = newer.spec if newer.ranks[0] == ranks[0] else self.spec
        parts = np.concatenate([newer.parts, self.parts])[rows]
        return GatheredValue(spec, ranks, parts, self.is_synced_anywhere or newer.is_synced_anywhere)


class Columns:
    """Packs and unpacks the logged values of one Trainer call, as a row of numbers for each.

    Every rank unpacks every exchange, so all know the same columns.
    """

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, ValueSpec]] = {}
        self._ids: dict[tuple[str, ValueSpec], int] = {}

    def pack(self, values: Mapping[str, RankValue]) -> Packed:
        rows, new = [], {}
        for key, value in values.items():
            column = self._id_of(key, value.spec)
            if column not in self._known:
                new[column] = key, value.spec
            rows.append((column, value.total, value.weight, value.has_batch_size, value.double))
        return np.array(rows, dtype=np.float64).tobytes(), zlib.compress(pickle.dumps(new)) if new else b""

    def unpack(self, everyone: Sequence[Packed]) -> dict[str, GatheredValue]:
        """What the ranks packed, by key, in the order of the keys' first appearance."""
        for new in {new for _, new in everyone if new}:
            self._known |= pickle.loads(zlib.decompress(new))
        rows = np.frombuffer(b"".join([packed for packed, _ in everyone])).reshape(-1, _WIDTH)
        ranks = np.repeat(np.arange(len(everyone)), [len(packed) // (8 * _WIDTH) for packed, _ in everyone])

        by_id = np.argsort(rows[:, 0], kind="stable")
        columns = np.split(by_id, np.flatnonzero(np.diff(rows[by_id, 0])) + 1) if len(rows) else []
        found: dict[str, dict[ValueSpec, NDArray[np.intp]]] = {}
        for column in sorted(columns, key=lambda column: column[0]):
            key, spec = self._known[int(rows[column[0], 0])]
            found.setdefault(key, {})[spec] = column  # ranks may log one key in different ways

        unpacked = {}
        for key, by_spec in found.items():
            chosen = np.sort(np.concatenate(list(by_spec.values())), kind="stable")
            parts, is_synced = rows.take(chosen, axis=0)[:, 1:], any(spec.synced for spec in by_spec)
            unpacked[key] = GatheredValue(next(iter(by_spec)), ranks[chosen], parts, is_synced)
        return unpacked

    def _id_of(self, key: str, spec: ValueSpec) -> int:
        if (key, spec) not in self._ids:
            digest = hashlib.blake2b(ascii((key, spec)).encode(), digest_size=_ID_BYTES).digest()
            self._ids[key, spec] = int.from_bytes(digest, "little")
        return self._ids[key, spec]
