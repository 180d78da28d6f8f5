"""Vector envs, EnvPool and JAX envs give the transitions that single envs would."""

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs import check_env_specs

from tests.batched_envs import Counts, Late, LikeIsaacLab, LikeManiSkill
from tests.own_envs import Walkers
from trl_explore.envs import (
    CraftaxSimulators,
    EnvError,
    EnvPoolSimulators,
    GymnaxSimulators,
    GymSimulators,
    TorchRLSimulators,
    UserEnv,
    VectorSimulators,
)
from trl_explore.envs.adapters.minihack import make as make_minihack
from trl_explore.objectives import IntrinsicLoss
from trl_explore.runs import evaluate
from trl_explore.transforms import EpisodicCountReward, ICMReward


def play(env, steps=8):
    return env.rollout(steps, break_when_any_done=False)


def first_row(rollout, *keys):
    return [rollout[key][0].flatten().tolist() for key in keys]


SIDES = ("observation", ("next", "observation"), ("next", "reward"), ("next", "done"))
LOST = ("next", "observation_lost")


@pytest.mark.parametrize("kind", [Counts, LikeManiSkill])
def test_each_episode_ends_with_its_true_last_observation(kind):
    check_env_specs(env := UserEnv(VectorSimulators(kind())))
    before, after, reward, done = first_row(rollout := play(env, 7), *SIDES)
    assert before == [0, 1, 2, 0, 1, 2, 0] and after == reward == [1, 2, 3, 1, 2, 3, 1]
    assert done == [0, 0, 1, 0, 0, 1, 0] and not rollout.get(LOST, torch.zeros(())).any()
    assert rollout["observation"][2].flatten().tolist() == [0, 1, 2, 3, 4, 0, 1]


def test_a_lost_last_observation_repeats_the_one_before_and_is_marked():
    env = UserEnv(VectorSimulators(LikeIsaacLab()))
    before, after, reward, done, lost = first_row(play(env, 5), *SIDES, LOST)
    assert (before, after, reward) == ([0, 1, 2, 0, 1], [1, 2, 2, 1, 2], [1, 2, 3, 1, 2])
    assert done == lost == [0, 0, 1, 0, 0] and "leaves that step out" in env.describe()[-2]


def test_an_env_that_resets_late_ends_each_episode_with_the_step_that_resets_it():
    env = UserEnv(VectorSimulators(Late()))
    before, after, reward, done, lost = first_row(play(env, 6), *SIDES, LOST)
    assert (before, after, reward) == ([0, 1, 2, 3, 0, 1], [1, 2, 3, 3, 1, 2], [1, 2, 3, 0, 1, 2])
    assert done == lost == [0, 0, 0, 1, 0, 0] and "ignores reset_mask" in env.describe()[-1]


@pytest.mark.parametrize("kind", [Counts, Late, LikeIsaacLab, LikeManiSkill])
def test_returns_and_successes_are_the_envs_own(kind):
    env = UserEnv(VectorSimulators(kind()))
    result = evaluate(env, env.rand_action, 6, record=False)
    assert sorted(result.returns.tolist()) == [6, 6, 10, 10, 15, 15]
    assert result.figures()["eval_success"] == 1


@pytest.mark.parametrize("is_on_the_env", [True, False])
def test_a_lost_step_gets_no_bonus_and_moves_no_count_or_statistic(is_on_the_env):
    env = UserEnv(VectorSimulators(LikeIsaacLab(1)))
    bonus = EpisodicCountReward.from_env(env, lifelong=True, exponent=1.0, capacity=64)
    rollout = play(env.append_transform(bonus), 6) if is_on_the_env else bonus.follow(play(env, 6))
    assert first_row(rollout, ("next", "intrinsic_reward")) == [[1, 1, 0, 0.5, 0.5, 0]]

    learned = ICMReward.from_env(env)
    rollout = play(env.append_transform(learned), 6) if is_on_the_env else learned(play(env, 6))
    assert learned.normalizer.moments.count == 4 and LOST in learned.step_keys
    loss = IntrinsicLoss(learned, rescore=False)
    first = loss(rollout)
    rollout["next", "observation"][rollout[LOST]] = 7
    assert (first == loss(rollout)).all()


def test_a_torchrl_env_that_resets_itself_is_served_likewise():
    class ResetsItself(Walkers):
        def __init__(self, num_envs):
            super().__init__(num_envs=num_envs)
            self._torchrl_native_autoreset, self.resets = True, 0

        def _reset(self, *arguments, **options):
            self.resets += 1
            return super()._reset(*arguments, **options)

        def _step(self, tensordict):
            after = super()._step(tensordict)
            self.place.masked_fill_(after["done"], 0)
            return after

    env = UserEnv(TorchRLSimulators(ResetsItself, 4), seed=0)
    rollout = play(env, 40)
    ended = rollout[rollout["next", "done"].squeeze(-1)]
    assert len(ended) and ended[LOST].all() and env.simulators.envs[0].resets == 1
    assert (ended["observation"] == 2).all() and (ended["next", "observation"] == 2).all()


def test_a_time_limit_truncates_and_a_misfit_is_named():
    rollout = play(UserEnv(VectorSimulators(Counts(), max_steps=2)), 4)
    assert first_row(rollout, "observation", ("next", "truncated")) == [[0, 1] * 2, [0, 1] * 2]
    wide = Counts()
    wide.single_observation_space = gymnasium.spaces.Box(0, 9, (3,))
    with pytest.raises(EnvError, match="has 1 rows, and not 3"):
        VectorSimulators(wide)


@pytest.mark.parametrize("kind", [Late, LikeIsaacLab, LikeManiSkill])
@pytest.mark.parametrize("steps", [3, 4, 5])
def test_all_copies_restart_whichever_have_just_ended(kind, steps):
    play(env := UserEnv(VectorSimulators(kind())), steps)
    assert not env.reset()["observation"].any()


def test_copies_that_cannot_restart_alone_keep_their_own_limit_or_restart_together():
    rollout = play(UserEnv(VectorSimulators(LikeIsaacLab(), max_steps=4)), 6)
    assert (
        rollout["observation"][..., 0].tolist() == [[0, 1, 2, 0, 0, 1]] + [[0, 1, 2, 3, 0, 1]] * 2
    )
    limited = LikeIsaacLab()
    limited.max_episode_length = 9
    assert "no episode is cut at 4" in VectorSimulators(limited, max_steps=4).remarks[-1]


def test_an_env_that_is_wrongly_taken_to_reset_itself_is_stopped():
    never = Counts()
    never.metadata, never.as_own = {}, torch.as_tensor
    with pytest.raises(EnvError, match="does not seem to reset itself"):
        play(UserEnv(VectorSimulators(never)), 30)


def test_a_vector_envs_copies_give_their_masks_by_their_method():
    env = UserEnv(VectorSimulators(gymnasium.make_vec("Room-v0", 4, mask="method")))
    assert not play(env, 60)["action_mask"].all()  # The env refuses an illegal action.


@pytest.mark.slow
def test_a_jax_env_takes_arguments_and_params():
    copies = GymnaxSimulators("DeepSea-bsuite", 2, kwargs={"size": 5, "unscaled_move_cost": 5.0})
    rollout = play(UserEnv(copies, seed=0), 20)
    assert rollout["next", "done"].sum() == 8 and rollout["next", "reward"].min() == -1


def pendulum_laws_hold(rollout):
    """The angle moves by the new speed times 0.05, within every step and across no reset."""
    before, after = rollout["observation"], rollout["next", "observation"]
    angle = before[..., 1].atan2(before[..., 0]) + 0.05 * after[..., 2]
    return torch.allclose(angle.sin(), after[..., 1], atol=2e-3)


@pytest.mark.parametrize("kind", [EnvPoolSimulators, GymnaxSimulators])
@pytest.mark.slow_except(kind=EnvPoolSimulators)
def test_a_pool_follows_its_seed_and_cuts_episodes_with_true_steps(kind):
    env = UserEnv(kind("Pendulum-v1", 3, max_steps=4))
    rollouts = []
    for seed in (0, 0, 1):
        env.set_seed(seed)
        rollouts.append(play(env, 9))
    starts = [x["observation"][:, ::4] for x in rollouts]
    assert (
        starts[0].equal(starts[1]) and len(torch.cat(starts[1:]).flatten(0, 1).unique(dim=0)) == 18
    )
    assert first_row(rollouts[0], ("next", "truncated")) == [[0, 0, 0, 1] * 2 + [0]]
    assert pendulum_laws_hold(rollouts[0]) and not rollouts[0]["next", "terminated"].any()


def test_envpool_names_a_near_task_and_opens_its_false_lower_bounds():
    with pytest.raises(ValueError, match="Try MazeEasy-v0"):
        EnvPoolSimulators("MazeEasy")
    assert EnvPoolSimulators("CartpoleSwingup-v1").entries["velocity",].space.low.max() < 0


@pytest.mark.slow
def test_craftax_makes_a_world_only_for_a_copy_that_ended_and_scores_achievements():
    env = UserEnv(CraftaxSimulators(num_envs=2, max_steps=60), seed=0)
    made, restart = [], env.simulators.vector_env._restart
    env.simulators.vector_env._restart = lambda *x: made.append(x[1]) or restart(*x)
    figures = evaluate(env, env.rand_action, 8, record=False).figures()
    rates = [x for name, x in figures.items() if "Achievements/" in name]
    assert len(rates) == 22 and max(rates) > 0 and len(made) <= 12
    assert figures["eval_crafter_score"] == pytest.approx(np.expm1(np.log1p(rates).mean()))


@pytest.mark.slow
def test_craftaxs_tiles_hold_its_symbolic_observation():
    rollouts = []
    for tiles in (False, True):
        torch.manual_seed(0)
        env = UserEnv(CraftaxSimulators(num_envs=2, tiles=tiles), seed=0)
        rollouts.append(env.rollout(200, break_when_any_done=False)["next", "observation"])
    floats, ids, status = rollouts[0], rollouts[1]["map"].long(), rollouts[1]["status"]
    one_hot = torch.nn.functional.one_hot
    cells = torch.cat([one_hot(ids[..., 0], 17), one_hot(ids[..., 1], 5)[..., 1:]], -1).flatten(2)
    assert cells.equal(floats[..., :1323].long()) and ids[..., 1].any()
    assert (status[..., :16] / 10 - floats[..., 1323:1339].clamp(min=0)).abs().max() < 1e-3
    assert one_hot(status[..., 16].long(), 4).equal(floats[..., 1339:1343].long())
    assert (status[..., 17] / 10 + 0.05 - floats[..., 1343]).abs().max() < 0.0501
    assert status[..., 18].float().equal(floats[..., 1344]) and status[..., 18].any()
    with pytest.raises(ValueError, match="can be given as tiles"):
        CraftaxSimulators("Craftax-Symbolic-v1", tiles=True)


def minihack(task, **kwargs):
    keys = ["glyphs_crop", "blstats[0:2]"]
    return GymSimulators(f"MiniHack-{task}-v0", kwargs=kwargs, observation_keys=keys, max_steps=20)


def test_minihack_follows_its_seed_and_keeps_the_last_observation():
    rollouts = []
    for lean in (False, True):  # A crop of 31 cells reaches past the map's top and bottom.
        env = UserEnv(minihack("Room-Random-5x5", lean=lean, obs_crop_h=31, obs_crop_w=31), seed=3)
        torch.manual_seed(0)
        rollouts.append(play(env, 200))
    assert (rollouts[0] == rollouts[1]).all()
    after = rollouts[0]["next"][0]
    assert after["terminated"].equal(after["reward"] > 0.5) and after["terminated"].any()
    assert after["truncated"].any() and (after["observation", "blstats[0:2]"] > 0).all()
    assert env.draw().shape == (336, 496, 3)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["MultiRoom-N6-Lava", "Freeze-Wand-Restricted"])
def test_minihack_plays_alike_when_work_is_spared(task):
    rollouts = []
    for lean in (False, True):
        env = UserEnv(minihack(task, lean=lean), seed=1)
        torch.manual_seed(0)
        rollouts.append(play(env, 60))
    assert (rollouts[0] == rollouts[1]).all() and rollouts[0]["next", "done"].sum() > 1


def test_minihacks_trail_shows_the_episodes_visits_around_the_agent():
    env = make_minihack("MiniHack-Room-5x5-v0", observation_keys=["blstats", "trail_crop"])
    east, west = 1, 3
    for _ in range(2):  # It starts in the top left corner.
        assert env.reset(seed=0)[0]["trail_crop"].sum() == 0.5
        trail = [env.step(action)[0] for action in (east, east, west)][-1]["trail_crop"]
        assert trail[4, 3:6].tolist() == [0.5, 0.75, 0.5] and trail.sum() == 1.75


@pytest.mark.slow
def test_minihack_keeps_a_compiled_level_for_some_steps():
    env = UserEnv(minihack("MultiRoom-N6-Lava", steps_per_level=50), seed=0)
    game, levels = env.simulators.copies[0].unwrapped, []
    game.update = lambda level, update=game.update: levels.append(level) or update(level)
    after = play(env, 200)["next"]
    assert 3 <= len(set(levels)) == len(levels) <= 4 < after["done"].sum()
    assert (after["observation", "blstats[0:2]"] > 0).all()
