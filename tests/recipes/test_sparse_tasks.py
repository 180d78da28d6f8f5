"""The defaults of `env=gym`, and the suite that it is measured on."""

import functools
import importlib

import gymnasium
import pandas
import pytest
import torch
from tensordict import TensorDict

from benchmarks import records, suite, suite_envs
from tests.recipes import driving
from tests.recipes.driving import killed_at, resume, same_weights
from trl_explore.recipes import ppo_bonus
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.common.balance import Balance
from trl_explore.transforms import MixRewards

run = functools.partial(driving.run, recipe="ppo_bonus")
TIME_OUT, END = ["done"], ["done", "terminated"]
RIGHT, DOWN, LEFT, UP = ([x] for x in range(4))


def weights_after(rewards_at, ends_at=None, searching=None, least_steps=0):
    """The costs' weights, and the bonus's. An end is on the rollout's last step."""
    mix, found = MixRewards({"reward": 1, "bonus": 3}), []
    options = {"searching": [] if searching is None else [searching], "least_steps": least_steps}
    balance = Balance([mix], 0.01, 100, **options)
    for fraction_done, rewards in rewards_at.items():
        reward = torch.tensor(rewards).view(1, -1, 1)
        flags = {x: torch.zeros_like(reward, dtype=torch.bool) for x in ("done", "terminated")}
        for name in (ends_at or {}).get(fraction_done, ()):
            flags[name][0, -1] = True
        balance.update(TensorDict(next={"reward": reward, **flags}), fraction_done)
        probes = TensorDict(next={"reward": [-1.0, 0.0, 1.0], "bonus": [0.0, 1.0, 0.0]})
        cost, bonus, gain = mix(probes)["next", "total_reward"].tolist()
        assert gain == 1
        found.append([-cost, bonus])
    return [list(x) for x in zip(*found, strict=True)]


@pytest.mark.parametrize(
    ("rewards_at", "left"),
    [
        pytest.param({0: [-1.0] * 2, 0.4: [-1.0] * 2}, 2, id="nothing found"),
        pytest.param({0: [0.0] * 999 + [1.0], 0.1: [0.0] * 2}, 0, id="one gain"),
        pytest.param({0: [-1.0] * 2, 0.75: [-1.0] * 2, 0.8: [0.0] * 2}, 0.02, id="the deadline"),
    ],
)
def test_searching_ends_for_good_at_the_first_gain_or_the_deadline(rewards_at, left):
    weights_after(rewards_at, searching=(weight := torch.tensor(2.0)))
    assert weight.item() == pytest.approx(left)


def test_guidance_is_found_across_rollouts_of_one_step():
    rewards_at = {x / 100: [-1.0 - 2 * (x >= 5)] for x in range(10)}
    assert weights_after(rewards_at, least_steps=10)[0][-1] == pytest.approx((7 / 9) ** 2)


def test_short_rollouts_are_judged_together():
    """Alone, the first would pass for a task with a gain in every other step."""
    rewards_at = {x / 1000: [0.0, float(x == 0)] for x in range(50)}
    costs, bonus = weights_after(rewards_at, least_steps=100)
    assert costs == pytest.approx([0.01] * 49 + [0.5])
    assert bonus == pytest.approx([3] * 49 + [1.5])


@pytest.mark.parametrize("rewards", [[-0.1] * 7, [0.0] * 7, [0.0, -5e-4] * 4])
def test_a_toll_reaches_its_weight_during_the_third_quarter(rewards):
    costs, _ = weights_after(dict.fromkeys([0, 0.5, 0.625, 0.75, 1], rewards))
    assert costs == pytest.approx([0.01, 0.01, 0.1, 1, 1])


def test_costs_keep_the_most_weight_that_gains_have_taken_from_exploring():
    gains_at = {0: 0, 0.1: 1, 0.2: 0, 0.3: 12, 0.4: 4}
    costs, bonus = weights_after(
        {at: [-1.0] * (400 - n) + [1e-9] * n for at, n in gains_at.items()}
    )
    assert costs == pytest.approx([0.01, 0.2, 0.2, 0.75, 0.75])
    assert bonus == pytest.approx([3, 2.4, 3, 0.75, 1.5])


def test_a_goal_that_pays_after_episodes_that_ran_out_of_time_is_no_relief():
    rewards_at = {0: [-1.0] * 400, 0.1: [-1.0] * 399 + [1.0]}
    costs, _ = weights_after(rewards_at, {0: TIME_OUT, 0.1: END})
    assert costs == pytest.approx([0.01, 0.2])


def test_costs_fall_back_when_common_gains_stop():
    gains_at = {0: 0, 0.1: 12, 0.2: 1, 0.3: 0, 0.4: 1}
    costs, _ = weights_after({at: [-1.0] * (400 - n) + [1e-9] * n for at, n in gains_at.items()})
    assert costs == pytest.approx([0.01, 0.75, 0.75, 0.01, 0.2])


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_a_cost_that_follows_the_state_keeps_most_of_its_weight_in_any_units(unit):
    """Eight of the nine neighbours agree, so the correlation is 7/9."""
    costs, bonus = weights_after({0: [-unit] * 5 + [-3 * unit] * 5, 0.1: [-unit, -unit]})
    assert costs == pytest.approx([(7 / 9) ** 2] * 2)
    assert bonus == pytest.approx([3 / (1 + 100 * (7 / 9) ** 2)] * 2)


@pytest.mark.parametrize(
    ("first_end", "last_reward", "last_end", "is_a_gain"),
    [
        pytest.param(TIME_OUT, -1.0, END, True, id="a goal that ends the costs"),
        pytest.param(TIME_OUT, 0.0, (), True, id="a goal that is free"),
        pytest.param(TIME_OUT, -100.0, END, False, id="a cliff"),
        pytest.param(TIME_OUT, -1.0, TIME_OUT, False, id="another time-out"),
        pytest.param(END, -1.0, END, False, id="a pit that the first episodes fell into"),
    ],
)
def test_relief_from_costs_is_a_gain_if_the_first_episodes_had_none(
    first_end, last_reward, last_end, is_a_gain
):
    rewards_at = {0: [-1.0] * 3, 0.1: [-1.0] * 3, 0.2: [-1.0, -1.0, last_reward]}
    costs, _ = weights_after(rewards_at, {0.1: first_end, 0.2: last_end})
    assert costs == pytest.approx([0.01, 0.01, 1 if is_a_gain else 0.01])


def test_a_toll_fades_exploring_only_once_its_weight_has_risen():
    _, bonus = weights_after(dict.fromkeys([0, 0.5, 0.625, 0.75], (-1.0, -1.0)))
    assert bonus == pytest.approx([3, 3, 0.3, 0.03])


@pytest.mark.parametrize("task", ["benchmarks.suite_envs:DeepSea20-v0", "MountainCar-v0"])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, task):
    keys = ["env=gym", f"env.id={task}", "network.layers=null"]
    whole = run(tmp_path / "whole", *keys)
    with killed_at(0.8 * whole["frames"]):
        run(tmp_path / "broken", *keys)
    resume(tmp_path / "broken", recipe="ppo_bonus")
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("heads", [1, 2])
def test_the_weights_reach_the_rewards_and_the_entropy(tmp_path, monkeypatch, heads):
    seen, forward = [], ppo_bonus.StreamGAE.forward

    def watched(self, rollout):
        scale, after = self.network.reward_scale.factor, rollout["next"]
        total = sum(after[stream.key] for stream in self.streams)
        parts = torch.cat([after["reward"] * scale, after["intrinsic_reward"]], -1).flatten(0, 1)
        seen.append(torch.linalg.lstsq(parts, total.flatten(0, 1)).solution.flatten().tolist())
        return forward(self, rollout)

    monkeypatch.setattr(ppo_bonus.StreamGAE, "forward", watched)
    keys = ["env=gym", "env.id=MountainCar-v0", "network.layers=null"]
    run(tmp_path, *keys, f"learner.value_heads={heads}", "learner.advantage_floor=0")
    assert seen[0] == pytest.approx([0.001, 1], rel=0.01)
    assert seen[-1] == pytest.approx([1, 1 / 100.9], rel=0.01)
    first, *_, last = pandas.read_csv(tmp_path / "metrics.csv").itertuples()
    for row, weight in ((first, 0.01), (last, 0.01 / 100.9)):
        assert row.loss_entropy == pytest.approx(-weight * row.entropy, rel=0.01)
    assert first.loss_barrier == 0  # No action is rare yet.


@pytest.mark.parametrize(
    ("recipe", "task", "loss", "key"),
    [
        ("dqn", "MountainCar-v0", "NStepDQNLoss", "total_reward"),
        ("r2d2_curiosity", "MountainCar-v0", "R2D2Loss", "balanced_reward"),
        ("sac_bonus", "MountainCarContinuous-v0", "SACLoss", "total_reward"),
    ],
)
def test_off_policy_learners_begin_with_light_costs(tmp_path, monkeypatch, recipe, task, loss, key):
    kind, seen = getattr(importlib.import_module(f"trl_explore.recipes.{recipe}"), loss), []

    def watched(self, batch, forward=kind.forward):
        after = batch["next"]
        seen.append((after[key] - after["intrinsic_reward"]).sum() / after["reward"].sum())
        return forward(self, batch)

    monkeypatch.setattr(kind, "forward", watched)
    keys = ["env=gym", f"env.id={task}", "bonus=count", "env.normalize_rewards=false"]
    run(tmp_path, *keys, "network.layers=null", "bonus.first_cost_weight=0.001", recipe=recipe)
    assert seen[0].item() == pytest.approx(0.001, rel=0.05)


@pytest.mark.slow
def test_r2d2_balances_what_remote_actors_collect(tmp_path):
    keys = ["env=gym", "bonus=count", "bonus.fade_steps=100", "total_frames=2400"]
    run(tmp_path, *keys, "collector=process", recipe="r2d2_curiosity")
    assert pandas.read_csv(tmp_path / "metrics.csv").exploring_weight.min() == pytest.approx(
        1 / 101, rel=1e-4
    )


@pytest.mark.slow
def test_the_dqn_resumes_exactly_between_two_judgements(tmp_path):
    keys = ["env.id=benchmarks.suite_envs:DeepSea20-v0", "bonus=features", "total_frames=4400"]
    keys += ["checkpoint_every=3000", "learner.frames_per_update=32", "network.layers=null"]
    run(tmp_path / "whole", *keys, recipe="dqn")
    with killed_at(3500):
        run(tmp_path / "broken", *keys, recipe="dqn")
    resume(tmp_path / "broken", recipe="dqn")
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


def test_the_task_fades_nothing_if_it_has_no_weight(tmp_path):
    run(tmp_path, "env=gym", "network.layers=null", "learner.extrinsic_weight=0")
    assert "exploring_weight" not in pandas.read_csv(tmp_path / "metrics.csv")


def test_a_loaded_policy_pays_its_costs_from_the_start(tmp_path):
    keys = ["env=gym", "env.id=MountainCar-v0", "network.layers=null"]
    run(tmp_path / "first", *keys)
    run(tmp_path / "second", *keys, f"init_from={tmp_path / 'first'}")
    part = [f"init_from={tmp_path / 'first'}", "init_networks=actor_critic.encoder"]
    run(tmp_path / "part", *keys, *part)
    logs = (pandas.read_csv(tmp_path / x / "metrics.csv") for x in ("first", "second", "part"))
    assert [x.cost_weight[0] for x in logs] == pytest.approx([0.001, 1, 0.001])


@pytest.mark.parametrize("recipe", ["ppo_bonus", "dqn", "r2d2_curiosity", "sac_bonus"])
def test_every_recipe_has_the_same_feature_count_for_a_users_env(recipe):
    keys = load_config(recipe, ["env=gym", "bonus=features"]).bonus
    assert (keys.normalizer, keys.pairs, keys.fade_steps) == ("std", 64, 100)


def test_the_entropy_cannot_widen_a_continuous_action_beyond_its_limit(tmp_path):
    keys = ["env=gym", "env.id=Pendulum-v1", "network.layers=null", "learner.entropy_coeff=1e4"]
    run(tmp_path, *keys, "learner.max_std=1.01")
    assert driving.weights(tmp_path)["actor_critic.heads.log_std"].exp() == pytest.approx(1.01)


def played(name, actions):
    env = gymnasium.make(name)
    env.reset(seed=0)
    steps = [env.step(action) for action in actions]
    assert [x[2] for x in steps] == [False] * (len(steps) - 1) + [True]
    return sum(x[1] for x in steps), steps[-1][4]["is_success"]


def test_deep_sea_rewards_only_going_right_at_every_step():
    right = suite_envs.DeepSea(20).rightward.diagonal().tolist()
    assert played("DeepSea20-v0", right) == (pytest.approx(0.99), True)
    assert played("DeepSea20-v0", [*right[:-1], 1 - right[-1]]) == (pytest.approx(-0.0095), False)


def test_the_toll_roads_nearest_pit_costs_less_than_the_way_to_the_goal():
    way = RIGHT * 10 + DOWN * 3 + LEFT * 8 + DOWN * 3 + RIGHT * 9 + DOWN
    assert played("TollRoad-v0", way) == (166, True)
    assert played("TollRoad-v0", RIGHT * 5 + DOWN) == (-6, False)


def test_the_vault_opens_only_with_the_key():
    visit = RIGHT + UP * 7 + DOWN * 6
    key = RIGHT * 12 + UP * 5 + RIGHT + LEFT + DOWN * 5 + LEFT * 12
    assert played("NoisyVault-v0", visit + key + UP * 6) == (0.01, True)


@pytest.mark.parametrize("task", suite.TASKS)
def test_the_suites_tasks_differ_only_in_their_env_and_budget(task):
    ours, other = (
        load_config("ppo_bonus", suite.overrides_for(x, "features", 0)) for x in (task, "cartpole")
    )
    assert (ours.learner, ours.bonus, ours.network) == (other.learner, other.bonus, other.network)


@pytest.mark.slow
def test_the_suite_takes_a_users_bonus(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "RESULTS", tmp_path / "results")
    suite.run(
        "toll_road",
        "examples.rebuild:Rebuild",
        suite.SEEDS[0],
        ["preset=smoke", "total_frames=96"],
        tmp_path,
    )
    (file,) = (tmp_path / "results").rglob("*.json")
    assert '"eval_success"' in file.read_text()


@pytest.mark.slow
def test_it_finds_and_keeps_deep_seas_treasure(tmp_path):
    keys = [*suite.overrides_for("deep_sea_20", "features", 0), f"out={tmp_path}"]
    assert ppo_bonus.train(load_config("ppo_bonus", keys))["eval_success"] > 0.9
