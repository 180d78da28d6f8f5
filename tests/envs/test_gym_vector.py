import functools
import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torchrl.collectors import Collector
from torchrl.envs import check_env_specs

from tests.toy_envs import Counter
from trl_explore.envs import GymVectorEnv


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_auto_reset_mode_gives_the_same_transitions(mode):
    lengths = [1, 2, 3]
    makers = [functools.partial(Counter, length) for length in lengths]
    env = GymVectorEnv(SyncVectorEnv(makers, autoreset_mode=mode))
    steps = torch.cat([b.clone() for b in Collector(env, frames_per_batch=15, total_frames=45)], 1)
    for row, length in zip(steps, lengths, strict=True):
        expected = [list(divmod(time, length)) for time in range(15)]
        assert row["observation"].tolist() == expected
        assert row["next", "observation"].tolist() == [[episode, t + 1] for episode, t in expected]
        assert row["next", "terminated"].flatten().tolist() == [
            t == length - 1 for _, t in expected
        ]
    assert steps["next", "reward"].eq(1).all()


def test_an_env_that_cannot_reset_one_copy_is_refused():
    class ResetsAll(SyncVectorEnv):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

    env = GymVectorEnv(ResetsAll([lambda: Counter(2), lambda: Counter(3)]))
    with pytest.raises(RuntimeError, match="ignores reset_mask"):
        env.rollout(5, break_when_any_done=False)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_specs_match_the_steps(env_id):
    env = GymVectorEnv.from_id(env_id, 2, max_steps=4)
    check_env_specs(env)
    assert env.rollout(9, break_when_any_done=False)["next", "done"].sum() >= 4


@pytest.mark.parametrize(
    ("space", "count", "last"),
    [
        (spaces.Discrete(3, start=-1), 3, 1),
        (spaces.MultiDiscrete([2, 3], start=[5, 0]), 6, [6, 2]),
        (spaces.MultiBinary(2), 4, [1, 1]),
    ],
)
def test_discrete_actions_of_every_kind_are_indices(space, count, last):
    env = GymVectorEnv(SyncVectorEnv([functools.partial(Counter, action_space=space)]))
    env = pickle.loads(pickle.dumps(env))
    assert env.action_spec.n == count
    env.step(env.reset().set("action", torch.tensor([count - 1])))
    assert np.array_equal(env.simulators.vector_env.envs[0].last_action, last)


def test_a_seed_repeats_and_neighbouring_seeds_share_no_env():
    first, again, other = (
        GymVectorEnv.from_id("CartPole-v1", 4, seed=seed).reset()["observation"]
        for seed in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert len(torch.cat([first, other]).unique(dim=0)) == 8
