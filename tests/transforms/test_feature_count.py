"""The feature count against sets and a counter."""

from collections import Counter

import pytest
import torch
from tensordict import TensorDict

from trl_explore.envs import MiniGrid
from trl_explore.transforms import FeatureCountReward

RAW = ("next", "intrinsic_reward_raw")


def steps_of(seen, done):
    is_init = torch.cat([torch.ones_like(done[:, :1]), done[:, :-1]], 1)
    after = {"observation": seen, "done": done.unsqueeze(2)}
    values = {"observation": seen.roll(1, 1), "is_init": is_init.unsqueeze(2), "next": after}
    return TensorDict(values, done.shape)


def by_sets(seen, done, context, position_weight=0.1, rarity=0.5, max_reward=30):
    rows, steps = done.shape
    had, lifelong, episodes, rewards = [None] * rows, Counter(), 0, torch.zeros(rows, steps)
    for t in range(steps):
        episodes += had.count(None)
        had, before = [set() if x is None else x for x in had], lifelong.copy()
        for row in range(rows):
            cells = [tuple(x) for x in seen[row, t].flatten(0, -2).tolist()]
            held = None if context is None else cells[context]
            features = {(x, held): 1 for x in cells}
            features |= {(x, held, place): position_weight for place, x in enumerate(cells)}
            for key in features.keys() - had[row]:
                share = (before[key] + 1) / (episodes + 1)
                rewards[row, t] += features[key] * min(max_reward, share**-rarity)
                lifelong[key] += 1
            had[row] = None if done[row, t] else had[row] | features.keys()
    return rewards


@pytest.mark.parametrize("cuts", [[40], [1] * 40, [3, 30, 7]])
@pytest.mark.parametrize(
    "options",
    [{"context": None}, {"context": 4, "position_weight": 0.5, "rarity": 1, "max_reward": 4}],
)
def test_it_equals_sets_and_a_counter_however_the_steps_are_cut(cuts, options):
    seen, done = torch.randint(3, (3, 40, 2, 3, 2), dtype=torch.uint8), torch.rand(3, 40) < 0.15
    bonus = FeatureCountReward(capacity=2**16, **options)
    rewards = [bonus.follow(part.clone())[RAW] for part in steps_of(seen, done).split(cuts, 1)]
    torch.testing.assert_close(torch.cat(rewards, 1).squeeze(2), by_sets(seen, done, **options))


def test_a_change_of_context_makes_what_is_in_view_new_again():
    seen, done = torch.tensor([[[0, 5], [0, 5], [1, 5], [0, 5]]]), torch.zeros(1, 4).bool()
    for context, expected in ((None, [2.2, 0, 1.1, 0]), (0, [2.2, 0, 2.2, 0])):
        rewards = FeatureCountReward(context=context, rarity=0).follow(steps_of(seen, done))[RAW]
        assert rewards.flatten().tolist() == pytest.approx(expected)


def test_an_env_and_follow_give_the_same_rewards():
    env = MiniGrid("MiniGrid-DoorKey-5x5-v0", num_envs=3, max_steps=9, stagger=True)
    on_env, apart = (FeatureCountReward.from_env(env, context=27) for _ in range(2))
    rollout = env.append_transform(on_env).rollout(30, break_when_any_done=False)
    torch.testing.assert_close(apart.follow(rollout.exclude(RAW).clone())[RAW], rollout[RAW])


def test_minigrids_cell_27_shows_what_the_agent_carries():
    env = MiniGrid("MiniGrid-DoorKey-5x5-v0", num_envs=16)
    cells = env.rollout(60, break_when_any_done=False)["observation"].flatten(-3, -2)
    assert cells[..., 27, 0].unique().tolist() == [1, 5]  # Nothing, and a key.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 49}, "no cell of 'observation', which has 49"),
        ({"context": -1}, "cannot be negative"),
        ({"max_reward": 0}, "must be positive"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        FeatureCountReward.from_env(MiniGrid("MiniGrid-DoorKey-5x5-v0"), **options)
