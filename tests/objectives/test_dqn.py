import itertools

import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.data import Unbounded
from torchrl.objectives import DQNLoss, HardUpdate

from trl_explore.modules import FlatEncoder, MultiTaskQNetwork, QNetwork
from trl_explore.objectives import NStepDQNLoss
from trl_explore.runs.optimizer import Polyak

pytestmark = pytest.mark.filterwarnings("ignore:No target network updater")


def windows(rows=24, steps=3, width=4, actions=3):
    terminated, truncated = torch.rand(2, rows, steps, 1) < 0.25
    after = {"observation": torch.randn(rows, steps, width), "reward": torch.randn(rows, steps, 1)}
    after |= {"terminated": terminated, "done": terminated | truncated}
    first = {"observation": torch.randn(rows, steps, width)}
    return TensorDict(
        {**first, "action": torch.randint(actions, (rows, steps)), "next": after}, [rows, steps]
    )


def with_an_older_target(**options):
    online, older = (QNetwork(FlatEncoder((4,)), 3, [8]) for _ in range(2))
    newer = {name: value.clone() for name, value in online.state_dict().items()}
    online.load_state_dict(older.state_dict())
    loss = NStepDQNLoss(online, **options)
    online.load_state_dict(newer)
    return loss, online, older


def plain_errors(batch, online, target, gamma, double):
    errors = []
    for row in batch:
        total, discount = 0.0, 1.0
        for step in row:
            total += discount * step["next", "reward"].item()
            discount *= float(step.get("gamma", gamma)) ** float(step.get(("next", "elapsed"), 1))
            if step["next", "done"]:
                break
        if not step["next", "terminated"]:
            last = step["next", "observation"]
            total += discount * target(last)[(online if double else target)(last).argmax()].item()
        errors.append(total - online(row["observation"][0])[row["action"][0]].item())
    return torch.tensor(errors)


@pytest.mark.parametrize(
    ("double", "steps", "distance"),
    [*itertools.product([True, False], [1, 4], ["huber", "squared"])],
)
def test_it_matches_a_scalar_reference_that_reads_the_target_network(double, steps, distance):
    loss, *networks = with_an_older_target(
        gamma=0.9, double=double, distance=distance, reduction="none"
    )
    batch = windows(steps=steps)
    size = plain_errors(batch, *networks, 0.9, double).abs()
    expected = size**2 if distance == "squared" else torch.where(size < 1, size**2 / 2, size - 0.5)
    assert_close(loss(batch)["loss_q"], expected)
    assert_close(batch["td_error"], size.unsqueeze(1).expand(-1, steps))


def test_each_step_may_have_its_own_discount_and_length():
    loss, *networks = with_an_older_target()
    batch = windows().set("gamma", torch.rand(24, 3).round(decimals=1))
    batch["next", "elapsed"] = torch.randint(4, (24, 3, 1)).float()
    loss(batch)
    assert_close(batch["td_error"][:, 0], plain_errors(batch, *networks, None, True).abs())


def test_importance_weights_multiply_each_transitions_own_loss():
    network = nn.Linear(1, 1, bias=False).requires_grad_(True)
    nn.init.zeros_(network.weight)
    batch = windows(2, 1, width=1, actions=1)[:, 0]
    batch["next", "reward"] = torch.tensor([[1.0], [3.0]])
    batch["priority_weight"] = torch.tensor([1.0, 0.5])
    assert NStepDQNLoss(network, distance="squared")(batch)["loss_q"] == (1 + 0.5 * 9) / 2


def test_the_target_begins_as_a_copy_and_moves_only_when_told():
    network = QNetwork(FlatEncoder((4,)), 3, [8])
    loss = NStepDQNLoss(network)
    assert isinstance(loss, DQNLoss)

    def is_in_step():
        return (loss.target_value_network_params == loss.value_network_params.data).all()

    for updater in (Polyak(loss, 1.0), HardUpdate(loss, value_network_update_interval=0)):
        assert is_in_step()
        loss(windows())["loss_q"].backward()
        torch.optim.SGD(network.parameters(), lr=0.1).step()
        assert not is_in_step()
        updater.step()
    assert is_in_step()


@pytest.mark.parametrize(("terminated", "error"), [(False, 0.0), (True, 10 - 1.9)])
def test_a_time_limit_bootstraps_so_a_reward_of_one_is_worth_ten(terminated, error):
    network = nn.Linear(4, 3)
    nn.init.zeros_(network.weight), nn.init.constant_(network.bias, 10)
    batch = windows(1, 3)
    ends = torch.tensor([False, True, False]).view(1, 3, 1)
    batch["next"].update({"reward": ends * 0 + 1.0, "done": ends, "terminated": ends & terminated})
    assert NStepDQNLoss(network, gamma=0.9)(batch)["td_error_mean"] == pytest.approx(
        error, abs=1e-5
    )


@pytest.mark.parametrize("double", [True, False])
def test_an_action_that_a_task_lacks_is_never_bootstrapped_from(double):
    network = MultiTaskQNetwork.from_specs([Unbounded(4)] * 2, [2, 3])
    for head in network.heads:  # Any padding of zero would be the best action.
        nn.init.zeros_(head.weight), nn.init.constant_(head.bias, -10)
    batch = windows(4, 1, actions=2)
    batch["next"].update(
        {key: batch["next", key] * False for key in ("done", "terminated", "reward")}
    )
    NStepDQNLoss(network, gamma=0.5, double=double)(batch)["loss_q"].backward()
    assert_close(batch["td_error"], torch.full((4, 1), 5.0))
    assert all(weight.grad.isfinite().all() for weight in network.parameters())


def test_one_hot_actions_other_keys_and_single_steps_give_the_same_loss():
    loss, batch = with_an_older_target()[0], windows(steps=1)
    expected = loss(batch)["loss_q"]
    other = batch[:, 0].clone().rename_key_(("next", "reward"), ("next", "paid"))
    other["move"] = nn.functional.one_hot(other.pop("action"), 3).bool()
    loss.set_keys(reward="paid", action="move", priority="surprise")
    assert_close(loss(other)["loss_q"], expected)
    assert_close(other["surprise"], batch["td_error"][:, 0])


def test_a_window_stops_at_a_reset_and_before_padding_whose_garbage_counts_for_nothing():
    (loss, online, _), batch = with_an_older_target(reduction="none"), windows()
    expected = loss(batch[:, :2].clone())["loss_q"]
    reset = batch.clone().set("is_init", (torch.arange(3) == 2).expand(24, 3))
    assert_close(loss(reset)["loss_q"], expected)

    mask = (torch.arange(3) < 2) & (torch.arange(24) > 0).unsqueeze(1)
    for key in ("observation", ("next", "observation"), ("next", "reward")):
        batch[key][~mask] = torch.nan
    padded = loss(batch.set(("collector", "mask"), mask))["loss_q"]
    assert_close(padded, expected * mask[:, 0])
    padded.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in online.parameters())


def test_it_is_one_graph_under_torch_compile():
    loss, batch = with_an_older_target()[0], windows()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(compiled(batch.clone())["loss_q"], loss(batch)["loss_q"])
