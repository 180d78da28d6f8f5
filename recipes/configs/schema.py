"""A recipe's typed config: handing it to Hydra, filling it with values, and explaining it."""

import json
from collections.abc import Mapping
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from trl_explore.recipes.configs.mistakes import explained, unknown_choice
from trl_explore.recipes.configs.settings import check, walk
from trl_explore.runs import SettingError

_HELP = """{name}: {purpose}

  trl-explore {name} [key=value ...]
  trl-explore {name} resume=RUN [total_frames=N]
  trl-explore {name} --config-dir FOLDER --config-name FILE   keys from your own YAML file
  trl-explore {name} --multirun seed=0,1,2                    each combination, in parallel

Choices, which also set the keys and values below. Add one to --help to see its own.
{groups}

Keys. Those marked * may change when a run is resumed.
{keys}"""


def register(name: str, schema: Any) -> None:
    """Done on launch and not on import, since Hydra's store is shared with a user's own app."""
    store = ConfigStore.instance()
    store.store(name=f"{name}_schema", node=schema)
    for group, options in schema.GROUPS.items():
        for option, node in options.items():
            store.store(group=group, name=option, node=node)
    # ${if_above:x,limit,a,b} is a if x > limit, and b otherwise.
    OmegaConf.register_new_resolver(
        "if_above", lambda value, limit, a, b: a if value > limit else b, replace=True
    )
    # ${by:x,{a:1,b:2},3} is 1 if x is a, 2 if it is b, and 3 otherwise.
    OmegaConf.register_new_resolver(
        "by", lambda key, table, other: table.get(key, other), replace=True
    )


def from_values(schema: Any, values: Mapping[str, Any]) -> Any:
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
        config = OmegaConf.to_object(OmegaConf.merge(typed, literal(values)))
    check(config)
    return config


def literal(value: Any) -> Any:
    """Keep OmegaConf from reading resolved text as an interpolation again."""
    if isinstance(value, Mapping):
        return {key: literal(entry) for key, entry in value.items()}
    return value.replace("${", "\\${") if isinstance(value, str) else value


def describe(name: str, purpose: str, config: Any) -> str:
    """Return the text of ``--help``."""
    groups = [
        f"  {f'{group}={getattr(config, group).name}':34}  {', '.join(options)}"
        for group, options in config.GROUPS.items()
    ]
    keys = []
    for key, holder, field in walk(config):
        value, rules = getattr(holder, field.name), field.metadata
        shown = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        choices = f" ({', '.join(rules['choices'])})" if rules["choices"] else ""
        mark = "*" if rules["resumable"] else " "
        keys.append(f"{mark} {f'{key}={shown}':34}  {rules['meaning']}{choices}")
    return _HELP.format(name=name, purpose=purpose, groups="\n".join(groups), keys="\n".join(keys))
