import io
import random

import gymnasium
import numpy as np
import pytest
import torch

from trl_explore.envs import Atari, GymVectorEnv, Labyrinth


def play(env, state, steps):
    torch.manual_seed(1)
    seen = []
    for _ in range(steps):
        step, state = env.step_and_maybe_reset(env.rand_action(state.copy()))
        seen.append(step["next"])
    return torch.stack(seen), state


@pytest.mark.parametrize(
    "task", [None, "CartPole-v1", "Pendulum-v1", "Blackjack-v1", "FrozenLake-v1", "Acrobot-v1"]
)
def test_a_restored_env_goes_on_as_the_original_does(task):
    original, other = (
        GymVectorEnv.from_id(task, 3, max_steps=7, seed=seed)
        if task
        else Labyrinth(3, 400, max_steps=7, seed=seed)
        for seed in (0, 1)
    )
    _, state = play(original, original.reset(), 10)
    file = io.BytesIO()
    torch.save(original.snapshot(), file)
    file.seek(0)
    assert other.restore(torch.load(file, weights_only=True))
    assert (play(original, state, 25)[0] == play(other, state, 25)[0]).all()


@pytest.mark.parametrize(
    ("task", "module"),
    [
        ("tests.toy_envs:Forgetful-v0", "gymnasium"),
        ("tests.toy_envs:Locked-v0", "gymnasium"),
        ("ALE/Pong-v5", "ale_py"),
        ("Hopper-v5", "mujoco"),
        ("LunarLander-v3", "Box2D"),
    ],
)
def test_a_simulator_whose_pickle_drops_its_state_gives_no_snapshot(task, module):
    pytest.importorskip(module)
    env = GymVectorEnv.from_id(task)
    env.reset()
    assert env.snapshot() is None


def test_vector_envs_without_a_spare_simulator_give_none():
    assert Atari("Pong").snapshot() is None
    assert GymVectorEnv(gymnasium.make_vec("CartPole-v1", 2)).snapshot() is None


def test_the_trial_leaves_the_global_generators_alone():
    env, draws = GymVectorEnv.from_id("tests.toy_envs:Pixels-v0"), []
    for action in (env.snapshot, lambda: True):
        np.random.seed(0)
        random.seed(0)
        assert action()
        draws.append((np.random.random(), random.random()))
    assert draws[0] == draws[1]


def test_a_pickle_that_no_longer_loads_leaves_the_env_usable():
    env = GymVectorEnv.from_id("CartPole-v1")
    assert not env.restore({"pickle": torch.zeros(9, dtype=torch.uint8)})
    assert env.rollout(2).shape == (1, 2)
