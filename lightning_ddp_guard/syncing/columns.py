"""Logged values as they travel: a row of numbers for each, under a name that the ranks agree on once.

A *column* is a key with its spec, and its id is a digest of the two, so every rank gives it the same id unasked. A rank
describes a column only while no exchange has done so. From then on a thousand ranks' values are one array, and no
Python code runs for each rank and key.
"""

import hashlib
import pickle
import zlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from lightning_ddp_guard.syncing.reduction import ByRank, RankValue, ValueSpec

Packed = tuple[bytes, bytes]  # the rows, and the columns that are new

_WIDTH = 5  # of a row of float64: the column's id, total, weight, weighed, double
_ID_BYTES = 6  # a float64 holds them exactly


class Columns:
    """The columns of one Trainer call. Every rank unpacks every exchange, so all know the same ones."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[str, ValueSpec]] = {}
        self._ids: dict[tuple[str, ValueSpec], int] = {}

    def pack(self, values: Mapping[str, RankValue]) -> Packed:
        rows, new = [], {}
        for key, value in values.items():
            column = self._id_of(key, value.spec)
            if column not in self._known:
                new[column] = key, value.spec
            rows.append((column, value.total, value.weight, value.weighed, value.double))
        return np.array(rows, dtype=np.float64).tobytes(), zlib.compress(pickle.dumps(new)) if new else b""

    def unpack(self, everyone: Sequence[Packed]) -> dict[str, ByRank]:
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
            unpacked[key] = ByRank(next(iter(by_spec)), ranks[chosen], parts, is_synced)
        return unpacked

    def _id_of(self, key: str, spec: ValueSpec) -> int:
        if (key, spec) not in self._ids:
            digest = hashlib.blake2b(ascii((key, spec)).encode(), digest_size=_ID_BYTES).digest()
            self._ids[key, spec] = int.from_bytes(digest, "little")
        return self._ids[key, spec]
