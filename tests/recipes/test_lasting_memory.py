"""What a bonus remembers over training, in each recipe."""

import pytest
import torch

from tests.recipes.driving import R2D2, after_each_turn, run, weights
from trl_explore.recipes import load_agent
from trl_explore.runs import evaluate

OFF_POLICY = ["dqn", "sac_bonus", R2D2]


@pytest.mark.parametrize("recipe", [*OFF_POLICY, "ppo_bonus"])
@pytest.mark.slow_except(recipe="dqn")
def test_lifelong_counts_are_saved_and_cleared_by_reinit_at(tmp_path, recipe):
    totals = {}

    def look(run):
        totals[run.frames] = run.agent.bonus.lasting["counts"][0, 0].sum().item()

    keys = ["env=gym", "bonus=count", "bonus.lifelong=true", "bonus.capacity=4096"]
    with after_each_turn(look):
        run(tmp_path, *keys, "bonus.reinit_at=192", "eval.every=96", recipe=recipe)
    assert all(total == frames % 192 or frames > 383 for frames, total in totals.items())
    assert weights(tmp_path)["bonus.carried.counts"][0, 0].sum() == totals[max(totals)] > 0


@pytest.mark.parametrize("collector", ["local", pytest.param("process", marks=pytest.mark.slow)])
def test_r2d2_has_one_count_for_all_actors_and_reads_it_in_evaluation(tmp_path, collector):
    keys = ["bonus=count", "bonus.lifelong=true", "bonus.capacity=4096", f"collector={collector}"]
    run(tmp_path, *keys)
    agent = load_agent(tmp_path)
    first = agent.env.rollout(1, agent.policy)["next", "intrinsic_reward_raw"]
    assert first.min() < 0.5  # An empty table would give 1, or 1/2 to the last of four envs.
    evaluate(agent.env, agent.policy, 2, record=False)
    assert agent.networks.bonus.lasting["counts"][0, 0].sum() == 400


@pytest.mark.slow
@pytest.mark.parametrize("recipe", OFF_POLICY)
def test_ngus_mean_distance_moves(tmp_path, recipe):
    run(tmp_path, "env=gym", "bonus=ngu", recipe=recipe)
    assert torch.all(weights(tmp_path)["bonus.distance_moments.count"] > 0)
