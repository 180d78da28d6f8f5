"""What each recipe in the catalog promises."""

import json

import pytest
import torch

from tests.recipes.driving import cases_of, killed_at, resume, rows, run, same_weights, weights
from trl_explore.recipes import load_agent
from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.cli.scripts import recipe_named
from trl_explore.recipes.common.settings import groups_of, walk

OFTEN = ("checkpoint_every=48", "report_every=80")
PIXELS = "env=gym env.id=tests.toy_envs:Pixels-v0"
DRIFT = "env=gym env.id=tests.toy_envs:Drift-v0"
# Envs whose simulators can be saved, for the recipes that do not take the usual three.
ENVS = {"curl_dqn": ["env=catch", PIXELS], "multitask_dqn": ["env=gym", PIXELS]}
ENVS |= {"latent_ode": ["env=windy model=none"], "latent_ode_mpc": [DRIFT]}
ENVS["sac_bonus"] = ["env=gym", f"{DRIFT} bonus=lwm bonus.plus={{count:1}} bonus.decay_frames=300"]
ENVS["ppo_bonus"] = ["env=labyrinth", "env=gym", PIXELS, "env.max_steps=20 env.noise=0.1 bonus=etd"]
ENVS["curious_dreamer"] = ["env=changing env.change_at=96 behaviour=plan2explore"]


@pytest.mark.parametrize(
    ("recipe", "env"),
    cases_of({x: ENVS.get(x, ["env=labyrinth", "env=gym", PIXELS]) for x in RECIPES}),
)
def test_a_run_killed_again_and_again_ends_bit_identical(tmp_path, recipe, env, capsys):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    expected = run(whole, *env.split(), "report_every=80", recipe=recipe)
    # Before any checkpoint, in the warm-up, while learning, after replay wraps, and at the end.
    with killed_at(1):
        run(broken, *env.split(), *OFTEN, recipe=recipe)
    for share in (0.2, 0.45, 0.85, 1.0):
        with killed_at(share * expected["frames"]):
            resume(broken, recipe=recipe)
    summary = resume(broken, recipe=recipe)

    assert same_weights(whole, broken) and rows(whole) == rows(broken)
    for key in ("frames", "updates", "eval_return_mean"):
        assert summary[key] == expected[key]
    assert "restart" not in capsys.readouterr().err


@pytest.mark.parametrize("recipe", RECIPES)
def test_its_agent_loads_is_scored_starts_another_run_and_is_reported(
    tmp_path, trained, recipe, cli
):
    first, second = trained(recipe), tmp_path / "second"
    saved, agent = weights(first), load_agent(first)
    assert all(value.equal(saved[name]) for name, value in agent.networks.state_dict().items())
    assert "action" in agent.env.rollout(3, agent.policy)

    status, said = cli("evaluate", first, "--episodes", 3, "--json")
    assert status == 0 and len(json.loads(said)["returns"]) == 3

    with killed_at(1):
        run(second, f"init_from={first}", "seed=1", "checkpoint_every=1", recipe=recipe)
    started = dict(load_agent(second).networks.named_parameters())
    assert all(torch.allclose(value, saved[name], atol=0.02) for name, value in started.items())

    assert cli("report", first, second)[0] == 0
    assert "unfinished" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.slow_except(recipe="r2d2_curiosity")
def test_help_explains_every_key(recipe, cli, tmp_path):
    for env in groups_of(recipe_named(recipe).config)["env"]:
        status, said = cli(recipe, "--help", f"env={env}")
        assert status == 0
        config = load_config(recipe, [f"env={env}"])
        others = config.bonus.unused_keys() if hasattr(config, "bonus") else ()
        for key, _, rules in walk(config):
            assert (f" {key}=" in said and rules["meaning"] in said) != (key in others)
    assert not list(tmp_path.iterdir())
