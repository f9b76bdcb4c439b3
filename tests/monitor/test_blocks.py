import random

from lightning_ddp_guard.monitor.collectives.gate import BlockOrder


def gated(order, blocks, stage="validation"):
    return "".join(block for block in blocks if not order.continues_forward(stage, block))


def test_the_first_forward_of_a_stage_is_gated_throughout_and_later_ones_at_their_start():
    order = BlockOrder()
    assert gated(order, "Rabc") == "Rabc"
    assert gated(order, "abc") == "a"  # the root has stayed gathered
    assert gated(order, "abcbcbc") == "abb"  # a decoder, once for each token
    assert gated(order, "abc", "test") == "abc"


def test_a_forward_that_skips_blocks_is_still_gated_at_its_start():
    rng, order = random.Random(0), BlockOrder()
    gated(order, "abcdefgh")
    for _ in range(200):
        forward = [block for block in "abcdefg" if rng.random() < 0.5] + ["h"]
        assert gated(order, forward) == forward[0]
