import pytest
import torch
from torchrl.envs import check_env_specs

from trl_explore.envs import Catch, GymVectorEnv, Labyrinth, TaskBatch
from trl_explore.runs import evaluate


def chase(step):
    """Read the ball and the paddle off the picture."""
    picture = step["observation"][:, 0]
    ball, paddle = ((picture == shade).any(1).float().argmax(1) for shade in (255, 128))
    return step.set("action", (ball - paddle).sign() + 1)


def test_every_ball_can_be_caught_and_standing_still_catches_one_in_ten():
    check_env_specs(Catch(3))
    caught = evaluate(Catch(500), chase, 1000)
    assert caught.returns.eq(1).all() and caught.lengths.eq(9).all()
    still = evaluate(Catch(1000), lambda step: step.set("action", torch.ones(1000).long()), 4000)
    assert still.returns.abs().eq(1).all()
    assert still.returns.mean().item() == pytest.approx(-0.8, abs=0.03)


def test_a_shift_of_four_pixels_hides_nothing():
    frames = Catch(200).rollout(9)["next", "observation"]
    assert frames[..., 4:-4, 4:-4].sum() == frames.sum()


def gym(name, **options):
    return GymVectorEnv.from_id(name, num_envs=2, seed=1, **options)


def test_each_task_plays_as_it_would_alone_through_resets_at_different_times():
    def tasks():
        pole, maze = gym("CartPole-v1"), Labyrinth(2, 2, max_steps=7, seed=2)
        return {"pole": pole, "maze": maze, "car": gym("MountainCar-v0", max_steps=11)}

    together = TaskBatch(tasks()).rollout(60, break_when_any_done=False)
    assert together["task"][:, 0].tolist() == [0, 1, 2] * 2
    for place, env in enumerate(tasks().values()):
        own = together[place::3]
        alone = env.rollout(60, actions=own["action"].T, break_when_any_done=False)
        width = alone["observation"].shape[-1]
        for key in ("observation", ("next", "observation")):
            assert own[key][..., :width].equal(alone[key]) and not own[key][..., width:].any()
        for key in ("reward", "done", "terminated", "truncated"):
            assert own["next", key].equal(alone["next", key])
        assert alone["next", "done"].any()


def test_each_task_is_scored_with_its_own_discount():
    steady = {
        name: gym("tests.toy_envs:Steady-v0", max_steps=n) for name, n in (("a", 2), ("b", 3))
    }
    env = TaskBatch(steady)
    figures = evaluate(env, env.rand_action, 6, torch.tensor([0.5, 0.1] * 2)).figures()
    assert (figures["eval_return_a"], figures["eval_return_b"]) == (2, 3)
    assert figures["eval_return_mean"] == 2.5 and figures["eval_discounted_return_a"] == 1.5
    assert figures["eval_discounted_return_b"] == pytest.approx(1.11)


def test_what_cannot_be_joined_or_played_is_refused_by_name():
    with pytest.raises(ValueError, match=r"ball observes \[1, 48, 48\] .* and pole \[4\]"):
        TaskBatch({"ball": Catch(2), "pole": gym("CartPole-v1")})
    with pytest.raises(ValueError, match=r"swing takes torch.float32 actions of shape \[1\]"):
        TaskBatch({"swing": gym("Pendulum-v1")})
    env = TaskBatch({"car": gym("MountainCar-v0"), "pole": gym("CartPole-v1")})
    with pytest.raises(ValueError, match="pole has 2 actions, and so no 2"):
        env.step(env.reset().set("action", torch.full((4,), 2)))
