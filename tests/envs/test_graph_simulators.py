"""A user's batched env inside the collector's graph."""

import random

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.envs import PendulumEnv

from tests.own_envs import Line, Walkers
from trl_explore.envs import EnvError, GraphSimulators, TorchRLSimulators, UserEnv
from trl_explore.runs import Accelerator, GraphCollector
from trl_explore.transforms import EpisodeStarts

# The first walker reaches the goal, and the others walk left until the time limit.
POLICY = TensorDictModule(lambda x: (torch.arange(len(x)) == 0).long(), ["observation"], ["action"])


def collector_of(simulators, **arguments):
    env = UserEnv(simulators(Walkers, 3, max_steps=5, kwargs=arguments))
    accelerator = Accelerator(torch.device("cpu"), backend="aot_eager")
    return GraphCollector(env.append_transform(EpisodeStarts()), POLICY, accelerator, 7, 42)


def test_the_transitions_are_those_of_torchrls_own_step_and_reset():
    fused, plain = collector_of(GraphSimulators), collector_of(TorchRLSimulators)
    assert plain._host and not fused._host
    assert fused.uses_the_graph == (fused._accelerator.compiler.name == "traced")
    for rollout, expected in zip(fused, plain, strict=True):
        assert_close(rollout.to_dict(), expected.to_dict(), atol=0, rtol=0)
        assert rollout["next", "terminated"][0].any() and rollout["next", "truncated"][1].any()


def test_each_reset_in_the_graph_samples_anew():
    rollouts = torch.cat(list(collector_of(GraphSimulators, starts=1000)), 1)
    starts = rollouts["observation"][rollouts["is_init"]]
    assert len(starts) == 9 and len(starts.unique()) > 6


def test_a_reward_that_is_not_finite_is_named_with_its_env():
    with pytest.raises(EnvError, match=r"Env 1.* the reward .*must be finite"):
        list(collector_of(GraphSimulators, worst=float("nan")))


@pytest.mark.parametrize(
    ("habit", "fault"),
    [
        (lambda env: setattr(env, "place", env.place + 0), "assigns to self.place"),
        (lambda env: setattr(env, "starts", env.starts + 1), "assigns to self.starts"),
        (lambda env: env.place.any() and 1, "reads a tensor's values"),
        (lambda env: env.place[env.place > 0], "indexes with a mask"),
        (lambda env: random.random(), "Python's or NumPy's generator"),
    ],
)
def test_what_a_graph_would_freeze_is_refused(habit, fault):
    class Habitual(Walkers):
        def _step(self, tensordict):
            habit(self)
            return super()._step(tensordict)

    with pytest.raises(ValueError, match=fault):
        GraphSimulators(Habitual, 2)


@pytest.mark.parametrize(("kind", "fault"), [(Line, "not batched"), (PendulumEnv, "of its own")])
def test_so_is_an_env_of_another_kind(kind, fault):
    with pytest.raises(ValueError, match=fault):
        GraphSimulators(kind, 2)
