"""A Gymnasium or TorchRL env, from the keys of ``env=``."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

import gymnasium
import torch
from torchrl.envs import EnvBase, Transform

from trl_explore.envs import GraphSimulators, GymSimulators, TorchRLSimulators, UserEnv
from trl_explore.envs.user.simulators import Simulators
from trl_explore.recipes.configs.shared.bonus import BonusConfig
from trl_explore.recipes.configs.shared.classes import (
    allow_imports_from_here,
    find_class,
    import_named,
    in_one_line,
)
from trl_explore.recipes.configs.shared.envs import GymConfig, OwnEnvConfig, entry_names
from trl_explore.recipes.parts.setup import seed_everything
from trl_explore.runs import SettingError, say
from trl_explore.runs.states import randomness_set_aside

LONGEST_EPISODE = 27_000  # Half an hour of Atari.
_TRIAL_STEPS = 16


def keys_for(env: Any) -> OwnEnvConfig | None:
    """Return the keys of an env that enters as a user's does, or None for any other."""
    if isinstance(env, OwnEnvConfig):
        return env
    if env.name == "mujoco":
        return GymConfig(id=f"trl_explore.envs.adapters.mujoco:Timed{env.id}-v0")
    return GymConfig(id=env.id) if env.name == "minigrid" and ":" in env.id else None


def make_own_env(
    keys: OwnEnvConfig,
    device: torch.device,
    num_envs: int,
    max_steps: int | None,
    *,
    for_eval: bool,
    **options: Any,
) -> UserEnv:
    """``options`` are those of ``UserEnv`` that the recipe decides."""
    allow_imports_from_here()
    is_flat = getattr(keys, "flatten", False)
    fallback = (None if is_flat else keys.max_steps) or LONGEST_EPISODE if for_eval else None
    simulators = _simulators(keys, num_envs, max_steps, fallback)
    if for_eval and keys.learning_wrappers and "observations" in simulators.normalizers:
        say(
            "This run has env.learning_wrappers=true, so NormalizeObservation starts afresh here, "
            "and the agent sees other values than in training. Train with it set to false."
        )
    options = {"rescale_actions": keys.rescale_actions} | options
    options["join"] = options.get("join", False) and not is_flat
    try:
        read_as = "array" if is_flat else keys.read_as
        return UserEnv(simulators, read_as=read_as, device=device, **options)
    except BaseException:
        simulators.close()
        raise


def _simulators(
    keys: OwnEnvConfig, count: int, limit: int | None, fallback: int | None
) -> Simulators:
    shared: dict[str, Any] = {"kwargs": keys.kwargs, "action_mask": keys.action_mask}
    shared["observation_keys"] = entry_names("env.observation_keys", keys.observation_keys)
    if not isinstance(keys, GymConfig):
        kind, transforms = find_class("env.id", keys.id, EnvBase), _wrappers(keys, Transform)
        with in_one_line(keys.as_typed):
            return (GraphSimulators if getattr(keys, "in_graph", False) else TorchRLSimulators)(
                kind,
                count,
                transforms=transforms,
                max_steps=limit,
                fallback_max_steps=fallback,
                **shared,
            )
    shared |= {"wrappers": _wrappers(keys, gymnasium.Wrapper), "flatten": keys.flatten}
    module, colon, _ = keys.id.partition(":")
    if colon and all(map(str.isidentifier, module.split("."))):
        with suppress(ModuleNotFoundError):  # Gymnasium tells of that.
            import_named(module)
    try:
        return GymSimulators(
            keys.id,
            count,
            max_steps=limit,
            fallback_max_steps=fallback,
            asynchronous=keys.asynchronous,
            freeze_normalizers=not keys.learning_wrappers,
            **shared,
        )
    except (TypeError, AssertionError, LookupError) as error:
        if not keys.kwargs:
            raise
        reason = str(error).partition(" was raised from")[0]
        raise SettingError(
            f"env.kwargs={keys.kwargs} gives {type(error).__name__}: {reason}"
        ) from error


def _wrappers(keys: OwnEnvConfig, base: type) -> list[Callable]:
    return [
        functools.partial(_wrap, name, find_class("env.wrappers", name, base), arguments)
        for name, arguments in keys.wrapper_arguments()
    ]


def _wrap(name: str, kind: type, arguments: dict[str, Any], *env: Any) -> Any:
    if env:  # YAML has no tuples, and Gymnasium's wrappers insist on them.
        arguments = {key: tuple(x) if isinstance(x, list) else x for key, x in arguments.items()}
    with in_one_line(f"env.wrappers: {name}"):
        return kind(*env, **arguments)


def taken_over(keys: OwnEnvConfig, env: UserEnv) -> Sequence[str]:
    """Return what the agent normalises in place of one of Gymnasium's wrappers."""
    return () if keys.learning_wrappers else env.simulators.normalizers


def check_wrappers(keys: OwnEnvConfig, env: UserEnv) -> None:
    """Refuse wrappers whose statistics could not follow the agent into evaluation."""
    if "rewards" in taken_over(keys, env) and not keys.normalize_rewards:
        env.close()
        raise SettingError(
            "The agent does the work of NormalizeReward, so that scores stay the task's own: set "
            "env.normalize_rewards=true, or take that wrapper out."
        )
    if keys.learning_wrappers or not keys.wrappers:
        return
    bare = dataclasses.replace(keys, wrappers=None)
    count = 1 if isinstance(keys, GymConfig) else env.num_envs
    # The last two rule out noise that no seed fixes, and a memory in the env itself.
    if _differs(keys, count, 2) and not (_differs(keys, count, 1) or _differs(bare, count, 2)):
        env.close()
        names = " or ".join(name for name, _ in keys.wrapper_arguments())
        raise SettingError(
            f"In env.wrappers, {names} learns from earlier episodes, so evaluation, act and an "
            "export would see other observations than training did. Give it fixed statistics, or "
            "take it out: env.normalize_observations=true standardises with statistics that are "
            "saved with the weights."
        )


def _differs(keys: OwnEnvConfig, count: int, seed: int) -> bool:
    """Whether an episode begins differently after play from seed 1, and from ``seed``."""
    keys = dataclasses.replace(keys, asynchronous=False) if isinstance(keys, GymConfig) else keys

    def play(seed: int, steps: int) -> tuple[int, Any]:
        with closing(UserEnv(_simulators(keys, count, None, None))) as spare:
            rollouts = []
            for own, length in ((seed, steps), (0, 2)):
                seed_everything(own)
                spare.set_seed(own)
                rollouts.append(spare.rollout(length))
        return rollouts[0].shape[-1], rollouts[1].select("observation", ("next", "observation"))

    # An env that fails here does so in the run too, which says where.
    with randomness_set_aside(), suppress(Exception):
        (steps, first), (other_steps, second) = play(1, _TRIAL_STEPS), play(seed, _TRIAL_STEPS)
        if steps != other_steps:  # A wrapper's own generator must have moved equally far.
            first, second = (play(own, min(steps, other_steps))[1] for own in (1, seed))
        return not (first[:, 0] == second[:, 0]).all()
    return False


def announce(keys: OwnEnvConfig, env: UserEnv, *, is_standardized: bool) -> None:
    """Say how each entry is read, and whether an episode may never end."""
    say(f"Reading {keys.id}{', with vectors standardised' if is_standardized else ''}:")
    for line in env.describe():
        say(f"  {line}")
    for kind in taken_over(keys, env):
        say(f"The wrapper that normalises {kind} is frozen, and the agent does that in its place.")
    if not env.simulators.has_time_limit:
        say(
            f"{keys.id} declares no time limit, so an episode lasts until the env ends it, and in "
            f"evaluation up to {LONGEST_EPISODE:,} steps. To set one, use env.max_steps."
        )


def announce_bonus(keys: BonusConfig | None) -> None:
    """The default for a user's env differs between the recipes, so say which is in use."""
    if keys is not None and keys.name == "none":
        say("There is no exploration bonus. To add one, set bonus=rnd, for example.")
    elif keys is not None:
        say(f"The exploration bonus is {keys.name}, with bonus.scale={keys.scale:g}.")
