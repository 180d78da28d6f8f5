"""The text of ``--help``."""

import inspect
import json
from collections.abc import Iterator
from typing import Any

from trl_explore.recipes.cli.mistakes import listed
from trl_explore.recipes.configs.shared.bonus import BonusConfig, keys_of, own_arguments
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.recipes.configs.shared.settings import walk
from trl_explore.transforms import Option

_HELP = """{name}: {purpose}

  trl-explore {name} [key=value ...]
  trl-explore {name} resume=RUN [total_frames=N]
  trl-explore {name} --config-dir FOLDER --config-name FILE   keys from your own YAML file
  trl-explore {name} --multirun seed=0,1,2                    each combination, in parallel

Choices, which also set the keys and values below. Add one to --help to see its own.
{groups}

Keys. Those marked * may change when a run is resumed.
{keys}"""


def describe(name: str, purpose: str, config: RunConfig) -> str:
    groups = [
        f"  {f'{group}={getattr(config, group).name}':34}  {listed(options)}"
        for group, options in config.GROUPS.items()
    ]
    keys, bonus = [], getattr(config, "bonus", None)
    hidden = () if bonus is None else bonus.unused_keys()
    for key, holder, field in walk(config):
        rules = field.metadata
        if key not in hidden:
            value = getattr(holder, field.name)
            keys.append(_line(key, value, rules["meaning"], rules["choices"], rules["resumable"]))
        if key == "bonus.kwargs":
            keys += _other_arguments(holder)
    return _HELP.format(name=name, purpose=purpose, groups="\n".join(groups), keys="\n".join(keys))


def _other_arguments(bonus: BonusConfig) -> Iterator[str]:
    """Describe the arguments of the chosen bonuses that have no key of their own."""
    for name, kind in bonus.kinds.items():
        options = {x.argument or key: x for key, x in kind.options.items()}
        for argument, default in own_arguments(kind).items():
            if argument not in keys_of(kind).values():
                option = options.get(argument, Option(f"an argument of {name}"))
                value = "?" if default is inspect.Parameter.empty else default
                value = (bonus.kwargs or {}).get(argument, value)
                yield _line(f"bonus.kwargs.{argument}", value, option.meaning, option.choices)


def _line(key: str, value: Any, meaning: str, choices: Any, resumable: bool = False) -> str:
    shown = (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    )
    allowed = f" ({', '.join(choices)})" if choices else ""
    return f"{'*' if resumable else ' '} {f'{key}={shown}':34}  {meaning}{allowed}"
