"""A recipe's typed config: handing it to Hydra, and filling it with values."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from trl_explore.recipes.cli.mistakes import explained, unknown_choice
from trl_explore.recipes.cli.tuning import register_tuned
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.configs.shared.settings import check
from trl_explore.runs import SettingError


def register(name: str, schema: type[RunConfig]) -> None:
    """Done on launch and not on import, since Hydra's store is shared with a user's own app."""
    ConfigStore.instance().store(name=f"{name}_schema", node=schema)
    for group, options in schema.GROUPS.items():
        for option in options:
            offer(schema, group, option)
    register_tuned(name, schema)


def offer(schema: type[RunConfig], group: str, choice: str) -> None:
    """Let Hydra find a choice. A ``module:Class`` must be offered before it is chosen."""
    if choice not in schema.GROUPS[group]:
        raise unknown_choice(group, choice, schema.GROUPS[group])
    ConfigStore.instance().store(choice, schema.GROUPS[group][choice], group=group)


def from_values(schema: type[RunConfig], values: Mapping[str, Any]) -> RunConfig:
    """Return a typed config whose values are in range. A key that is absent takes its default.

    A run saved by an earlier release lacks the later keys, so each default must keep the behaviour
    from before its key was added. Tuned values belong in the YAML files.
    """
    typed = OmegaConf.structured(schema)
    for group, options in schema.GROUPS.items():
        chosen = values.get(group)
        if chosen is None and "name" in typed.get(group, ()):  # A group that came later.
            continue
        if not isinstance(chosen, Mapping) or "name" not in chosen:
            raise SettingError(
                f"The config has no {group}.name: begin its defaults with the recipe."
            )
        if chosen["name"] not in options:
            raise unknown_choice(group, chosen["name"], options)
        typed[group] = options[chosen["name"]]
    with explained(schema):
        config: Any = OmegaConf.to_object(OmegaConf.merge(typed, literal(values)))
    check(config)
    return config


def check_is_whole(schema: type[RunConfig], values: Mapping[str, Any], folder: Path) -> None:
    """The first release's configs have no mark at their end, so look for their last section."""
    if (section := fields(schema)[-1].name) not in values:
        raise SettingError(f"{folder / 'config.yaml'} was cut short: it has no {section}.")


def literal(value: Any) -> Any:
    """Keep OmegaConf from reading resolved text as an interpolation again."""
    if isinstance(value, Mapping):
        return {key: literal(entry) for key, entry in value.items()}
    return value.replace("${", "\\${") if isinstance(value, str) else value
