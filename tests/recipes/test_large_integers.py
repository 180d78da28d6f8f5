"""An env whose integers float32 would merge, in each kind of recipe."""

import pytest
import torch

from tests.recipes.driving import rows, run
from tests.recipes.saved import SAVED
from trl_explore.envs import GymSimulators, UserEnv
from trl_explore.recipes import load_agent
from trl_explore.runs.folder import read_config

SERIALS = ("env=gym", "env.id=tests.own_envs:Serials-v0")
RECIPES = ["ppo_bonus", "dqn", "curious_dreamer", "sac_bonus"]


def settings_for(recipe):
    more = {"curious_dreamer": [], "sac_bonus": ["env.kwargs.continuous=true", "bonus=count"]}
    return [*SERIALS, *more.get(recipe, ["bonus=count"])]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow_except(recipe="ppo_bonus")
def test_a_count_tells_them_apart_and_the_networks_take_them(tmp_path, recipe):
    run(tmp_path, *settings_for(recipe), recipe=recipe)
    agent = load_agent(tmp_path)
    assert agent.env.rollout(3, agent.policy)["observation"].dtype == torch.int64
    if recipe != "curious_dreamer":  # No observation comes twice in an episode.
        assert {float(row["bonus_raw"]) for row in rows(tmp_path) if row["bonus_raw"]} == {1}


def test_a_stored_run_still_reads_them_as_floats_which_is_what_its_replay_holds():
    assert not read_config(SAVED / "dqn_format_2")[1]["env"]["exact_integers"]
    env = UserEnv(GymSimulators("tests.own_envs:Serials-v0"), exact_integers=False)
    assert env.reset()["observation"].dtype == torch.float32
