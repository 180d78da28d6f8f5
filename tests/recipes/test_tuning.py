"""Tuned values: plain YAML files, laid out alike."""

from pathlib import Path

import pytest

from trl_explore.recipes.cli import composing
from trl_explore.recipes.cli.catalog import RECIPES
from trl_explore.recipes.cli.launch import load_config
from trl_explore.recipes.cli.messages import keys_in
from trl_explore.recipes.cli.scripts import recipe_named
from trl_explore.recipes.common.settings import groups_of, value_at

CONFIGS = Path(__file__).parents[2] / "recipes" / "configs"


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_tuned_file_is_of_a_choice_and_sets_only_keys_that_exist(recipe):
    script = recipe_named(recipe)
    groups = groups_of(script.config)
    known = set(keys_in(script.config()))
    known |= {key for x, own in groups.items() for y in own.values() for key in keys_in(y, f"{x}.")}
    files = {(x.parent.name, x.stem) for x in (CONFIGS / recipe).glob("*/*.yaml")}
    choices = {(group, name) for group in ("env", "preset") for name in groups[group]}
    borrowed = {("env", name) for name, keys in groups["env"].items() if keys.TUNED_LIKE}
    assert files | borrowed | {("preset", "default")} == choices
    for group, name in files:
        blocks = composing._blocks(script, f"{recipe}/{group}/{name}")
        assert {key for _, values in blocks for key in values} <= known, name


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
