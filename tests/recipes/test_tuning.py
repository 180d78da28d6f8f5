"""Tuned values: plain YAML files, laid out alike."""

from pathlib import Path

import pytest

from trl_explore.recipes.cli.catalog import RECIPES, recipe_module
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.configs.shared.conditions import value_at

CONFIGS = Path(__file__).parents[2] / "recipes" / "configs"


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipes_folder_has_its_schema_and_a_file_for_each_env_and_preset(recipe):
    schema = recipe_module(recipe).Config
    assert schema.__module__.endswith(f"configs.{recipe}.schema")
    files = {str(x.relative_to(CONFIGS / recipe)) for x in (CONFIGS / recipe).rglob("*.yaml")}
    assert files == {f"{x}/{y}.yaml" for x in ("env", "preset") for y in schema.GROUPS[x]}


@pytest.mark.parametrize(
    ("recipe", "keys", "key", "value"),
    [
        ("ppo_bonus", "", "bonus", "features"),
        ("ppo_bonus", "", "bonus.scale", 0.02),
        ("ppo_bonus", "env=social", "bonus", "count"),
        ("ppo_bonus", "preset=paper", "bonus", "count"),
        ("ppo_bonus", "preset=paper bonus=rnd", "bonus", "rnd"),
        ("ppo_bonus", "bonus.counted=view", "bonus", "count"),
        ("ppo_bonus", "bonus.capacity=100", "bonus", "features"),
        ("ppo_bonus", "bonus=noveld bonus.lifelong=true", "bonus", "noveld"),
        ("ppo_bonus", "bonus=icm", "bonus.normalizer", "mean_std"),
        ("ppo_bonus", "bonus=icm preset=paper", "bonus.normalizer", "none"),
        ("ppo_bonus", "bonus.scale=3", "bonus.scale", 3),
        ("ppo_bonus", "env.id=MiniGrid-Empty-5x5-v0", "total_frames", 5_000_000),
        ("r2d2_curiosity", "", "replay.unroll", 32),
        ("r2d2_curiosity", "env.size=5", "replay.unroll", 48),
        ("r2d2_curiosity", "env.size=5 preset=smoke", "learner.gamma", 0.99),
        ("r2d2_curiosity", "encoder=wmse", "bonus.prediction", "real"),
        ("dqn", "preset=paper", "env", "atari"),
        ("dqn", "preset=paper env=gym", "env", "gym"),
        ("latent_ode", "env=gym env.id=Other-v0 total_frames=7000", "imagine.frames", 7000),
        ("latent_ode", "", "imagine.schedule", "during"),
        ("latent_ode", "", "total_frames", 15_000),
        ("latent_ode", "preset=paper", "imagine.schedule", "after"),
        ("latent_ode", "env=gym data.load=runs/first", "imagine.schedule", "during"),
        ("latent_ode", "imagine.schedule=after", "imagine.frames", 60_000),
        # Where no condition holds, a section's or a choice's own default does.
        ("latent_ode", "imagine.frames=0", "fit.length", 50),
        ("r2d2_curiosity", "", "replay.warmup_frames", 10_000),
        ("r2d2_curiosity", "encoder=cpc", "encoder.size", 32),
        ("r2d2_curiosity", "encoder=cpc env.pixels=true", "encoder.size", 4),
        ("r2d2_curiosity", "bonus=examples.rebuild:Rebuild env.pixels=true", "bonus.lr", 5e-3),
    ],
)
def test_later_and_more_particular_values_win(recipe, keys, key, value):
    assert value_at(load_config(recipe, keys.split()), key) == value
