"""The feature count against sets and a counter."""

import itertools
from collections import Counter

import gymnasium
import pytest
import torch
from tensordict import TensorDict

from trl_explore.envs import GymSimulators, Labyrinth, MiniGrid, UserEnv
from trl_explore.functional.features import changed_tiles, pair_hashes
from trl_explore.transforms import FeatureCountReward

RAW = ("next", "intrinsic_reward_raw")


def steps_of(seen, done):
    is_init = torch.cat([torch.ones_like(done[:, :1]), done[:, :-1]], 1)
    after = {"observation": seen, "done": done.unsqueeze(2)}
    values = {"observation": seen.roll(1, 1), "is_init": is_init.unsqueeze(2), "next": after}
    return TensorDict(values, done.shape)


def by_sets(seen, done, context, position_weight=0.1, rarity=0.5, max_reward=30, is_large=False):
    rows, steps = done.shape
    had, lifelong, episodes, rewards = [None] * rows, Counter(), 0, torch.zeros(rows, steps)
    for t in range(steps):
        episodes += had.count(None)
        had, before = [set() if x is None else x for x in had], lifelong.copy()
        for row in range(rows):
            cells = [tuple(x) for x in seen[row, t].flatten(0, -2).tolist()]
            held = None if context is None else cells[context]
            old = [tuple(x) for x in seen[row, t - 1].flatten(0, -2).tolist()]
            counted = [(i, x) for i, x in enumerate(cells) if not is_large or x != old[i]]
            features = {(x, held): 1 for _, x in counted}
            features |= {(x, held, place): position_weight for place, x in counted}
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


@pytest.mark.parametrize("cuts", [[9], [1] * 9, [2, 7]])
def test_a_gain_makes_what_is_in_view_new_again_and_a_cost_does_not(cuts):
    steps = steps_of(torch.zeros(1, 9, 1), torch.arange(9).view(1, 9) == 5)
    steps["next", "reward"] = torch.tensor([0, 100, -1, 0.5, 7, 0, 0, 0, 3.0]).view(1, 9, 1)
    bonus = FeatureCountReward(most_gains=2, position_weight=0, rarity=1)
    rewards = torch.cat([bonus.follow(part.clone())[RAW] for part in steps.split(cuts, 1)], 1)
    # The third gain is past the limit. The second episode finds what the first has counted.
    assert rewards.flatten().tolist() == [2, 2, 0, 2, 0, 0, 1.5, 0, 1.5]


def test_a_change_of_context_makes_what_is_in_view_new_again():
    seen, done = torch.tensor([[[0, 5], [0, 5], [1, 5], [0, 5]]]), torch.zeros(1, 4).bool()
    for context, expected in ((None, [2.2, 0, 1.1, 0]), (0, [2.2, 0, 2.2, 0])):
        rewards = FeatureCountReward(context=context, rarity=0).follow(steps_of(seen, done))[RAW]
        assert rewards.flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("cuts", [[40], [1] * 40])
def test_each_pair_is_new_once_in_an_episode_at_each_width(cuts):
    seen, done = 40 * torch.randn(2, 40, 4), torch.rand(2, 40) < 0.1
    expected = torch.zeros(2, 40)
    for row, had in ((0, set()), (1, set())):
        for t, bins in enumerate((seen[row] / 0.5).round().long().tolist()):
            pairs = itertools.product(itertools.combinations(range(4), 2), (4, 16, 64))
            keys = {(i, j, width, bins[i] // width, bins[j] // width) for (i, j), width in pairs}
            expected[row, t] = len(keys - had)
            had = set() if done[row, t] else had | keys

    def rewards(pairs):
        bonus = FeatureCountReward(pairs=pairs, rarity=0, resolution=0.5, capacity=2**20)
        parts = steps_of(seen, done).split(cuts, 1)
        return torch.cat([bonus.follow(part.clone())[RAW] for part in parts], 1).squeeze(2)

    torch.testing.assert_close(rewards(64) - rewards(0), expected)


def test_pairs_take_integers_as_they_are():
    seen, done = torch.tensor([[[0, 1], [2, 3], [0, 3], [0, 3]]]), torch.zeros(1, 4).bool()
    bonus = FeatureCountReward(pairs=64, rarity=0, resolution=1)
    assert bonus.follow(steps_of(seen, done))[RAW].flatten().tolist() == pytest.approx(
        [5.2, 5.2, 3, 0]
    )


def test_with_too_few_features_for_every_width_each_pair_still_has_one():
    plain, is_binned = torch.zeros(11), torch.zeros(11).bool()
    before = pair_hashes(plain, is_binned, 64)
    reads = torch.stack([(pair_hashes(x, is_binned, 64) != before).any(1) for x in torch.eye(11)])
    pairs = {tuple(column.nonzero().flatten().tolist()) for column in reads.T}
    assert len(before) == 64 and pairs == set(itertools.combinations(range(11), 2))


def test_a_cell_that_keeps_its_new_content_becomes_the_context():
    """Cell 0 flickers, and cell 1 changes once, at step 1. It is steady after 4 * (1 + 8) steps."""
    steps = torch.arange(40)
    seen = torch.stack([steps % 2, 7 + (steps > 0)], 1).view(1, 40, 2, 1)
    bonus = FeatureCountReward(find_context=True, rarity=0, position_weight=0)
    rewards = bonus.follow(steps_of(seen, torch.zeros(1, 40).bool()))[RAW].flatten().tolist()
    assert {t: x for t, x in enumerate(rewards) if x} == {0: 2, 1: 2, 37: 2, 38: 1}


def test_it_finds_minigrids_inventory_in_random_play():
    env = MiniGrid("MiniGrid-DoorKey-6x6-v0", num_envs=32)
    bonus = FeatureCountReward.from_env(env, find_context=True)
    bonus.follow(env.rollout(200, break_when_any_done=False))
    changes, differing = bonus.lasting["cell_tallies"]
    steps, cell = (differing / (changes + 8)).max(0)
    assert cell == 27 and steps > 4


@pytest.mark.parametrize("options", [{"context": 27}, {"find_context": True, "most_gains": 1}])
def test_an_env_and_follow_give_the_same_rewards(options):
    env = MiniGrid("MiniGrid-DoorKey-5x5-v0", num_envs=16, max_steps=30, stagger=True)
    on_env, apart = (FeatureCountReward.from_env(env, **options) for _ in range(2))
    rollout = env.append_transform(on_env).rollout(70, break_when_any_done=False)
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
        ({"pairs": -1}, "cannot be negative"),
        ({"max_reward": 0}, "must be positive"),
        ({"forget_after": 0}, "must be positive"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        FeatureCountReward.from_env(MiniGrid("MiniGrid-DoorKey-5x5-v0"), **options)


@pytest.mark.parametrize("shape", [(3,), (2, 2, 2), (1, 40, 40)])
def test_pairs_a_found_context_and_tiles_compile_as_one_graph(shape):
    steps = steps_of(torch.randint(3, (2, 3, *shape)).float(), torch.zeros(2, 3).bool())
    steps["next", "reward"] = torch.randn(2, 3, 1)
    bonus = FeatureCountReward(pairs=8, find_context=True, most_gains=2, resolution=0.1)
    compiled = torch.compile(bonus, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(steps.clone())[RAW], bonus(steps.clone())[RAW])


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(lambda x: x, id="grey"),
        pytest.param(lambda x: x.unsqueeze(2).expand(-1, -1, 4, -1, -1), id="channels first"),
        pytest.param(lambda x: x.unsqueeze(4).expand(-1, -1, -1, -1, 3), id="channels last"),
        pytest.param(lambda x: x.unsqueeze(2) / 256, id="floats"),
    ],
)
@pytest.mark.parametrize(("cuts", "shaded"), [([60], True), ([1] * 60, True), ([60], False)])
def test_an_image_earns_the_reward_of_the_rarest_tile_that_has_newly_changed(layout, cuts, shaded):
    shades, done = 15 * torch.randint(2, (2, 60, 2, 2), dtype=torch.uint8), torch.rand(2, 60) < 0.1
    images = (8 * shades).repeat_interleave(20, 2).repeat_interleave(24, 3)
    images += torch.randint_like(images[0, 0], 8)  # A texture of less than a shade.
    bonus = FeatureCountReward(tiles=2, shaded=shaded, forget_after=5, capacity=2**16)
    rewards = [bonus.follow(x.clone())[RAW] for x in steps_of(layout(images), done).split(cuts, 1)]
    expected = by_last_sightings(shades, done, 5, shaded)
    torch.testing.assert_close(torch.cat(rewards, 1).squeeze(2), expected)


def by_last_sightings(shades, done, span, shaded):
    last, lifelong, rewards = [{} for _ in done], Counter(), torch.zeros(done.shape)
    for t in range(done.shape[1]):
        before, spans = lifelong.copy(), (t + 1) * len(done) / span
        for row, seen_at in enumerate(last):
            old, new = (shades[row, at].flatten().tolist() for at in (t - 1, t))
            changed = [(i, x * shaded) for i, x in enumerate(new) if x != old[i]]
            for key in [(*tile, 8 * sum(new) // 4) for tile in changed]:
                if t - seen_at.get(key, -span - 1) > span:
                    rewards[row, t] = max(rewards[row, t], ((spans + 1) / (before[key] + 1)) ** 0.5)
                    lifelong[key] += 1
                seen_at[key] = t
            last[row] = {} if done[row, t] else seen_at
    return rewards


@pytest.mark.parametrize("noise", [0, 2])
def test_a_sprite_too_small_to_change_a_shade_is_followed(noise):
    frames = torch.randint(noise + 1, (1, 16, 84, 84), dtype=torch.uint8)
    for t in range(16):
        frames[0, t, 2, 2 + t * 21 // 4] = 100
    keys, are_real = changed_tiles(frames[:, :-1], frames[:, 1:], 16, 32)
    assert keys[0, :, :2, 0].sort().values.tolist() == [[t, t + 1] for t in range(15)]
    assert not keys[..., 1:].any() and (are_real.sum(2) == (32 if noise else 2)).all()


def test_a_change_of_hue_alone_is_a_change():
    frames = torch.zeros(1, 2, 3, 4, 4, dtype=torch.uint8)
    frames[0, 0, 0, :2, :2] = frames[0, 1, 1, :2, :2] = 240
    keys, are_real = changed_tiles(frames[:, :1], frames[:, 1:], 2, 4)
    assert keys[are_real].tolist() == [[0, 10, 20]]


def test_a_table_too_small_for_the_latest_images_says_so():
    env = Labyrinth(pixels=True)
    bonus = FeatureCountReward.from_env(env, capacity=256)
    bonus.follow(env.rollout(20))
    with pytest.warns(UserWarning, match="Raise capacity from 256"):
        bonus.state_dict()


def test_a_walk_is_new_again_in_a_room_of_another_brightness():
    frames = torch.zeros(1, 12, 64, 64, dtype=torch.uint8)
    for t in range(12):
        frames[0, t, :4, 4 * (t % 2) :][:, :4] = 200  # The sprite steps to and fro.
    frames[0, 6:, 60:] = 100
    rewards = FeatureCountReward(rarity=0).follow(steps_of(frames, torch.zeros(1, 12) > 0))[RAW]
    assert rewards.flatten().tolist() == [1, 1, 0, 0, 0, 0, 1, 1, 0, 0, 0, 0]


@pytest.mark.parametrize("cuts", [[12], [1] * 12])
def test_in_a_large_grid_only_the_cells_that_change_are_counted(cuts):
    seen = torch.randint(1, 4, (2, 12, 21, 79, 1)) * (torch.rand(2, 12, 21, 79, 1) < 0.02)
    done, bonus = torch.rand(2, 12) < 0.2, FeatureCountReward(capacity=2**18, find_context=True)
    rewards = [bonus.follow(part.clone())[RAW] for part in steps_of(seen, done).split(cuts, 1)]
    expected = by_sets(seen, done, None, is_large=True)
    torch.testing.assert_close(torch.cat(rewards, 1).squeeze(2), expected)


def test_a_large_grid_that_changes_all_over_pays_for_128_cells():
    seen, done = torch.arange(2).view(1, 2, 1, 1, 1).expand(1, 2, 33, 33, 1), torch.zeros(1, 2) > 0
    rewards = FeatureCountReward(rarity=0, capacity=2**18).follow(steps_of(seen, done))[RAW]
    assert rewards.flatten().tolist() == pytest.approx([1 + 12.8] * 2)


class LargeBoard(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 3, (40, 40), "uint8")
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, **options):
        self.board = self.observation_space.low.copy()
        return self.board.copy(), {}

    def step(self, action):
        self.board[0, self.board.sum()] = 1
        return self.board.copy(), 0.0, False, False, {}


def test_a_large_board_of_ids_is_not_averaged_as_an_image():
    gymnasium.register("LargeBoard-v0", LargeBoard, max_episode_steps=9)
    env = UserEnv(GymSimulators("LargeBoard-v0"))
    rollout = env.append_transform(FeatureCountReward.from_env(env, rarity=0)).rollout(3)
    assert rollout[RAW].flatten().tolist() == pytest.approx([1.1, 0.1, 0.1])
