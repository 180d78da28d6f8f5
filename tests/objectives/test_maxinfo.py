"""MaxInfoSAC against TorchRL's own SAC, and its bonus against the equation."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close
from torchrl.objectives import SACLoss, SoftUpdate

from tests.compile.cases import CASES, play
from trl_explore.envs import GymVectorEnv
from trl_explore.transforms import MaxInfoReward


def pendulum():
    return GymVectorEnv.from_id("Pendulum-v1", 3, max_steps=4)


def test_the_raw_bonus_is_the_mean_log_variance_of_the_change_and_of_the_reward():
    bonus = MaxInfoReward.from_env(pendulum(), members=2, normalizer=None)
    with torch.no_grad():
        bonus.ensemble.weights[-1].zero_()
        bonus.ensemble.biases[-1].copy_(torch.tensor([[[0.0, 0, 0, 0]], [[2, 4, 0, 6]]]))
    expected = ((math.log(1) + math.log(4) + math.log(1e-6)) / 3 + math.log(9)) / 2
    rollout = bonus(play(pendulum()))
    assert_close(rollout["next", "intrinsic_reward"], torch.full((3, 6, 1), expected))


def test_information_is_the_bonus_and_its_gradient_reaches_the_action_alone():
    bonus = MaxInfoReward.from_env(pendulum(), scale=0.5)
    steps = bonus(play(pendulum())).reshape(-1)
    action = steps["action"].clone().requires_grad_()
    gained = bonus.information(steps["observation"], action)
    assert_close(gained, steps["next", "intrinsic_reward"])
    gained.sum().backward()
    assert action.grad.all() and all(x.grad is None for x in bonus.parameters())


@pytest.mark.parametrize("terminated", [False, True])
def test_a_constant_bonus_shifts_sacs_target_and_its_actors_loss(terminated, monkeypatch):
    loss, batch = CASES["MaxInfoSACLoss"]()
    batch["next", "terminated"].fill_(terminated)
    loss.log_weight.data.fill_(math.log(0.5))
    monkeypatch.setattr(loss, "_information", lambda steps, _: torch.full((len(steps), 1), 3.0))
    plain = SACLoss(loss.actor_network, copy.deepcopy(loss.qvalue_network), target_entropy=-1.0)
    plain.make_value_estimator(gamma=0.9)
    SoftUpdate(plain, tau=0.5)
    for name in ("qvalue_network_params", "target_qvalue_network_params"):
        getattr(plain, name).data.update_(getattr(loss, name).data)
    shifted, reward = batch.clone(), batch["next", "reward"].clone()
    shifted["next", "reward"] += 0.0 if terminated else 0.9 * 0.5 * 3
    torch.manual_seed(0)
    expected = plain(shifted)
    torch.manual_seed(0)
    got = loss(batch)
    assert_close(got["loss_qvalue"], expected["loss_qvalue"])
    assert_close(got["loss_actor"], expected["loss_actor"] - 1.5)
    assert batch["next", "reward"].equal(reward) and set(got.keys()) == set(loss.out_keys)


@pytest.mark.parametrize(("now", "sign"), [(1.0, -1), (3.0, 1)])
def test_the_weight_rises_while_the_policy_learns_less_than_its_average(now, sign, monkeypatch):
    loss, batch = CASES["MaxInfoSACLoss"]()

    def information(steps, weights):
        return torch.full((len(steps), 1), now if weights is loss.actor_network_params else 2.0)

    monkeypatch.setattr(loss, "_information", information)
    loss(batch)["loss_information_weight"].backward()
    assert loss.log_weight.grad == sign
