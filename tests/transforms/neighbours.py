"""Envs, collectors and a plain reference, for testing a bonus beside TorchRL's own parts."""

import copy

import torch
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, InitTracker, StepCounter

from tests.transforms.test_contract import OPTIONS, Peer
from trl_explore.testing.contract import NoiseEnv, scored_afresh
from trl_explore.transforms import EpisodicCountReward, MixRewards

BONUS, TOTAL = ("next", "intrinsic_reward"), ("next", "total_reward")


class OneNoiseEnv(EnvBase):
    """Without a batch dimension, as most of people's envs are."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(observation=Bounded(0.0, 1.0, (4,)))
        self.action_spec, self.reward_spec = Categorical(3), Unbounded(1)

    def _reset(self, tensordict=None):
        return TensorDict(observation=(2 * torch.rand(4)).floor() / 2 + 0.25)

    def _step(self, tensordict):
        ended = torch.rand(1) < 0.1
        return self._reset().update({"reward": torch.rand(1), "done": ended, "terminated": ended})

    def _set_seed(self, seed):
        torch.manual_seed(seed)


def plain_env(*transforms, batched=True):
    env = NoiseEnv() if batched else OneNoiseEnv()
    for transform in (Peer(), StepCounter(9), InitTracker(), *transforms):
        env = env.append_transform(transform)
    return env


def made_for(kind, env, **options):
    options = {"update_stats": False, **copy.deepcopy(OPTIONS.get(kind, {})), **options}
    if kind is EpisodicCountReward:
        options["resolution"] = 0.25
    with torch.random.fork_rng():  # So that every bonus meets the same episodes.
        return kind.from_env(env, **options)


def with_bonus(kind, *, before=(), after=(), batched=True):
    """Return an env with the bonus and MixRewards on it, and the bonus."""
    bonus = made_for(kind, env := plain_env(*before, batched=batched))
    for transform in (bonus, MixRewards(), *after):
        env = env.append_transform(transform)
    return env, bonus


def collected(env, batches=3, **options):
    frames = 8 * max(1, env.batch_size.numel())
    collector = Collector(
        env, None, frames_per_batch=frames, total_frames=batches * frames, **options
    )
    return [batch.clone() for batch in collector]


def episodes_in(batches):
    """Return each episode's steps in order, by the collector's numbers."""
    steps = torch.cat([batch.reshape(-1) for batch in batches])
    steps = steps[steps["collector", "mask"]] if ("collector", "mask") in steps else steps
    numbers = steps["collector", "traj_ids"]
    return [steps[numbers == number] for number in numbers.unique()]


def assert_right(bonus, episodes):
    """Each episode's bonus must be what its transitions give on their own."""
    for episode in episodes:
        alone = episode.exclude("collector", "is_init").unsqueeze(0).clone()
        alone["next", "done"] = torch.zeros_like(alone["next", "done"])
        alone = alone.exclude(*[("next", key) for key in bonus.state_keys])
        got = episode["next", bonus.out_key]
        assert_close(got, scored_afresh(bonus, alone)[0], atol=1e-4, rtol=1e-3)
    assert max(map(len, episodes)) > 3


def nudge(bonus):
    """Change all that a rescored batch depends on, as training would."""
    with torch.no_grad():
        for weight in bonus.parameters():
            weight.add_(0.02 * torch.randn_like(weight))
        bonus.scale.mul_(2)
