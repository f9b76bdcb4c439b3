"""Did two readers get the same data? Judged from checksums of their first samples.

A *reader* is one DataLoader worker of one rank. Data with few distinct values looks alike however it is split, so such
data is accused only if it also comes in the same irregular order.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

Reader = tuple[int, int]  # the rank and the worker

_VARIED = 0.9  # the part of a reader's samples that must be distinct, and then shared, for the two to be copies
_BEYOND_CHANCE = 16  # shared samples, where neither reader repeats one: real twins would turn up within a reader too
_CHANCE = 1e-4


def find_copies(readers: Mapping[Reader, Sequence[int]]) -> list[tuple[Reader, Reader]]:
    """Pairs of an earlier reader and a later one that repeats it. The work is linear in the readers."""
    first_reader: dict[int, Reader] = {}
    pairs = []
    for reader, checksums in readers.items():
        shared = Counter(first_reader[sample] for sample in set(checksums) if sample in first_reader)
        pairs += [(other, reader) for other, count in shared.items() if _are_copies(readers[other], checksums, count)]
        for sample in checksums:
            first_reader.setdefault(sample, reader)
    return pairs


def overlapping(ranks: Mapping[int, Sequence[int]]) -> list[int]:
    """The ranks that share samples, if all together they share too many for chance and none repeats one of its own.

    Twins in the data would fall within a rank as they do across two, in proportion to the pairs of samples there are.
    """
    if any(len(set(checksums)) < len(checksums) for checksums in ranks.values()):
        return []
    seen = Counter(sample for checksums in ranks.values() for sample in checksums)
    repeats, within = seen.total() - len(seen), sum(math.comb(len(checksums), 2) for checksums in ranks.values())
    if repeats < _BEYOND_CHANCE or (1 - within / math.comb(seen.total(), 2)) ** repeats > _CHANCE:
        return []
    return [rank for rank, checksums in ranks.items() if any(seen[sample] > 1 for sample in checksums)]


def _are_copies(one: Sequence[int], other: Sequence[int], shared: int) -> bool:
    """``shared`` is how many distinct checksums the two have in common."""
    if shared < 2:
        return False
    if len(one) == len(other) and shared >= max(3, _VARIED * len(one)):
        return True
    if shared >= _BEYOND_CHANCE and len(set(one)) == len(one) and len(set(other)) == len(other):
        return True
    return list(one) == list(other) and _is_irregular(one)


def _is_irregular(checksums: Sequence[int]) -> bool:
    """Whether data of few values, such as labels, is too disorderly to come out the same twice by sharding."""
    runs = [value for value, _ in itertools.groupby(checksums)]
    periodic = any(runs[period:] == runs[:-period] for period in range(1, len(runs) // 2 + 1))
    lengths = [len(list(run)) for _, run in itertools.groupby(checksums)][1:-1]
    return len(checksums) >= 12 and len(runs) > len(set(runs)) + 3 and not (periodic and len(set(lengths)) <= 2)
