import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from trl_explore.modules import ConvEncoder
from trl_explore.objectives import WMSELoss


def pairs(first, second):
    return TensorDict(observation=first, next={"observation": second}, batch_size=[len(first)])


def test_the_loss_is_the_mahalanobis_distance_within_pairs():
    first, second = torch.randn(2, 50, 3, dtype=torch.float64) @ torch.randn(3, 3).double()
    precision = np.linalg.inv(np.cov(np.concatenate([first, second]).T))
    gaps = (first - second).numpy()
    expected = np.einsum("ni,ij,nj->n", gaps, precision, gaps).mean() / 3
    loss = WMSELoss(nn.Identity(), ridge=0.0)(pairs(first, second))["loss_wmse"]
    assert loss.item() == pytest.approx(expected)


@pytest.mark.parametrize("ridge", [1e-4, 0.1])
def test_a_collapsed_direction_costs_as_much_as_one_of_noise(ridge):
    first, second = torch.randn(2, 4000, 2, dtype=torch.float64)
    second[:, 0] = first[:, 0]
    loss = WMSELoss(nn.Identity(), ridge=ridge)
    whole, collapsed = (
        loss(pairs(first * sizes, second * sizes))["loss_wmse"].item()
        for sizes in torch.tensor([[1.0, 1.0], [1e4, 1.0]])
    )
    # The persistent direction loses what the ridge hides of it, and the other all of its 2.
    assert whole == pytest.approx(1 + ridge / (1 + ridge), abs=0.04)
    assert collapsed == pytest.approx(1 + ridge / (2 + ridge), abs=0.001)


def test_a_direction_that_may_collapse_costs_nothing():
    first, second = torch.randn(2, 100, 2, dtype=torch.float64) * torch.tensor([1e4, 1.0])
    second[:, 0] = first[:, 0]
    assert WMSELoss(nn.Identity(), may_collapse=True)(pairs(first, second))["loss_wmse"] < 1e-6


def test_training_evens_out_the_variances_of_the_embedding():
    encoder = nn.Linear(3, 3)
    with torch.no_grad():
        encoder.weight.copy_(torch.diag(torch.tensor([1.0, 0.1, 0.03])))
    loss, optimizer = WMSELoss(encoder), torch.optim.Adam(encoder.parameters(), lr=0.02)
    for _ in range(200):
        first, noise = torch.randn(2, 256, 3)
        optimizer.zero_grad()
        loss(pairs(first, first + 0.3 * noise))["loss_wmse"].backward()
        optimizer.step()
    assert torch.linalg.cond(encoder.weight) < 1.5


@pytest.mark.parametrize("shape", [(1, 40, 40), (40, 40, 3), (40, 40)])
def test_identical_frames_give_a_finite_loss_and_gradient(shape):
    encoder, frames = ConvEncoder(shape, 8), torch.full((16, *shape), 7, dtype=torch.uint8)
    loss = WMSELoss(encoder)(pairs(frames, frames))["loss_wmse"]
    loss.backward()
    assert loss.isfinite() and all(weight.grad.isfinite().all() for weight in encoder.parameters())


def test_it_learns_what_persists_and_ignores_noise():
    encoder = nn.Linear(4, 1)
    loss, optimizer = WMSELoss(encoder), torch.optim.Adam(encoder.parameters(), lr=0.03)
    for _ in range(150):
        first, second = torch.randn(2, 128, 4)
        second[:, 2] = first[:, 2]
        optimizer.zero_grad()
        loss(pairs(first, second))["loss_wmse"].backward()
        optimizer.step()
    assert encoder.weight[0, 2].abs() > 0.99 * encoder.weight.norm()


def test_the_compiled_loss_agrees_on_fixed_noise_and_draws_fresh_noise():
    loss = WMSELoss(ConvEncoder((1, 40, 40), 4))
    batch = pairs(*torch.randint(256, (2, 16, 1, 40, 40), dtype=torch.uint8))
    compiled, values = torch.compile(loss, fullgraph=True, backend="aot_eager"), []
    for function in (loss, compiled):
        torch.manual_seed(1)
        values.append(function(batch)["loss_wmse"])
    assert_close(*values)
    assert compiled(batch)["loss_wmse"] != values[1]
