import pytest
import torch
from torchrl.envs import check_env_specs

from trl_explore.envs import GymVectorEnv, MiniGrid, SocialRoom
from trl_explore.runs import evaluate

WAIT, OPEN = 5, 4


def walk(offset):
    across, down = offset.sign().unbind(1)
    return torch.where(across != 0, 1 + across, torch.where(down != 0, 2 - down, OPEN))


def scripted(env, sentence=(1, 2, 5), box=lambda named: named):
    """Chase the peer while saying `sentence`, and then go to a box by what was heard."""
    heard, corners = (
        torch.zeros(env.num_envs).long(),
        torch.tensor([[0, 0], [5, 0], [0, 5], [5, 5]]),
    )

    def act(step):
        heard.copy_(heard.maximum(step["utterance"]) * (env.steps > 0))
        goal = torch.where(heard[:, None] > 0, corners[box(heard - 1)], env.peer)
        words = torch.tensor(sentence).expand(env.num_envs, 3)
        return step.set("action", torch.cat([walk(goal - env.agent)[:, None], words], 1))

    return act


def test_only_the_request_and_then_the_named_box_pay():
    env = SocialRoom(200)
    check_env_specs(env)
    assert evaluate(env, scripted(env), 200).returns.mean() == 1
    for sentence in ((0, 2, 5), (1, 1, 5), (1, 2, 6)):
        result = evaluate(env, scripted(env, sentence), 200)
        assert not result.returns.any() and (result.lengths == 40).all()
    wrong = evaluate(env, scripted(env, box=lambda named: (named + 1) % 4), 200)
    assert not wrong.returns.any() and wrong.lengths.max() < 40


def test_the_peer_answers_once_and_only_from_beside_the_agent():
    env = SocialRoom(500)
    rollout = env.rollout(
        10, lambda td: td.set("action", torch.tensor([WAIT, 1, 2, 5]).expand(500, 4))
    )
    near = (rollout["observation"][..., 2:4] - 3).abs().amax(-1) <= 1
    assert (rollout["next", "utterance"] > 0).equal(near & (near.cumsum(1) == 1))


@pytest.mark.slow
def test_random_play_succeeds_under_once_in_a_hundred():
    env = SocialRoom(5000)
    assert 0 < evaluate(env, env.rand_action, 10_000).returns.mean() < 0.01


@pytest.mark.parametrize("make", [MiniGrid, GymVectorEnv.from_id])
def test_no_step_is_spent_on_a_reset_and_the_last_view_is_kept(make):
    env = make("MiniGrid-Empty-5x5-v0", 2)
    check_env_specs(env)
    # The first agent walks to the goal again and again. The second only turns.
    plan = iter([2, 2, 1, 2, 2] * 21)
    steps = env.rollout(
        105,
        lambda td: td.set("action", torch.tensor([next(plan), 0])),
        break_when_any_done=False,
    )
    after = steps["next"]
    assert after["terminated"][0].flatten().tolist() == [False, False, False, False, True] * 21
    assert after["reward"][0].flatten().tolist() == pytest.approx([0, 0, 0, 0, 0.955] * 21)
    assert steps["observation"][0, 5].equal(steps["observation"][0, 0])
    assert not after["observation"][0, 4].equal(steps["observation"][0, 0])
    assert (
        after["truncated"].nonzero()[:, :2].tolist() == [[1, 99]]
        and not after["terminated"][1].any()
    )
    assert steps["observation"][1, 1:100].equal(after["observation"][1, :99])


def test_ours_and_gymnasium_give_the_same_views_and_spec():
    envs = [make("MiniGrid-Empty-5x5-v0") for make in (MiniGrid, GymVectorEnv.from_id)]
    assert envs[0].observation_spec == envs[1].observation_spec
    assert envs[0].reset()["observation"].equal(envs[1].reset()["observation"])


def test_a_seed_fixes_the_layouts_and_envs_differ():
    first, again, other = (
        MiniGrid("MiniGrid-DoorKey-8x8-v0", 8, seed=s).reset()["observation"] for s in (0, 0, 1)
    )
    assert first.equal(again) and not first.equal(other) and len(first.unique(dim=0)) > 4
    with pytest.raises(ValueError, match="Try MiniGrid-DoorKey-8x8-v0"):
        MiniGrid("DoorKey-8x8-v0")


def test_a_goal_on_the_last_allowed_step_is_a_termination():
    plan, env = iter([2, 2, 1, 2, 2]), MiniGrid("MiniGrid-Empty-5x5-v0", max_steps=5)
    steps = env.rollout(5, lambda td: td.set("action", torch.tensor([next(plan)])))
    assert steps["next", "terminated"].flatten().tolist() == [False] * 4 + [True]


def test_a_users_own_object_gets_a_code_and_an_unlisted_one_is_refused(monkeypatch):
    from minigrid.core.constants import OBJECT_TO_IDX

    narrow = GymVectorEnv.from_id("MiniGrid-Empty-5x5-v0")
    monkeypatch.setitem(OBJECT_TO_IDX, "wall", 11)
    wide = GymVectorEnv.from_id("MiniGrid-Empty-5x5-v0")
    assert (
        wide.reset()["observation"].max() == wide.observation_spec["observation"].high.max() == 11
    )
    with pytest.raises(ValueError, match="Add yours to them"):
        narrow.reset()
