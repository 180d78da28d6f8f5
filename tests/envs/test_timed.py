import gymnasium
import pytest
import torch
from torch.testing import assert_close
from torchrl.envs import ModelBasedEnvBase, check_env_specs

from trl_explore.envs import (
    GymSimulators,
    HIVTreatment,
    ImaginedEnv,
    TimedAcrobot,
    UserEnv,
    WindyGrid,
)
from trl_explore.envs.adapters.mujoco import VariableGaps
from trl_explore.modules import GapRNN
from trl_explore.runs import evaluate


def hold(env, actions, gap, state=None):
    step = env.reset().set("action", torch.tensor(actions))
    if state is not None:
        env.states["state"] = torch.tensor(state).expand(env.num_envs, -1)
    return env.step(step.set("gap", torch.full((env.num_envs, 1), float(gap))))["next"]


def test_hiv_gives_the_listed_states_and_rewards():
    env = HIVTreatment(4)
    rewards = hold(env, [0, 1, 2, 3], 5)["reward"].flatten()
    listed = [
        [5.213709, 0.698567, 4.077188, 1.659069, 4.805632, 1.378629],
        [5.299162, 1.580257, 3.086228, 1.520445, 3.841568, 1.412433],
        [5.265490, 1.189769, 3.703325, 1.630540, 4.282957, 1.387185],
        [5.303179, 1.749183, 2.934396, 1.431909, 3.539186, 1.420703],
    ]
    assert_close(env.states["state"].log10().float(), torch.tensor(listed), atol=2e-6, rtol=0)
    assert_close(rewards, torch.tensor([17520.80, 15354.04, 22290.02, 16019.23]), atol=0.02, rtol=0)
    partial = hold(HIVTreatment(4, partial=True), [0, 1, 2, 3], 5)["observation"]
    assert partial.equal(env._observe()[:, [0, 1, 4, 5]])


def test_hiv_follows_an_implicit_solver_through_a_stiff_outbreak():
    from scipy.integrate import solve_ivp

    def slope(_, y):
        t1, t2, i1, i2, v, e = y
        n1, n2, i = 8e-7 * v * t1, 1e-4 * v * t2, i1 + i2
        cells = [1e4 - 0.01 * t1 - n1, 31.98 - 0.01 * t2 - n2]
        cells += [n1 - (0.7 + 1e-5 * e) * i1, n2 - (0.7 + 1e-5 * e) * i2]
        growth = 0.3 * i / (i + 100) - 0.25 * i / (i + 500) - 0.1
        return [*cells, 70 * i - 13 * v - n1 - n2, 1 + growth * e]

    start, env = torch.tensor([9e5, 2e3, 20, 1, 100, 30], dtype=torch.float64), HIVTreatment()
    exact = torch.tensor(solve_ivp(slope, (0, 14), start, "Radau", rtol=1e-10, atol=1e-10).y)
    step = env.reset().update({"action": torch.zeros(1).long(), "gap": torch.tensor([[14.0]])})
    env.states["state"] = start.unsqueeze(0)
    env.step(step)
    assert exact[4].max() > 1e6
    assert_close(env.states["state"][0].log10(), exact[:, -1].log10(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("virus", "ranges"),
    [
        (1e4, [(7, 14), (3, 7), (3, 7), (3, 7)]),
        (1e5, [(3, 7), (3, 5), (3, 5), (3, 3)]),
        (2e5, [(3, 3), (1, 2), (1, 2), (1, 2)]),
    ],
)
def test_hivs_gap_depends_on_the_viral_load_and_the_drugs(virus, ranges):
    env = HIVTreatment(2000)
    env.reset()
    env.states["state"][:, 4] = virus
    gaps = env._draw_gaps(torch.arange(2000) % 4).view(-1, 4).T
    assert [x.unique().tolist() for x in gaps] == [list(range(a, b + 1)) for a, b in ranges]


def test_the_acrobot_is_integrated_tick_by_tick():
    after = hold(TimedAcrobot(), [2], 5, [0.3, -0.2, 1, -2])
    expected = torch.tensor([[-0.267043, 0.455208, -1.359280, 2.144530]])
    assert_close(after["observation"], expected, atol=1e-5, rtol=0)
    assert after["reward"].item() == pytest.approx(-1.9469, abs=1e-4)


@pytest.mark.parametrize(("y", "wind"), [(-3.0, 0), (-2.5, 0.0425), (1.0, 0.085), (3.5, 0.0425)])
def test_a_windy_tick_moves_drifts_and_is_noisy(y, wind):
    after = hold(WindyGrid(20_000), [4] * 20_000, 1, [-2.0, y])
    std, mean = torch.std_mean(after["observation"] - torch.tensor([-2, y]), dim=0)
    assert_close(mean, torch.tensor([0.1202 + wind, 0.1202]), atol=0.002, rtol=0)
    assert_close(std, torch.full((2,), 0.05), atol=0.002, rtol=0)


def test_a_time_limit_truncates_and_returns_are_discounted_by_elapsed_time():
    env = WindyGrid(8)
    check_env_specs(env)

    def away(tensordict):
        return tensordict.update({"action": torch.full((8,), 3), "gap": torch.full((8, 1), 50.0)})

    after = env.rollout(9, away)["next"]
    assert after["truncated"][..., 0].tolist() == [[0, 0, 1]] * 8 and not after["terminated"].any()
    discounted = evaluate(env, away, 8, 0.99).discounted
    assert discounted.tolist() == pytest.approx([-50 * (1 + 0.99**50 + 0.99**100)] * 8, rel=1e-5)


@pytest.mark.parametrize("kind", [WindyGrid, TimedAcrobot, HIVTreatment])
def test_the_oracle_foresees_the_next_step_and_disturbs_nothing(kind):
    env, twin = kind(5, seed=1), kind(5, seed=1)
    step = env.rand_action(env.reset())
    twin.reset()
    path = env.foresee(step["action"], 14)
    after, untouched = env.step(step.clone())["next"], twin.step(step)["next"]
    assert (after == untouched).all()
    foreseen = path[torch.arange(5), after["elapsed"].long().flatten() - 1]
    assert_close(foreseen, after["observation"], atol=1e-4, rtol=0)
    assert hold(env, [0] * 5, 0)["observation"].equal(twin._view(env.states["state"]))


class Replay(GapRNN):
    """A model that knows what really happened."""

    def step(self, *_):
        after = self.real.pop(0)
        return after["observation"], self.first_latent(len(after)), after["elapsed"][:, 0]


@pytest.mark.parametrize("name", ["windy", "Hopper", "Swimmer", "HalfCheetah"])
def test_imagined_steps_have_the_real_reward_and_termination(name):
    make = f"trl_explore.envs.adapters.mujoco:Timed{name}-v0"
    env = (
        WindyGrid(4)
        if name == "windy"
        else UserEnv(GymSimulators(make, 4), timed=True, rescale_actions=False)
    )
    real, model = env.rollout(200), Replay.from_env(env)
    model.real = list(real["next"].unbind(1))
    dream = ImaginedEnv(
        model, env.rules, env.action_spec_unbatched, real["observation"][0], num_envs=4
    )
    first = dream.reset().set("observation", real["observation"][:, 0])
    imagined = dream.rollout(
        real.shape[1], actions=real["action"].unbind(1), tensordict=first, auto_reset=False
    )
    for key in ("reward", "terminated", "truncated"):
        assert_close(imagined["next", key], real["next", key])
    assert real["next", "terminated"].any() or name != "Hopper"


def test_imagined_episodes_restart_one_by_one_from_real_states():
    env = WindyGrid(3)
    starts = env.reset()["observation"]
    dream = ImaginedEnv(
        GapRNN.from_env(env), env.rules, env.action_spec_unbatched, starts, num_envs=6
    )
    assert isinstance(dream, ModelBasedEnvBase)
    check_env_specs(dream)
    steps = dream.rollout(90, break_when_any_done=False)
    first = steps["is_init"].squeeze(-1)
    assert first[:, 1:].equal(steps["next", "done"][:, :-1, 0]) and not first[:, 1:].all(0).any()
    assert torch.isin(steps["observation"][first], starts).all() and first.sum() > 12
    assert not steps["latent"][first].any() and not steps["time"][first].any()


def test_the_hoppers_gap_follows_its_speed_and_its_reward_is_metres_a_second():
    env = VariableGaps(gymnasium.make("Hopper-v5"))
    seen, gaps = env.reset(seed=0)[0], set()
    for _ in range(20):
        began, speed = env.unwrapped.data.time, torch.tensor(seen[5:11]).double().norm()
        after, reward, _, _, info = env.step(action := env.action_space.sample())
        seconds = env.unwrapped.data.time - began
        assert (
            info["elapsed"]
            == round(seconds / 0.002)
            == (3 * (20 * torch.pi * speed).cos() + 4).round()
        )
        expected = (after[-1] - seen[-1]) / seconds - 1e-3 * (action**2).sum() + 1
        assert reward == pytest.approx(expected, abs=1e-4)
        seen, gaps = after, gaps | {info["elapsed"]}
    assert len(gaps) > 3
    far = torch.tensor([1.2, *[0.0] * 10, 500])
    assert not env.rules.terminal(far)


def test_a_gymnasium_envs_bad_gap_is_refused_with_its_episode_and_step():
    env = UserEnv(GymSimulators("tests.toy_envs:Drift-v0", 2, max_steps=3), timed=True)
    step = env.rollout(4, break_when_any_done=False)[:, -1]
    env.simulators.copies[1].unwrapped.longest = -5
    with pytest.raises(
        FloatingPointError, match=r"Env 1, episode 1, step 2: info\['elapsed'\] is -"
    ):
        env.step(step)


def test_one_envs_whole_gap_does_not_round_the_others():
    class Paced(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"elapsed": gaps.pop(0)}

    gaps = [3, 0.85, [1.5]]
    env = UserEnv(GymSimulators("CartPole-v1", 3, wrappers=[Paced]), timed=True)
    assert_close(env.rollout(1)["next", "elapsed"].flatten(), torch.tensor([3, 0.85, 1.5]))
