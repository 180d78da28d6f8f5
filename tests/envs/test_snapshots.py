import collections
import enum
import functools
import io
import pathlib
import pickle
import random
import types

import gymnasium
import numpy as np
import pytest
import torch

from tests.own_envs import Sampled
from trl_explore.envs import Atari, GymSimulators, GymVectorEnv, Labyrinth, UserEnv
from trl_explore.envs.adapters.gym_pickling import pickled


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


class Late:
    """It appears only after the steps that a spare simulator plays."""

    def doubled(self, value):
        return 2 * value


def script_wrapper():
    """Like those of a script, these classes and lambdas are pickled with their code."""

    class Mood(enum.Enum):
        CALM = 1

    class Holder(gymnasium.RewardWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.steps, self.mood, self.gain = 0, Mood.CALM, torch.nn.Linear(1, 1)
            self.shift, self.squash = lambda x, by=2: x + by * self.steps, np.tanh
            self.draw, self.past = np.random.default_rng().random, collections.deque(maxlen=3)

        def reward(self, reward):
            self.steps += 1
            self.past.append(self.draw())
            if self.steps > 27:
                self.late = Late().doubled
            extra = self.gain.bias.item() + self.squash(sum(self.past)) + self.mood.value
            return getattr(self, "late", float)(self.shift(reward) + extra)

    return Holder


@pytest.mark.parametrize(
    ("task", "options"),
    [
        *(("Room-v0", {"kwargs": {"mask": mask}}) for mask in ("info", "entry", "method")),
        ("CartPole-v1", {"wrappers": [script_wrapper()]}),
        ("MiniGrid-KeyCorridorS3R1-v0", {}),
    ],
)
def test_a_users_env_goes_on_exactly_whatever_it_holds(task, options):
    pytest.importorskip("minigrid" if "MiniGrid" in task else "gymnasium")
    original, other = (UserEnv(GymSimulators(task, 2, **options), seed=x) for x in (0, 1))
    _, state = play(original, original.reset(), 30)
    assert other.restore(original.snapshot())
    assert (play(original, state, 8)[0] == play(other, state, 8)[0]).all()


class Call:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize(
    "payload",
    [
        lambda mark: Call(open, mark, "w"),
        lambda mark: Call(pathlib.Path(mark).touch),
        lambda mark: Call(lambda: open(mark, "w").close()),
        lambda mark: lambda reward: open(mark, "w").close(),
        lambda mark: functools.partial(exec, f"open({mark!r}, 'w')"),
        lambda mark: Call(getattr, Sampled.step, "__globals__"),
        lambda mark: Call(torch.storage._load_from_bytes, pickle.dumps(Call(open, mark, "w"))),
        lambda mark: Call(
            types.FunctionType(torch.storage._load_from_bytes.__code__, {}),
            pickle.dumps(Call(open, mark, "w")),
        ),
        lambda mark: gymnasium.vector.utils.CloudpickleWrapper(Call(open, mark, "w")),
    ],
)
def test_a_snapshot_runs_nothing_while_it_loads_or_afterwards(payload, tmp_path):
    wrappers = [lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: reward)]
    source, env = (UserEnv(GymSimulators("Sampled-v0", wrappers=wrappers)) for _ in range(2))
    source.reset()
    source.simulators.copies[0].env.func = payload(str(tmp_path / "mark"))
    data = pickled(source.simulators.copies, source.simulators._arrays, None)
    assert data is not None and not env.restore({"pickle": data})
    assert env.rollout(2).shape == (1, 2) and not list(tmp_path.iterdir())
