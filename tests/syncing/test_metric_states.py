import torch

from lightning_ddp_guard.syncing.metrics import merge_lists, merge_tensors

EMPTY = torch.empty(0)


def test_a_rank_without_updates_counts_in_a_mean_as_in_torchmetrics_and_has_no_shape_in_a_sum():
    values = [torch.tensor(0.0), torch.tensor(2.0), torch.tensor(7.0)]
    assert merge_tensors(values, [0, 3, 1], "mean") == 3
    assert merge_tensors([torch.tensor(0.0), torch.ones(3), torch.ones(3)], [0, 1, 1], "sum").tolist() == [2, 2, 2]


def test_an_unreduced_tensor_is_stacked_for_every_rank_as_torchmetrics_does():
    assert merge_tensors([torch.zeros(1), torch.ones(1)], [0, 1], None).tolist() == [[0], [1]]
    assert merge_tensors([torch.zeros(1), torch.ones(1)], [0, 1], lambda stacked: stacked.shape) == (2, 1)


def test_an_unreduced_tensor_keeps_its_row_where_the_default_has_another_shape():
    assert merge_tensors([torch.zeros(1), torch.tensor(2.0), torch.ones(1)], [0, 1, 1], None).tolist() == [
        [0],
        [2],
        [1],
    ]
    assert merge_tensors([torch.zeros(()), torch.ones(2)], [0, 1], None).tolist() == [[0, 0], [1, 1]]


def test_a_tensor_that_grows_is_concatenated_whether_or_not_the_lengths_agree():
    assert merge_tensors([torch.ones(2), torch.zeros(2)], [1, 1], "cat", grows=True).tolist() == [1, 1, 0, 0]
    assert merge_tensors([torch.ones(2), EMPTY, torch.zeros(1)], [1, 0, 1], "cat", grows=True).tolist() == [1, 1, 0]


def test_an_empty_list_does_not_change_the_dtype():
    assert merge_lists([[], [torch.ones(2, 3, dtype=torch.long)]], "cat", EMPTY).dtype == torch.long
    assert merge_lists([[], []], "cat", EMPTY).shape == (0,)


def test_ragged_and_unreduced_lists_stay_lists():
    ragged = merge_lists([[torch.ones(1, 2)], [torch.ones(1, 3)]], "cat", EMPTY)
    assert [item.shape for item in ragged] == [(1, 2), (1, 3)]
    assert merge_lists([["a", "c", "d"], [], ["b"]], None, EMPTY) == ["a", "b", "c", "d"]
