import math

import pytest
import torch
from torch.testing import assert_close

from trl_explore.functional.statistics import cluster_information, info_nce


def test_info_nce_against_literal_numbers():
    loss, hit = info_nce(torch.tensor([[1.0], [2.0]]), torch.tensor([[0.0], [1.0]]))
    assert_close(loss, torch.tensor([math.log(1 + math.e), math.log(1 + math.e**-2)]))
    assert hit.tolist() == [0, 1]


def test_rows_that_are_not_valid_are_as_if_absent():
    queries, keys = torch.randn(2, 3, 6, 4)
    valid = torch.tensor([True, False, True, True, False, True])
    expected = info_nce(queries[:, valid], keys[:, valid])
    for ours, theirs in zip(info_nce(queries, keys, valid), expected, strict=True):
        assert_close(ours[:, valid], theirs)
        assert not ours[:, ~valid].any()


def test_cluster_information_is_the_papers_sum():
    first, second = torch.randn(2, 20, 3, dtype=torch.float64).mul(3).softmax(-1)
    joint = sum(torch.outer(a, b) + torch.outer(b, a) for a, b in zip(first, second, strict=True))
    joint /= joint.sum()
    expected = sum(
        joint[a, b] * (joint[a, b] / joint[a].sum() / joint[:, b].sum()).log()
        for a in range(3)
        for b in range(3)
    )
    assert_close(cluster_information(first, second), expected)
    one_cluster = torch.eye(3)[[0, 0]]
    assert cluster_information(one_cluster, one_cluster) == pytest.approx(0)
