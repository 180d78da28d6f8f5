import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.data import Bounded, Unbounded

from trl_explore.modules import MultiTaskQNetwork, QActor


def shares(values, **options):
    network = nn.Linear(1, len(values))
    network.weight.data.zero_(), network.bias.data.copy_(torch.tensor(values))
    acted = QActor(network, **options)(TensorDict({"observation": torch.ones(40_000, 1)}, [40_000]))
    return acted["action"].bincount(minlength=len(values)) / 40_000


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([1, 5, 5, -torch.inf], {}, [0, 0.5, 0.5, 0]),
        ([1, 5, 2, -torch.inf], {"epsilon": 0.3}, [0.1, 0.8, 0.1, 0]),
        ([0, 2, -torch.inf], {"temperature": 2.0}, [0.2689, 0.7311, 0]),
        ([1e6, 1e6 + 2, -torch.inf], {"temperature": 2.0}, [0.2689, 0.7311, 0]),
        ([0, 1e-3], {"temperature": 0.0}, [0, 1]),
        ([0, 9, -torch.inf], {"temperature": 0.01, "epsilon": 1.0}, [0.5, 0.5, 0]),
    ],
)
def test_actions_are_drawn_as_often_as_they_should_be(values, options, expected):
    drawn, expected = shares(values, **options), torch.tensor(expected).float()
    assert_close(drawn, expected, atol=0.01, rtol=0)
    assert drawn[expected == 0].sum() == 0


def test_a_negative_temperature_is_refused():
    with pytest.raises(ValueError, match="temperature must lie between 0"):
        shares([0.0], temperature=-1)


def three_tasks(**options):
    return MultiTaskQNetwork.from_specs([Unbounded(n) for n in (4, 6, 2)], [2, 3, 3], **options)


def test_rows_in_any_order_get_their_own_tasks_blocks_and_padding_is_not_read():
    network, observation = three_tasks(), torch.randn(12, 6)
    task, order = torch.arange(12) % 3, torch.randperm(12)
    values = network(observation)
    assert_close(network(observation[order], task[order]), values[order])
    for row, m in enumerate(task.tolist()):
        own = observation[row : row + 1, : (4, 6, 2)[m]]
        expected = network.heads[m](network.shared(network.inputs[m](own)))[0]
        assert_close(values[row, : len(expected)], expected)
    assert values[::3, 2].eq(-torch.inf).all()


@pytest.mark.parametrize("share", [True, False])
def test_one_tasks_gradient_reaches_another_only_through_the_shared_block(share):
    network, observation = three_tasks(share=share), torch.randn(6, 6)
    before = network(observation)
    before[1::3].sum().backward()
    torch.optim.SGD(network.parameters(), lr=0.1).step()
    assert network(observation)[2::3].equal(before[2::3]) != share


def test_the_papers_sizes():
    def shapes(module):
        return [list(x.shape) for x in module.parameters() if x.ndim == 2]

    assert shapes(three_tasks())[2:6] == [[80, 2], [80, 80], [80, 80], [2, 80]]
    frames = Bounded(0, 255, (4, 84, 84), dtype=torch.uint8)
    atari = MultiTaskQNetwork.from_specs([frames] * 2, [6, 3], shared_sizes=[512])
    assert shapes(atari) == [[512, 3136], [6, 512], [3, 512]]
    with pytest.raises(ValueError, match=r"\[4, 84, 84\] give 3136 features and those of \[4\]"):
        MultiTaskQNetwork.from_specs([frames, Unbounded(4)], [6, 2])
