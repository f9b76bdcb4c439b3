"""Chooses which gathers of a sharded model's blocks pass the gate.

A gate before each would cost a meeting of all ranks for every block, and keep an early rank from sending its shard
while the others still compute. So only the first forward of a stage is gated throughout, and after it the first block
of each. The choice follows from the order of the calls alone, so that ranks which make the same calls choose alike.
"""


class BlockOrder:
    """Only the main thread uses it."""

    def __init__(self) -> None:
        self._stage = ""
        self._places: dict[str, int] = {}  # in the order in which the stage first gathered them
        self._previous = 0

    def continues_forward(self, stage: str, block: str) -> bool:
        """Note a gather. Says whether the stage has met this block before, and later than the previous one."""
        if stage != self._stage:
            self._stage, self._places = stage, {}
        is_known = block in self._places
        previous, self._previous = self._previous, self._places.setdefault(block, len(self._places))
        return is_known and self._previous > previous
