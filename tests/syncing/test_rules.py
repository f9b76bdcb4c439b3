"""The findings on logged values, on records alone."""

from lightning_ddp_guard.syncing import rules
from tests.syncing.test_reduction import by_rank


def test_a_missing_key_counts_only_on_ranks_that_had_batches():
    assert not list(rules.keys_differ([by_rank(1, 2)], lambda _: {0, 1}, repaired=True))
    (finding,) = rules.keys_differ([by_rank(1, 2)], lambda _: {0, 1, 3}, repaired=True)
    assert (finding.ranks, finding.repaired, finding.detail) == ((3,), True, "")


def test_a_long_list_of_missing_keys_is_cut_short():
    (finding,) = rules.keys_differ([by_rank(1, name=f"x{n}") for n in range(8)], lambda _: {0, 1}, repaired=False)
    assert finding.detail.splitlines()[4:] == ["'x4': not on rank 1", "and 3 more"]


def test_the_gravest_of_the_missing_keys_comes_first():
    values = [by_rank(1, name=name) for name in ("whole", "partial")]
    findings = rules.keys_differ(values, lambda _: {0, 1}, True, lambda value: value.spec.call.name == "whole")
    assert [finding.verdict for finding in findings] == ["Not certain", "Repaired"]


def test_another_order_of_the_same_names_is_found():
    (finding,) = rules.order_differs([["a", "b"], ["a", "b"], ["b", "a"], ["a"]])
    assert finding.ranks == (2,)


def test_an_unsynced_mean_that_was_reduced_is_reported_only_if_it_is_monitored():
    plain = by_rank(1, 2, sync_dist=False)
    monitored = by_rank(1, 2, sync_dist=False, monitor="EarlyStopping")
    assert not list(rules.unsynced_values([plain], repairing=True))
    assert [finding.repaired for finding in rules.unsynced_values([plain], repairing=False)] == [False]
    (finding,) = rules.unsynced_values([monitored], repairing=True)
    assert finding.repaired and "steers EarlyStopping" in finding.summary
