"""Bonuses for several agents, on VMAS, and for observations and actions with several entries."""

import copy

import pytest
import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, Composite, MultiOneHot, Unbounded
from torchrl.envs import EnvBase, InitTracker, RewardSum, StepCounter, VmasEnv, check_env_specs

from tests.transforms.neighbours import made_for
from tests.transforms.test_contract import BONUSES, STORED_WHOLE
from trl_explore.integrations import BonusLearner
from trl_explore.objectives import IntrinsicLoss
from trl_explore.transforms import (
    EpisodicCountReward,
    FeatureCountReward,
    MixRewards,
    RNDReward,
    SocialInfluenceReward,
)
from trl_explore.transforms.bonuses import BONUSES as SHIPPED

KINDS = [kind for kind in SHIPPED.values() if kind is not SocialInfluenceReward]
assert set(KINDS) <= set(BONUSES)
OWN = {
    "observation_key": ("agents", "observation"),
    "action_key": ("agents", "action"),
    "out_key": ("agents", "bonus"),
}
EACH = ("next", "agents", "bonus")


def vmas(**options):
    env = VmasEnv("navigation", num_envs=2, n_agents=3, max_steps=6, seed=0, **options)
    return env.append_transform(InitTracker())


def as_one_agent(bonus, rollout, agent):
    """Score one agent's steps with the same weights, as if it were alone in its env."""
    alone = copy.deepcopy(bonus.clone())
    alone.num_agents, alone.start_state = None, "initial"
    steps = rollout.select("is_init", ("next", "done"))
    for key in (("agents", "observation"), ("agents", "action"), ("next", "agents", "observation")):
        steps[key] = rollout[key][:, :, agent]
    return alone(steps)[EACH]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("continuous", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_each_agent_has_its_own_reward_and_memory_from_shared_weights(kind, continuous):
    bonus = made_for(kind, env := vmas(continuous_actions=continuous), **OWN)
    mix = MixRewards([("agents", "reward"), ("agents", "bonus")], ("agents", "total"))
    env = env.append_transform(bonus).append_transform(mix)
    check_env_specs(env)
    rollout = next(iter(Collector(env, None, frames_per_batch=28))).clone()
    assert rollout[EACH].shape == (2, 14, 3, 1)
    for agent in range(3):
        expected = as_one_agent(bonus, rollout, agent)
        assert_close(rollout[EACH][:, :, agent], expected, atol=1e-4, rtol=1e-3)
    shuffled = rollout.reshape(-1)[torch.randperm(28)]
    for batch in (rollout, shuffled):
        assert_close(bonus(batch.clone())[EACH], batch[EACH], atol=1e-4, rtol=1e-3)
        assert all(value.isfinite() for value in IntrinsicLoss(bonus)(batch).values())
    follower = bonus.clone()
    followed = [follower.follow(part.clone()) for part in rollout.split(5, 1)]
    assert_close(torch.cat(followed, 1)[EACH], rollout[EACH], atol=1e-4, rtol=1e-3)
    assert BonusLearner(bonus).fit(rollout).keys() >= set(bonus.loss_keys)


def test_one_agents_gain_makes_features_new_to_it_alone():
    env = vmas()
    options = {"most_gains": 9, "reward_key": ("agents", "reward"), "position_weight": 0}
    bonus = FeatureCountReward.from_env(env, resolution=1e3, rarity=0, **options, **OWN)
    rollout = env.rollout(3)
    rollout["next", "agents", "reward"].zero_()[:, 2, 1] = 1
    assert bonus.follow(rollout)[EACH][0, :, :, 0].tolist() == [[1, 1, 1], [0, 0, 0], [0, 1, 0]]


def test_one_agents_visit_is_new_to_another():
    env = vmas()
    bonus = EpisodicCountReward.from_env(env, resolution=1e3, exponent=1, **OWN)
    rewards = env.append_transform(bonus).rollout(3)[EACH]
    assert_close(rewards[0, :, :, 0], torch.tensor([[1.0], [1 / 2], [1 / 3]]).expand(3, 3))


def test_a_team_bonus_is_added_to_each_agents_reward_and_can_be_summed():
    env = vmas()
    team = RNDReward.from_env(env, **OWN | {"out_key": "intrinsic_reward"})
    mix = MixRewards([("agents", "reward"), "intrinsic_reward"], ("agents", "total"))
    total = RewardSum([("agents", "total")], [("agents", "sum")], reset_keys=["_reset"])
    env = env.append_transform(team).append_transform(mix).append_transform(total)
    after = env.rollout(4)["next"]
    assert after["intrinsic_reward"].shape == (2, 4, 1)
    expected = after["agents", "reward"] + after["intrinsic_reward"].unsqueeze(2)
    assert_close(after["agents", "total"], expected)
    assert_close(after["agents", "sum"], expected.cumsum(1))
    with pytest.raises(ValueError, match="under the agents' group"):
        check_env_specs(
            vmas().append_transform(team.clone()).append_transform(MixRewards(mix.streams))
        )


class Robot(EnvBase):
    """A camera, a state and a goal, with a force and two switches to act by."""

    def __init__(self):
        super().__init__(batch_size=[2])
        sensors = Composite(
            camera=Bounded(0, 255, (3, 40, 40), dtype=torch.uint8), state=Unbounded(3)
        )
        self.observation_spec = Composite(sensors=sensors, goal=Categorical(4)).expand(2)
        action = Composite(force=Bounded(-1, 1, (2,)), switches=MultiOneHot([2, 3]))
        self.full_action_spec = Composite(action=action).expand(2)
        self.reward_spec = Unbounded((2, 1))

    def _reset(self, tensordict=None):
        return self.observation_spec.rand()

    def _step(self, tensordict):
        flags = dict.fromkeys(["done", "terminated"], torch.zeros(2, 1, dtype=torch.bool))
        return self._reset().update(TensorDict(reward=torch.rand(2, 1), **flags))

    def _set_seed(self, seed):
        torch.manual_seed(seed)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("seen", "acted"),
    [("sensors", "action"), ([("sensors", "state"), "goal"], ("action", "switches"))],
)
def test_composites_and_lists_of_keys_are_read_and_nothing_else(kind, seen, acted):
    env = Robot().append_transform(StepCounter(4)).append_transform(InitTracker())
    bonus = made_for(kind, env, observation_key=seen, action_key=acted)
    rollout = env.append_transform(bonus).rollout(7, break_when_any_done=False)
    expected, other = rollout["next", "intrinsic_reward"], rollout.clone()
    for steps in (other, other["next"]):
        steps["goal" if seen == "sensors" else ("sensors", "camera")].zero_()
    assert_close(bonus(other)["next", "intrinsic_reward"], expected, atol=1e-4, rtol=1e-3)
    losses = IntrinsicLoss(bonus)(rollout)
    assert all(losses[name].requires_grad for name in bonus.loss_keys if name.startswith("loss_"))
    if kind not in STORED_WHOLE:
        for steps in (other, other["next"]):
            steps["sensors", "state"].mul_(-3)
        assert not bonus(other)["next", "intrinsic_reward"].equal(expected)
