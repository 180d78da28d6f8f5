import math
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from trl_explore.functional.counts import HASHES, count_visits, hash_keys
from trl_explore.functional.distances import elliptical_distances


@pytest.mark.parametrize("seed", range(5))
def test_counts_equal_a_dictionarys_however_time_is_cut(seed):
    torch.manual_seed(seed)
    keys, counted, starts = (
        torch.randint(6, (3, 40)),
        torch.rand(3, 40) < 0.8,
        torch.rand(3, 40) < 0.1,
    )
    expected = torch.zeros(3, 40, dtype=torch.int32)
    for row in range(3):
        seen = Counter()
        for t, key in enumerate(keys[row].tolist()):
            seen = Counter() if starts[row, t] else seen
            expected[row, t] = seen[key]
            seen[key] += int(counted[row, t])
    table = torch.zeros(3, HASHES, 512, dtype=torch.int32)
    parts = zip(
        *(x.split([1, 13, 26], 1) for x in (hash_keys(keys[..., None]), counted, starts)),
        strict=True,
    )
    counts = [count_visits(table, hashes, c, s.cumsum(1)) for hashes, c, s in parts]
    assert torch.cat(counts, 1).equal(expected)


@pytest.mark.parametrize("kind", ["integers", "grids", "floats"])
def test_collisions_come_at_the_stated_rate(kind):
    numbers = torch.arange(64 * 1100).view(64, 1100, 1)
    keys = {
        "integers": numbers,
        "grids": (numbers >> torch.arange(17) & 1).byte(),
        "floats": numbers / 4,
    }
    hashes, table = hash_keys(keys[kind]), torch.zeros(64, HASHES, 4096, dtype=torch.int32)
    counts = count_visits(table, hashes, (torch.arange(1100) < 1000).expand(64, -1), None)
    stated = (1 - math.exp(-1000 / 4096)) ** 2
    assert (counts[:, 1000:] > 0).float().mean() == pytest.approx(stated, rel=0.2)


@pytest.mark.parametrize("lengths", [[150], [1, 70, 79]])
def test_elliptical_distances_equal_a_plain_solve(lengths):
    z, starts = 30 * torch.randn(2, 150, 5), torch.rand(2, 150) < 0.02
    eye, expected = torch.eye(5, dtype=torch.float64), torch.zeros(2, 150)
    for row in range(2):
        covariance = 0.1 * eye
        for t, point in enumerate(z[row].double()):
            covariance = 0.1 * eye if starts[row, t] else covariance
            expected[row, t] = point @ torch.linalg.solve(covariance, point)
            covariance = covariance + point.outer(point)
    inverse = (eye / 0.1).repeat(2, 1, 1)
    parts = zip(z.split(lengths, 1), starts.split(lengths, 1), strict=True)
    assert_close(
        torch.cat([elliptical_distances(inverse, *p, ridge=0.1) for p in parts], 1), expected
    )
