import pytest
import torch
from torch.testing import assert_close

from trl_explore.functional import running_returns
from trl_explore.functional.images import random_shift
from trl_explore.functional.returns import (
    importance_weights,
    n_step_returns,
    sequence_priority,
)
from trl_explore.functional.statistics import whiten


@pytest.mark.parametrize("compiled", [False, True])
def test_n_step_returns_bootstrap_at_a_truncation_and_not_at_a_termination(compiled):
    function = n_step_returns
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    reward, value = torch.tensor([[1.0, 2, 3, 4, 5]]), torch.tensor([[10.0, 20, 30, 40, 50]])
    done, terminated = torch.tensor([[0, 1, 0, 1, 0]]), torch.tensor([[0, 0, 0, 1, 0]])
    returns = function(reward, value, done.bool(), terminated.bool(), gamma=0.5, n=3)
    assert returns.tolist() == [[7.0, 12.0, 5.0, 4.0, 30.0]]


@pytest.mark.parametrize("length", [1, 2, 7, 16, 33])
def test_running_returns_equal_a_loop(length):
    reward, starts, total = torch.randn(4, length), torch.rand(4, length) < 0.2, torch.randn(4)
    actual = running_returns(reward, starts, total, gamma=0.9)
    for t in range(length):
        total = reward[:, t] + 0.9 * total * ~starts[:, t]
        assert_close(actual[:, t], total)


def test_shapes_that_would_broadcast_are_refused():
    flags = torch.zeros(3, 4, dtype=torch.bool)
    with pytest.raises(ValueError, match=r"reward is \[3, 4, 1\], next_value is \[3, 4\]"):
        n_step_returns(torch.zeros(3, 4, 1), torch.zeros(3, 4), flags, flags, gamma=0.9, n=2)


def test_priority_mixes_max_and_mean_of_the_valid_steps():
    errors = torch.tensor([[1.0, -3.0, torch.nan], [5.0, 5.0, 5.0]])
    valid = torch.tensor([[True, True, False], [False, False, False]])
    assert_close(sequence_priority(errors, valid), torch.tensor([2.9, 0.0]))


def test_the_rarest_draw_has_weight_one():
    weights = importance_weights(torch.tensor([8.0, 1.0, 27.0]), beta=1 / 3)
    assert_close(weights, torch.tensor([1 / 2, 1, 1 / 3]))


@pytest.mark.parametrize("scale", [1e-2, 1.0, 1e3])
def test_whitened_embeddings_have_unit_covariance_at_any_scale(scale):
    white = whiten(scale * (torch.randn(500, 4) @ (torch.eye(4) + 0.5) + 3))
    assert_close(white.mean(0), torch.zeros(4), atol=1e-4, rtol=0)
    assert_close(white.T.cov(), torch.eye(4), atol=2e-3, rtol=0)


def test_whitening_survives_low_rank_and_works_in_float32():
    assert whiten(torch.ones(8, 4)).eq(0).all()
    assert whiten(1e3 * torch.randn(64, 1).expand(64, 32)).isfinite().all()
    with torch.autocast("cpu", torch.bfloat16):
        assert whiten(torch.randn(16, 4).bfloat16()).dtype == torch.float32


def test_each_image_gets_its_own_shift_and_its_channels_share_it():
    images = torch.zeros(1000, 2, 9, 9, dtype=torch.uint8)
    images[:, :, 4, 4] = 255
    shifted = random_shift(images, 2)
    assert torch.equal(shifted[:, 0], shifted[:, 1])
    places = {tuple(place) for place in shifted[:, 0].nonzero()[:, 1:].tolist()}
    assert places == {(row, column) for row in range(2, 7) for column in range(2, 7)}
