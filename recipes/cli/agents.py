"""A run's agent, rebuilt from its config and weights."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from trl_explore.recipes.cli.arguments import parsed, tidy
from trl_explore.recipes.cli.catalog import recipe_module
from trl_explore.recipes.cli.mistakes import explained
from trl_explore.recipes.cli.typed_config import check_is_whole, from_values, literal
from trl_explore.recipes.configs.shared.classes import forbid_imports_from
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.runs import Agent, SettingError
from trl_explore.runs.files import as_path
from trl_explore.runs.folder import read_config
from trl_explore.runs.resources import choose_device
from trl_explore.runs.weights import load_weights, read_weights


def load_agent(run: str | Path, *overrides: str, device: str = "cpu", best: bool = False) -> Agent:
    """Return the agent of a run folder, wherever it was trained.

    It needs only ``config.yaml`` and ``weights.pt``, and reads nothing but text and tensors. An
    unfinished run gives the networks of its newest checkpoint.

    Args:
        run: the run folder.
        *overrides: other ``env.*`` or ``eval.*`` settings, such as ``"eval.epsilon=0"``.
        device: ``"cpu"``, ``"cuda"``, ``"cuda:N"`` or ``"auto"``.
        best: take the weights that scored best under ``eval.every``, and not the final ones.
    """
    recipe, config = saved_config(run, overrides)
    weights = read_weights(as_path(run), best=best)
    with torch.no_grad():
        chosen = choose_device(device, slower_on_a_gpu=config.SLOWER_ON_A_GPU)
        agent = recipe_module(recipe).make_agent(config, chosen)
    # A stored count may lack the statistics of its view, which no policy reads.
    own = agent.networks.state_dict()
    weights = {key: x for key, x in own.items() if re.match(r"bonus\w*\.view\.", key)} | weights
    # A count has no weights.
    names = [name for name, network in agent.networks.items() if network.state_dict()]
    load_weights(agent.networks, weights, names)
    agent.networks.eval()
    return agent


def saved_config(run: str | Path, overrides: Sequence[str] = ()) -> tuple[str, RunConfig]:
    """Return the name of a run's recipe, and its typed config."""
    recipe, values = read_config(as_path(run))
    forbid_imports_from(as_path(run))
    schema = recipe_module(recipe).Config
    check_is_whole(schema, values, as_path(run))
    with explained(schema):
        changed = OmegaConf.create(literal(values))
        for key, value in (given := parsed(tidy(overrides, schema))).items():
            if key == "env.max_steps":
                raise SettingError("env.max_steps is the limit in training: use eval.max_steps.")
            if not key.startswith(("env.", "eval.")):
                raise SettingError(
                    f"{key} cannot apply to a trained agent: only env.* and eval.* can."
                )
            OmegaConf.update(changed, key, value)
        resolved: Any = OmegaConf.to_container(changed, resolve=True)
        config = from_values(schema, resolved)
    if "env.id" in given:
        config.env.follow_its_name(given)
    config.env.check_together()
    return recipe, config
