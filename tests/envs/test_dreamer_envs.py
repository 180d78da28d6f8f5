import pytest
import torch
from torchrl.envs import check_env_specs

from trl_explore.envs import ChangingRoom, Crafter, CrafterScore, DMControl, GymVectorEnv
from trl_explore.envs.adapters.split_images import SplitImages


def test_the_ball_appears_with_the_first_episode_after_the_change_and_rolls_along_the_walls():
    check_env_specs(ChangingRoom(2))
    steps = ChangingRoom(4, change_at=4 * 40).rollout(96, break_when_any_done=False)["next"]
    agent, ball = steps["observation"].unbind(2)
    assert (
        ball.sum((2, 3)).tolist() == [[0] * 64 + [1] * 32] * 4 and not ball[..., 1:-1, 1:-1].any()
    )
    cells = ball[0, 64:].nonzero()[:, 1:]
    assert cells.diff(dim=0).abs().sum(1).eq(1).all() and cells[:16].equal(cells[16:])
    assert (
        steps["reward"][..., 0].equal((agent * ball).sum((2, 3))) and not steps["terminated"].any()
    )


def test_a_repeated_action_sums_its_rewards_and_the_time_limit_truncates():
    once, twice = (
        DMControl("cartpole_swingup", 2, action_repeat=n, max_steps=6 // n, seed=1) for n in (1, 2)
    )
    actions = torch.rand(6, 2, 1)
    slow = once.rollout(12, actions=actions.repeat_interleave(2, 0), break_when_any_done=False)[
        "next"
    ]
    fast = twice.rollout(6, actions=actions, break_when_any_done=False)["next"]
    assert fast["observation"].equal(slow["observation"][:, 1::2]) and not fast["terminated"].any()
    torch.testing.assert_close(fast["reward"], slow["reward"].unflatten(1, (6, 2)).sum(2))
    assert fast["truncated"][0].flatten().tolist() == [0, 0, 1] * 2
    with pytest.raises(ValueError, match="Try CartpoleSwingup-v1"):
        DMControl("cartpole_swing")


def test_a_dictionarys_picture_keeps_its_shape_and_dtype_beside_the_rest():
    env = GymVectorEnv.from_id("tests.toy_envs:Both-v0", 2)
    apart = SplitImages.of(env)
    check_env_specs(env := env.append_transform(apart))
    steps = env.rollout(3)["next"]
    assert (
        apart.keys == ["observation", "pixels_camera"]
        and steps["pixels_camera"].dtype == torch.uint8
    )
    assert steps["pixels_camera"][..., 5, 7, 0].float().equal(steps["observation"][..., 1])


@pytest.mark.slow
def test_crafter_counts_the_achievements_of_finished_episodes():
    env = Crafter(2, max_steps=1000, seed=0)
    steps, score = env.rollout(400, break_when_any_done=False), CrafterScore(env.achievement_names)
    score.add(steps)
    figures, after = score.figures(), steps["next"]
    assert (
        figures["crafter_episodes"] == after["terminated"].sum() > 0
        and figures["crafter_score"] > 0
    )
    unlocked = (after["achievements"] & ~steps["achievements"]).any(-1)
    assert after["reward"][unlocked].min() > 0 and len(figures["crafter_success_percent"]) == 22


@pytest.mark.slow
def test_a_seed_fixes_which_of_crafters_creatures_vanish():
    pytest.importorskip("crafter")

    def survivors():
        env = Crafter(seed=1)
        env.reset()
        world = env._worlds[0]
        for step in range(0, 3000, 10):  # Nights fill the world, and days empty it.
            world._step = step
            world._update_time()
            for chunk, objects in world._world.chunks.items():
                world._balance_chunk(chunk, objects)
        return sorted(tuple(x.pos) for x in world._world.objects)

    assert survivors() == survivors()
