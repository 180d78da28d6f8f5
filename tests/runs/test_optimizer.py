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
    gradients = optimizer.gradients(sum(network(inputs).square().sum() for network in networks))
    for twin in twins:
        twin(inputs).square().sum().backward()
        nn.utils.clip_grad_norm_(twin.parameters(), cap)
    assert_close(gradients, [x.grad for twin in twins for x in twin.parameters()])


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


@pytest.mark.parametrize(
    ("kind", "stock"),
    [
        ("adam", lambda x: torch.optim.Adam(x, 0.1, eps=1e-3, weight_decay=0.01)),
        ("sgd", lambda x: torch.optim.SGD(x, 0.1, weight_decay=0.01)),
        ("adadelta", lambda x: torch.optim.Adadelta(x, 0.1, eps=1e-3, weight_decay=0.01)),
        ("rmsprop", lambda x: torch.optim.RMSprop(x, 0.1, 0.95, 1e-3, 0.01)),
        (
            "rmsprop_centered",
            lambda x: torch.optim.RMSprop(x, 0.1, 0.95, 1e-3, 0.01, centered=True),
        ),
    ],
)
def test_each_kind_steps_as_torchs_own(kind, stock):
    ours = torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours).to(memory_format=torch.contiguous_format)
    optimizer = Optimizer({ours: 0.1}, eps=1e-3, kind=kind, weight_decay=0.01)
    reference = stock(theirs.parameters())
    for images in torch.randn(4, 5, 2, 3, 3):
        optimizer.minimize(ours(images).square().mean())
        reference.zero_grad()
        theirs(images).square().mean().backward()
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_an_added_network_has_its_own_epsilon_and_cap_after_loading_too():
    networks, inputs = [nn.Linear(3, 2), nn.Linear(3, 5)], torch.randn(4, 3)
    twins = copy.deepcopy(networks)
    optimizer = Optimizer({networks[0]: 0.1}, eps=1.0, max_grad_norm=0.01)
    optimizer.add({networks[1]: 0.2}, eps=1e-8)
    shared = Optimizer(dict(zip(networks, (0.1, 0.2), strict=True)), eps=5.0, max_grad_norm=5.0)
    optimizer.load_state_dict(shared.state_dict())
    stock = torch.optim.Adam(twins[0].parameters(), 0.1, eps=1.0)
    stock.add_param_group({"params": twins[1].parameters(), "lr": 0.2, "eps": 1e-8})
    for _ in range(3):
        optimizer.minimize(sum(network(inputs).square().sum() for network in networks))
        stock.zero_grad()
        sum(twin(inputs).square().sum() for twin in twins).backward()
        nn.utils.clip_grad_norm_(twins[0].parameters(), 0.01)
        stock.step()
    assert_close([x.state_dict() for x in networks], [x.state_dict() for x in twins])
