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
