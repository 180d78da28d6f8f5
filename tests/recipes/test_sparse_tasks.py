"""`ppo_bonus env=gym bonus=features`, and the suite that it is measured on."""

import functools

import gymnasium
import pytest
import torch
from tensordict import TensorDict

from benchmarks import records, suite, suite_envs
from tests.recipes import driving
from tests.recipes.driving import killed_at, resume, same_weights
from trl_explore.recipes import ppo_bonus
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.common import CostWeight

run = functools.partial(driving.run, recipe="ppo_bonus")
RIGHT, DOWN, LEFT, UP = ([x] for x in range(4))


def weights_after(rewards_at):
    weights, found = torch.tensor([2.0, 1.0]), []
    costs = CostWeight(weights[0], 0.01)
    for fraction_done, rewards in rewards_at.items():
        rollout = TensorDict(next={"reward": torch.tensor(rewards).view(1, -1, 1)})
        costs.update(rollout, fraction_done)
        found.append(weights[0].item())
    assert weights[1] == 1
    return found


@pytest.mark.parametrize("rewards", [[-0.1] * 7, [0.0] * 7, [0.0, -5e-4] * 4])
def test_a_toll_reaches_its_weight_by_the_middle_of_the_run(rewards):
    only_costs = dict.fromkeys([0, 0.25, 0.375, 0.5, 1], rewards)
    assert weights_after(only_costs) == pytest.approx([0.02, 0.02, 0.2, 2, 2])


def test_one_positive_reward_gives_the_task_its_weight_for_good():
    rewards_at = {0: [-1.0, -1.0], 0.1: [-1.0, 1e-9], 0.2: [-1.0, -1.0]}
    assert weights_after(rewards_at) == pytest.approx([0.02, 2, 2])


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_a_cost_that_follows_the_state_keeps_most_of_its_weight_in_any_units(unit):
    """Eight of the nine neighbours agree, so the correlation is 7/9."""
    rewards_at = {0: [-unit] * 5 + [-3 * unit] * 5, 0.1: [-unit, -unit]}
    assert weights_after(rewards_at) == pytest.approx([2 * (7 / 9) ** 2] * 2)


@pytest.mark.parametrize("task", ["benchmarks.suite_envs:DeepSea20-v0", "MountainCar-v0"])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, task):
    keys = ["env=gym", f"env.id={task}", "bonus=features", "network.layers=null"]
    whole = run(tmp_path / "whole", *keys)
    with killed_at(0.8 * whole["frames"]):
        run(tmp_path / "broken", *keys)
    resume(tmp_path / "broken", recipe="ppo_bonus")
    assert same_weights(tmp_path / "whole", tmp_path / "broken")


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
        "toll_road", "examples.rebuild:Rebuild", 10, ["preset=smoke", "total_frames=96"], tmp_path
    )
    (file,) = (tmp_path / "results").rglob("*.json")
    assert '"eval_success"' in file.read_text()


@pytest.mark.slow
def test_it_finds_and_keeps_deep_seas_treasure(tmp_path):
    keys = [*suite.overrides_for("deep_sea_20", "features", 0), f"out={tmp_path}"]
    assert ppo_bonus.train(load_config("ppo_bonus", keys))["eval_success"] > 0.9
