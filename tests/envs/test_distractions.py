"""The labyrinth's images and Catch's backgrounds."""

import pytest
import torch
from torchrl.envs import check_env_specs

from trl_explore.envs import Catch, Labyrinth
from trl_explore.functional.images import random_colours, random_intensity, random_overlay
from trl_explore.modules import FlatEncoder
from trl_explore.objectives import WMSELoss


def test_a_maze_image_shows_the_open_sides_in_the_episodes_colours():
    env = Labyrinth(num_envs=64, seed=0, pixels=True)
    check_env_specs(env)
    blocks = env.reset()["observation"].float().view(64, 3, 3, 8, 3, 8)
    means, is_open = blocks.mean((3, 5)), env.openings[torch.arange(64), env.position]
    sides = means[:, :, [1, 2, 1, 0], [0, 1, 2, 1]]  # Left, down, right and up.
    assert (sides.mean(1) > 128).equal(is_open)
    assert (means[:, :, 0, 0] - env.colours[:, 0]).abs().max() < 12
    assert len(env.colours.unique(dim=0)) == 64
    assert blocks.std((3, 5)).median() == pytest.approx(14.1, abs=0.5)  # Uniform in [-24, 24].


def test_the_distractor_moves_whatever_the_agent_does_and_leaves_the_sides_as_they_were():
    def blocks(action, distractor):
        env = Labyrinth(num_envs=16, seed=0, pixels=True, distractor=distractor)
        steps = env.rollout(4, lambda _: torch.full((16,), action))
        return steps["observation"].float().view(16, 4, 3, 3, 8, 3, 8).movedim(5, 4).flatten(3, 4)

    plain, left, up = blocks(0, False), blocks(0, True), blocks(3, True)
    assert left[:, :, :, 1::2].equal(plain[:, :, :, 1::2])
    assert left[:, :, :, ::2].equal(up[:, :, :, ::2]) and not left.equal(up)
    is_lit = left[:, :, :, ::2] > 128
    assert 0.25 < (is_lit[:, 1:] != is_lit[:, :-1]).float().mean() < 0.4  # Unrelated images: 0.5.
    check_env_specs(Labyrinth(num_envs=2, pixels=True, distractor=True))
    with pytest.raises(ValueError, match="needs pixels"):
        Labyrinth(distractor=True)


@pytest.mark.parametrize("distractor", [False, True])
def test_a_restored_maze_shows_the_same_images(distractor):
    options = {"num_envs": 3, "max_steps": 4, "pixels": True, "distractor": distractor}
    first, second = (Labyrinth(seed=x, **options) for x in (0, 1))
    step = first.rand_action(first.reset())
    second.restore(first.snapshot())
    for _ in range(9):
        seen = [env.step_and_maybe_reset(step.clone())[1]["observation"] for env in (first, second)]
        assert seen[0].equal(seen[1])


def test_unseen_backgrounds_are_not_those_of_training_and_hide_nothing():
    def margins(**options):
        seen = Catch(256, backgrounds=4, **options).reset()["observation"]
        assert ((seen == 255).sum((1, 2, 3)) == 32).all()  # The ball and the paddle.
        return set(map(tuple, seen[:, 0, 0].tolist()))

    assert len(margins(seed=0)) == 4 and margins(seed=0) == margins(seed=1)
    assert len(margins(unseen=True)) > 200 and not margins(unseen=True) & margins()


@pytest.mark.parametrize("change", [random_colours, random_intensity, random_overlay])
def test_integers_of_an_unknown_range_are_refused(change):
    with pytest.raises(ValueError, match="Expected uint8 or float images"):
        change(torch.zeros(2, 3, 4, 4, dtype=torch.int32), 0.1)


def test_colour_jitter_keeps_each_channels_pattern_and_makes_colours_useless_to_wmse():
    images = torch.tensor([96, 160], dtype=torch.uint8).expand(500, 3, 1, 2)
    dark, light = random_colours(images, 0.5).float().unbind(3)
    assert (light - dark).aminmax() == (32, 96) and ((light + dark) / 2 - 128).abs().max() <= 64
    assert (dark[:, 0] != dark[:, 1]).float().mean() > 0.9

    steps = Labyrinth(num_envs=64, pixels=True).rollout(1)
    steps["next", "observation"] = steps["observation"]
    brightness = torch.nn.Sequential(FlatEncoder((3, 24, 24)), torch.nn.AdaptiveAvgPool1d(1))
    as_in_the_labyrinth = {"ridge": 1e-4, "may_collapse": True}
    losses = [
        WMSELoss(brightness, colour_jitter=x, **as_in_the_labyrinth)(steps)["loss_wmse"]
        for x in (0, 0.8)
    ]
    assert losses[0] == 0 and losses[1] > 0.5
