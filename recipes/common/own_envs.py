"""The keys of ``env=`` for a Gymnasium or TorchRL env, and reading that env."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import gymnasium
import torch
from omegaconf import MISSING
from torchrl.envs import EnvBase, Transform

from trl_explore import envs
from trl_explore.envs import GraphSimulators, TorchRLSimulators, UserEnv
from trl_explore.envs.adapters.gym_simulators import GymSimulators
from trl_explore.envs.minigrid.env import BACKENDS
from trl_explore.envs.user.simulators import Simulators
from trl_explore.recipes.common.classes import (
    allow_imports_from_here,
    find_class,
    import_named,
    in_one_line,
)
from trl_explore.recipes.common.envs import EnvConfig, Role
from trl_explore.recipes.common.settings import (
    as_setting_error,
    check_are_arguments,
    names_in,
    setting,
)
from trl_explore.recipes.common.units import ask_for_standardizing
from trl_explore.runs import SettingError, say
from trl_explore.runs.states import randomness_set_aside, seed_everything

LONGEST_EPISODE = 27_000  # Half an hour of Atari.
_TRIAL_STEPS = 16


@dataclass
class OwnEnvConfig(EnvConfig):
    """What a user's env has."""

    IS_SERIAL = True

    id: str = MISSING
    kwargs: Any = setting(
        None, "the env's constructor arguments, such as {is_slippery:false}", main=True
    )
    wrappers: Any = setting(
        None, "wrappers, innermost first, as [module:Class,{module:Other:{size:4}}]", main=True
    )
    learning_wrappers: bool = setting(
        False, "let wrappers learn statistics that the agent's weights do not keep"
    )
    observation_keys: Any = setting(None, "entries to read, such as [sensors.camera]; null: all")
    read_as: Any = setting(None, "override how entries are read, as in {board:image,scan:vector}")
    exact_integers: bool = setting(True, "keep integers beyond 2^24 as int64; false: as float32")
    action_mask: str | None = setting(
        "action_mask", "entry or info key of the legal actions; null: ignore"
    )
    normalize_observations: bool = setting(True, "standardise vectors with running statistics")
    normalize_rewards: bool = setting(True, "scale the rewards that the learner sees")
    rescale_actions: bool = setting(True, "act in [-1, 1], mapped to the env's bounds")

    def check_together(self) -> None:
        super().check_together()
        check_are_arguments("env.kwargs", self.kwargs)
        names_in("env.observation_keys", self.observation_keys)
        self.wrapper_arguments()
        if not isinstance(self.read_as, dict | None):
            raise SettingError(f"env.read_as={self.read_as} is not allowed: write {{board:image}}.")

    def wrapper_arguments(self) -> list[tuple[str, dict[str, Any]]]:
        """Return each wrapper's ``module:Class``, with its arguments."""
        given, found = self.wrappers, []
        for entry in given if isinstance(given, list) else [] if given is None else [given]:
            for name, arguments in entry.items() if isinstance(entry, dict) else [(entry, None)]:
                check_are_arguments(f"env.wrappers: {name}", arguments)
                found.append((str(name), arguments or {}))
        return found

    def build(self, run: Any, device: torch.device, role: Role, **options: Any) -> EnvBase:
        """It gives the length of its steps if it is ``timed``, or if a bonus reads that."""
        bonus = getattr(run, "bonus", None)
        reads_elapsed = bonus is not None and any(x.reads_elapsed for x in bonus.kinds.values())
        options["timed"] = options.get("timed", False) or reads_elapsed
        with as_setting_error(run.env.as_typed):
            copies, limit = run.env.copies_and_limit(run, role)
            env = _read(self, device, copies, limit, for_eval=role == "evaluation", **options)
        env.role = role
        if role == "learner" and not run.resume:
            _check_wrappers(self, env)
        is_asked = self.normalize_observations or "observations" in _taken_over(self, env)
        if is_standardized := is_asked and "env.normalize_observations" not in run.unused_keys():
            ask_for_standardizing(env)
        if role == "learner" and self is run.env:
            _announce(self, env, is_standardized=is_standardized)
            if bonus is not None:
                say(bonus.announcement)
        return env


@dataclass
class GymConfig(OwnEnvConfig):
    name: str = "gym"
    id: str = setting("CartPole-v1", "a Gymnasium id, or module:Name-v0 for your own", main=True)
    asynchronous: bool = setting(
        False, "step each copy in its own process: for slow envs", resumable=True
    )
    flatten: bool = setting(False, "read any observation as one array, in its own dtype")

    def check_together(self) -> None:
        super().check_together()
        if self.flatten and (self.observation_keys or self.read_as):
            raise SettingError("env.observation_keys and env.read_as need env.flatten=false.")


@dataclass
class TorchRLConfig(OwnEnvConfig):
    name: str = "torchrl"
    id: str = setting("torchrl.envs:PendulumEnv", "any EnvBase, as module:Class", main=True)
    in_graph: bool = setting(False, "step a batched env inside the policy's compiled graph")


@dataclass
class MiniGridConfig(EnvConfig):
    KIND = envs.MiniGrid

    name: str = "minigrid"
    id: str = setting(
        "MiniGrid-DoorKey-8x8-v0", "a registered task, or module:Name-v0 for your own", main=True
    )
    backend: str = setting(
        "auto", "what steps the envs; auto: torch, or else the minigrid package", choices=BACKENDS
    )
    noise: float = setting(0.0, "standard deviation of noise on the view's codes", low=0)
    stagger: bool = setting(
        False, "cut the first episodes short, so that envs reset at different times"
    )

    def check_together(self) -> None:
        super().check_together()
        if ":" in self.id and self.noise:
            raise SettingError(
                f"env.noise takes a registered task. Add noise to {self.id} with env=gym and "
                "env.wrappers."
            )

    def build(self, run: Any, device: torch.device, role: Role, **options: Any) -> EnvBase:
        if ":" in self.id:
            return _as_it_is(self.id).build(run, device, role, **options)
        return super().build(run, device, role)

    def adjusted(self, arguments: dict[str, Any], run: Any, role: Role) -> dict[str, Any]:
        return arguments | {"stagger": False} if role == "evaluation" else arguments


@dataclass
class MuJoCoConfig(EnvConfig):
    IS_SERIAL = True

    name: str = "mujoco"
    id: str = setting("Hopper", "the task: HalfCheetah, Swimmer or Hopper", main=True)

    def check_together(self) -> None:
        super().check_together()
        if self.id not in (tasks := ("HalfCheetah", "Swimmer", "Hopper")):
            raise SettingError(
                f"env.id={self.id} is not allowed: it must be one of {', '.join(tasks)}."
            )

    def build(self, run: Any, device: torch.device, role: Role, **options: Any) -> EnvBase:
        task = f"trl_explore.envs.adapters.mujoco:Timed{self.id}-v0"
        return _as_it_is(task).build(run, device, role, **options)


def _as_it_is(task: str) -> GymConfig:
    """Return the keys that read one of Gymnasium's envs in its own layout and units."""
    unscaled: Any = dict.fromkeys(["normalize_observations", "rescale_actions"], False)
    return GymConfig(id=task, flatten=True, action_mask=None, learning_wrappers=True, **unscaled)


def _read(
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
    options["exact_integers"] = keys.exact_integers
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
    shared["observation_keys"] = names_in("env.observation_keys", keys.observation_keys)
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


def _taken_over(keys: OwnEnvConfig, env: UserEnv) -> Sequence[str]:
    """Return what the agent normalises in place of one of Gymnasium's wrappers."""
    return () if keys.learning_wrappers else env.simulators.normalizers


def _check_wrappers(keys: OwnEnvConfig, env: UserEnv) -> None:
    """Refuse wrappers whose statistics could not follow the agent into evaluation."""
    if "rewards" in _taken_over(keys, env) and not keys.normalize_rewards:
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


def _announce(keys: OwnEnvConfig, env: UserEnv, *, is_standardized: bool) -> None:
    """Say how each entry is read, and whether an episode may never end."""
    say(f"Reading {keys.id}{', with vectors standardised' if is_standardized else ''}:")
    for line in env.describe():
        say(f"  {line}")
    for kind in _taken_over(keys, env):
        say(f"The wrapper that normalises {kind} is frozen, and the agent does that in its place.")
    if not env.simulators.has_time_limit:
        say(
            f"{keys.id} declares no time limit, so an episode lasts until the env ends it, and in "
            f"evaluation up to {LONGEST_EPISODE:,} steps. To set one, use env.max_steps."
        )
