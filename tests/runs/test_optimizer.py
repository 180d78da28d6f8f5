import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchrl.objectives import SoftUpdate

from trl_explore.modules import FlatEncoder, RecurrentQNetwork
from trl_explore.objectives import R2D2Loss
from trl_explore.runs import Optimizer
from trl_explore.runs.optimizer import Polyak


@pytest.mark.parametrize("cap", [0.01, 1e6])
def test_each_network_is_clipped_on_its_own_as_torch_would(cap):
    networks, inputs = [nn.Linear(3, 2), nn.Linear(3, 5)], torch.randn(4, 3)
    twins = copy.deepcopy(networks)
    optimizer = Optimizer(dict.fromkeys(networks, 0.1), eps=1e-8, max_grad_norm=cap)
    optimizer.minimize(sum(network(inputs).square().sum() for network in networks))
    for network, twin in zip(networks, twins, strict=True):
        twin(inputs).square().sum().backward()
        nn.utils.clip_grad_norm_(twin.parameters(), cap)
        assert_close([x.grad for x in network.parameters()], [x.grad for x in twin.parameters()])


def test_polyak_moves_the_target_as_soft_update_does():
    network = RecurrentQNetwork(FlatEncoder((3,)), num_actions=2, hidden_size=6)
    ours, stock = R2D2Loss(network), R2D2Loss(network)
    updaters = Polyak(ours, 0.25), SoftUpdate(stock, tau=0.25)
    before = copy.deepcopy(ours.target_network_params.to_dict())
    for _ in range(3):
        for weight in network.parameters():
            weight.data.add_(torch.randn_like(weight))
        for updater in updaters:
            updater.step()
    assert_close(ours.target_network_params.to_dict(), stock.target_network_params.to_dict())
    with pytest.raises(AssertionError):
        assert_close(ours.target_network_params.to_dict(), before)
