"""Ranks that read the same batches, as tensor-parallel ranks do, and whether they also score them alike."""

from collections.abc import Iterable, Mapping, Sequence


class Copies:
    """The ranks that count once in an evaluation pass. ``originals`` maps a rank to the first that read its data.

    Such ranks may each score a slice of a batch, and then even a value on which they agree, such as a count of tokens,
    is no copy. So from the first difference on, every rank counts, as in Lightning. It is false when there are none.
    """

    def __init__(self, originals: Mapping[int, int] | None = None) -> None:
        self._originals = originals or {}

    def __bool__(self) -> bool:
        return bool(self._originals)

    def compare(self, values: Iterable[tuple[int, object]]) -> None:
        """Compare one value, given as pairs of a rank and what it has. Ranks without it show nothing."""
        firsts: dict[int, object] = {}
        if any(firsts.setdefault(self._originals.get(rank, rank), value) != value for rank, value in values):
            self._originals = {}

    def compare_by_name(self, by_rank: Sequence[Mapping[str, object]]) -> None:
        for name in set().union(*by_rank):
            self.compare((rank, theirs[name]) for rank, theirs in enumerate(by_rank) if name in theirs)

    def counted(self, ranks: Iterable[int]) -> list[int]:
        """Of these ranks, the first for each share of the data. In a pipeline that may be the last stage."""
        firsts: dict[int, int] = {}
        for rank in ranks:
            firsts.setdefault(self._originals.get(rank, rank), rank)
        return sorted(firsts.values())
