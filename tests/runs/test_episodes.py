import functools

import torch
from gymnasium.vector import SyncVectorEnv

from tests.toy_envs import Counter
from trl_explore.envs import GymVectorEnv
from trl_explore.runs import evaluate
from trl_explore.runs.metrics import EpisodeTally


def test_episodes_are_summed_across_batches():
    tally, over = EpisodeTally(), torch.tensor([[0, 1, 0], [0, 0, 0]]).bool()
    first = tally.add(torch.tensor([[1.0, 2, 4], [8, 16, 32]]), over)
    second = tally.add(torch.tensor([[64.0], [128]]), torch.ones(2, 1).bool())
    assert [part.tolist() for part in (*first, *second)] == [[3], [2], [68, 184], [2, 4]]


def test_evaluation_does_not_favour_short_episodes():
    env = GymVectorEnv(SyncVectorEnv([functools.partial(Counter, length) for length in (1, 10)]))
    result = evaluate(env, env.rand_action, episodes=5)
    assert sorted(result.returns.tolist()) == sorted(result.lengths.tolist()) == [1, 1, 1, 10, 10]
    assert result.first.pictures == []
