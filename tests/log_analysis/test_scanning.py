import random
import tracemalloc

import pytest
from msgspec.structs import replace

from lightning_ddp_guard.log_analysis import explain_logs, read_log
from tests.log_analysis import samples
from tests.log_analysis.launchers import caught
from tests.log_analysis.samples import SAVED, STALL, folded, raised, started, verdicts, watchdog

LOGS = {
    "nccl": STALL,
    "gloo": started(3) + raised(0, samples.GLOO_TIMEOUT) + raised(2, samples.GLOO_TIMEOUT),
    "others": started(1) + samples.SENTRY * 3 + samples.NO_ROUTE,
}


def placeless(found):
    assert found
    return [replace(verdict, seen_at="") for verdict in found]


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("log", LOGS)
def test_the_way_a_log_was_saved_changes_nothing(log, way):
    assert placeless(verdicts(SAVED[way](LOGS[log]))) == placeless(verdicts(LOGS[log]))


@pytest.mark.parametrize("log", LOGS)
def test_a_fold_at_any_column_changes_nothing(log):
    expected = placeless(verdicts(LOGS[log]))
    for width in range(60, 200):
        assert placeless(verdicts(folded(width)(LOGS[log]))) == expected, width


@pytest.mark.parametrize("seed", range(12))
def test_block_edges_change_nothing_not_even_line_numbers(seed):
    chance = random.Random(seed)
    log = "step done\n" * 100 + LOGS[chance.choice(list(LOGS))]
    log = SAVED[chance.choice(["crlf", "folded", "colour"])](log)
    assert verdicts(log, block=chance.randrange(40, 900)) == verdicts(log)


def test_line_numbers_are_those_of_grep():
    log = "a\rb\rc\r\n" * 1000 + watchdog(1)
    assert verdicts(log, block=333)[0].seen_at == "node0.log:1001"


@pytest.mark.parametrize("seed", range(20))
def test_line_numbers_count_line_feeds_alone(seed):
    chance = random.Random(seed)
    pieces = ["\r", "\n", "\r\n", "\r\r\n", "\x1b[A", "\x0c", "\x85", "\u2028", "\0", " 5/10 [00:01]", "x" * 5000]
    before = "".join(chance.choices(pieces, k=chance.randrange(200))) + chance.choice("\r\n")
    (found,) = verdicts(before + watchdog(1), block=chance.choice([700, 4096, 2**18]))
    assert found.seen_at == f"node0.log:{before.count(chr(10)) + 1}"


def test_a_number_does_not_run_on_into_the_next_line():
    assert [found.kind for found in verdicts(started(1) + "6 workers started\n")] == ["single-process"]
    assert verdicts(started(16, [0]).replace("1/16", "1/1\n6")) == []


def test_a_message_is_found_in_a_line_without_end():
    (found,) = verdicts("=" * 999_950 + watchdog(5).replace("\n", " "))
    assert found.waiting == (5,)


@pytest.mark.parametrize(
    "filler",
    ["Epoch 3: loss 0.25\n" * 500 + watchdog(1), "x" * 32_000, caught(1) * 4],
    ids=["lines", "one line", "errors"],
)
def test_memory_does_not_grow_with_the_log(filler):
    def peak(blocks):
        tracemalloc.start()
        log = read_log("big.log", (watchdog(0) if n == blocks - 1 else filler for n in range(blocks)))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert 0 in explain_logs([log]).verdicts[0].waiting
        return most

    peak(2)  # patterns are compiled on first use
    assert peak(32) < 1.2 * peak(8)


@pytest.mark.parametrize("seed", range(10))
def test_a_damaged_log_raises_nothing_and_no_suspect_of_silence_is_waiting(seed):
    chance = random.Random(seed)
    log = "".join(reversed(LOGS.values())) + samples.told(10, 5, 5) + raised(4, "ValueError: no")
    for _ in range(60):
        at = chance.randrange(len(log))
        log = log[:at] + chance.choice(["", "\n", "-", "9" * 30, "\0", ","]) + log[at + chance.randrange(30) :]
    (timeout,) = [found for found in verdicts(log) if found.kind.endswith("timeout")]
    assert timeout.waiting
    assert "do not match" in timeout.summary or not set(timeout.waiting) & set(timeout.suspects)
