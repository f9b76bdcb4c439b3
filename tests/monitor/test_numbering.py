"""Sequence numbers against a counter that the test advances, as a backend would."""

import random

import pytest

from lightning_ddp_guard.monitor.collectives.journal import Numbering


@pytest.mark.parametrize("seed", range(20))
def test_only_collectives_take_a_number_whatever_else_the_backend_counts(seed):
    rng, count = random.Random(seed), [17]

    def counts(operations):
        count[0] += operations

    numbering, expected = Numbering(lambda: count[0], 100), 100
    for _ in range(200):
        kind, meanwhile = rng.choice(("collective", "rejected", "message", "batch")), rng.randrange(3)
        if kind in ("collective", "rejected"):
            counts(kind == "collective")
            numbering.use_up(expected)
            expected += 1
        elif kind == "message":  # on another thread, while the main thread's collectives go on
            numbering.skip_one(lambda others=meanwhile: counts(1 + others))
            expected += meanwhile
        else:
            numbering.pause()
            counts(meanwhile)
            numbering.skip_one(lambda: counts(1))
            assert numbering.settled() is None
            numbering.resume()
        assert numbering.next() == numbering.settled() == expected
