"""What the command says about a config: ``--help``, and each refusal as one sentence."""

import dataclasses
import difflib
import inspect
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from trl_explore.recipes.cli.scripts import Recipe
from trl_explore.recipes.common import BonusConfig, RunConfig
from trl_explore.recipes.common.bonus_config import BonusChoices, keys_of, own_arguments
from trl_explore.recipes.common.settings import groups_of, walk
from trl_explore.runs import SettingError
from trl_explore.transforms import Option

_HELP = """{name}: {purpose}

  {command} [key=value ...]
  {command} resume=RUN [total_frames=N]
  {command} --config-dir FOLDER --config-name FILE   keys from your own YAML file
  {command} --multirun seed=0,1,2                    each combination, in parallel

Choices, which also set the keys and values below. Add one to --help to see its own.
{groups}

The main keys. Those marked * may change when a run is resumed.
{main}

The other keys.
{others}"""

# What Stable-Baselines3, CleanRL and the papers call our keys.
_OTHER_NAMES = {
    other: own.split()
    for own, others in {
        "lr": "learning_rate",
        "gamma": "discount discount_factor",
        "lmbda": "lambda gae_lambda",
        "total_frames": "total_timesteps total_steps timesteps max_frames frames steps",
        "num_envs": "n_envs envs",
        "steps_per_turn": "n_steps num_steps rollout_length",
        "entropy_coeff": "ent_coef entropy_coef entropy",
        "critic_coeff": "vf_coef value_coef",
        "clip_epsilon": "clip_range clip_coef",
        "epochs": "n_epochs update_epochs",
        "minibatches": "num_minibatches",
        "capacity": "buffer_size size",
        "warmup_frames": "learning_starts",
        "frames_per_update": "train_freq train_frequency",
        "target_every": "target_update_interval target_network_frequency",
        "scale": "coef weight",
        "episodes": "n_eval_episodes",
        "every": "eval_freq interval",
        "hidden_sizes hidden_size": "net_arch",
    }.items()
    for other in others.split()
}


def describe(recipe: Recipe, config: RunConfig) -> str:
    """Return the text of ``--help``."""
    groups = [
        f"  {f'{group}={getattr(config, group).name}':34}  {listed(options)}"
        for group, options in groups_of(config).items()
    ]
    main, others, bonus = list[str](), list[str](), getattr(config, "bonus", None)
    hidden = () if bonus is None else bonus.unused_keys()
    for key, value, rules in walk(config):
        if key not in hidden:
            line = _line(key, value, rules["meaning"], rules["choices"], rules["resumable"])
            (main if rules["main"] else others).append(line)
    others += () if bonus is None else _other_arguments(bonus)
    return _HELP.format(
        name=recipe.name,
        purpose=recipe.purpose,
        command=f"trl-explore {recipe.name}" if recipe.is_ours else f"python {recipe.path.name}",
        groups="\n".join(groups),
        main="\n".join(main),
        others="\n".join(others),
    )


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
    if not isinstance(value, str):
        value = json.dumps(value, separators=(",", ":"), default=str)
    allowed = f" ({', '.join(choices)})" if choices else ""
    return f"{'*' if resumable else ' '} {f'{key}={value}':34}  {meaning}{allowed}"


@contextmanager
def explained(schema: type[RunConfig]) -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise _explain(error, schema) from error


def unknown_choice(group: str, choice: str, options: Iterable[str]) -> SettingError:
    return SettingError(f"{group}={choice} is not known: choose from {listed(options)}.")


def listed(options: Iterable[str]) -> str:
    return ", ".join([*options, *["or your own module:Class"] * isinstance(options, BonusChoices)])


def _explain(error: Exception, schema: type[RunConfig]) -> SettingError:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        for plugin, package in (("submitit", "submitit-launcher"), ("optuna", "optuna-sweeper")):
            if plugin in error.missing_cfg_file:
                return SettingError(f"This needs a plugin: run `pip install hydra-{package}`.")
        return SettingError(f"There is no config {error.missing_cfg_file!r} in --config-dir.")
    if isinstance(error, OverrideParseException):
        odd = "quotes around odd values, as in \"key='a,b'\""
        odd = "no quotes in a dictionary, as in {width:3}" if "{" in error.override else odd
        return SettingError(
            f"{error.override.lstrip('+')} cannot be read: write key=value, with {odd}."
        )
    cause = error if isinstance(error, OmegaConfBaseException) else error.__context__
    if not isinstance(cause, OmegaConfBaseException):
        return SettingError(" ".join(str(error).split("\n\n")[0].split()))
    key, reason = cause.full_key, str(cause).splitlines()[0]
    if isinstance(cause, ConfigKeyError | ConfigAttributeError) and key:
        return _unknown_key(str(key), schema)
    if reason.endswith("could not be converted to Integer"):
        return SettingError(f"{key}={cause.value} is not allowed: it must be a whole number.")
    return SettingError(f"{key or str(error).splitlines()[0]}: {reason}")


def _unknown_key(key: str, schema: type[RunConfig]) -> SettingError:
    known = list(keys_in(schema()))
    for group, options in groups_of(schema).items():
        having = [name for name, node in options.items() if key in keys_in(node, f"{group}.")]
        if key == "env.id" and "gym" in having:
            return SettingError(
                f"{key} is a key of env={' or '.join(having)}: for a Gymnasium env, add env=gym."
            )
        if having:
            return SettingError(f"{key} is a key of {group}={' or '.join(having)}: choose that.")
        known += [name for node in options.values() for name in keys_in(node, f"{group}.")]
    close = _nearest(key, known)
    guess = f" Did you mean {' or '.join(dict.fromkeys(close))}?" if close else ""
    if key.startswith("bonus."):
        guess += f" An argument of your own bonus goes in bonus.kwargs.{key[6:]}."
    return SettingError(f"There is no key {key}.{guess} --help lists the keys.")


def _nearest(key: str, known: list[str]) -> list[str]:
    """Return the keys of that name in its own section, or else in others, or one spelt alike."""
    section, _, last = key.rpartition(".")
    spelt = difflib.get_close_matches(last, _OTHER_NAMES, n=1, cutoff=0.85)
    names = [last, *(_OTHER_NAMES[spelt[0]] if spelt else ())]
    named = [x for x in known if x.rpartition(".")[2] in names]
    own = [x for x in named if x.rpartition(".")[0] == section]
    return (
        own
        or difflib.get_close_matches(key, known, n=1, cutoff=0.9)
        or named
        or difflib.get_close_matches(key, known, n=1, cutoff=0.7)
    )


def keys_in(node: Any, prefix: str = "") -> Iterator[str]:
    """Yield the dotted name of each of a config's keys and sections."""
    for field in dataclasses.fields(node):
        yield prefix + field.name
        if dataclasses.is_dataclass(value := getattr(node, field.name)):
            yield from keys_in(value, f"{prefix}{field.name}.")
