"""Hydra's and OmegaConf's refusals, each as one sentence."""

import dataclasses
import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from trl_explore.recipes.configs.shared.bonus import BonusChoices
from trl_explore.recipes.configs.shared.run import RunConfig
from trl_explore.runs import SettingError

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
        group, _, choice = error.missing_cfg_file.partition("/")
        if group in schema.GROUPS:
            return unknown_choice(group, choice, schema.GROUPS[group])
        if "submitit" in choice:
            return SettingError(
                "This launcher needs the slurm extra: run `pip install hydra-submitit-launcher`."
            )
        if choice == "sweeper/optuna":
            return SettingError(
                "This sweeper needs the optuna extra: run `pip install hydra-optuna-sweeper`."
            )
        return SettingError(
            f"There is no config {error.missing_cfg_file!r}: give its folder with --config-dir, "
            "and its name within that folder."
        )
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
    return SettingError(f"{key or str(error).splitlines()[0]}: {reason}")


def _unknown_key(key: str, schema: type[RunConfig]) -> SettingError:
    known = list(_keys(schema()))
    for group, options in schema.GROUPS.items():
        having = [name for name, node in options.items() if key in _keys(node, f"{group}.")]
        if key == "env.id" and "gym" in having:
            return SettingError(
                f"{key} is a key of env={' or '.join(having)}: for a Gymnasium env, add env=gym."
            )
        if having:
            return SettingError(f"{key} is a key of {group}={' or '.join(having)}: choose that.")
        known += [name for node in options.values() for name in _keys(node, f"{group}.")]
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


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for field in dataclasses.fields(node):
        yield prefix + field.name
        if dataclasses.is_dataclass(value := getattr(node, field.name)):
            yield from _keys(value, f"{prefix}{field.name}.")
