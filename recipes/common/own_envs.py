"""The keys of ``env=`` for a Gymnasium or TorchRL env, and reading that env."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import gymnasium
import torch
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import VectorEnv, VectorWrapper
from omegaconf import MISSING
from torchrl.envs import EnvBase, Transform

from trl_explore import envs
from trl_explore.envs import GraphSimulators, TorchRLSimulators, UserEnv
from trl_explore.envs.adapters.gym_packages import register_family
from trl_explore.envs.adapters.gym_simulators import GymSimulators
from trl_explore.envs.adapters.vector_simulators import AUTORESET_MODES, VectorSimulators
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
from trl_explore.recipes.common.wrapper_checks import (
    check_wrappers,
    refuse_vector_normalizers,
    taken_over,
)
from trl_explore.runs import SettingError, say

LONGEST_EPISODE = 27_000  # Half an hour of Atari.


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
    observation_keys: Any = setting(None, "entries to read, such as [camera,stats[0:2]]; null: all")
    read_as: Any = setting(None, "override how entries are read, as in {board:grid,scan:vector}")
    exact_integers: bool = setting(
        True, "tell ids and text from quantities, and keep large integers exact"
    )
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
        keys = self.for_evaluation(run.eval.env_kwargs) if role == "evaluation" else self
        with as_setting_error(run.env.as_typed):
            copies, limit = run.env.copies_and_limit(run, role)
            read = keys.read(device, copies, limit, for_eval=role == "evaluation", **options)
        read.role = role
        if role == "learner" and not run.resume:
            check_wrappers(self, read)
        env = run.env.with_frames(read)
        is_asked = self.normalize_observations or "observations" in taken_over(self, read)
        if is_standardized := is_asked and "env.normalize_observations" not in run.unused_keys():
            ask_for_standardizing(env)
        if role == "learner" and self is run.env:
            self._announce(read, is_standardized=is_standardized)
        return env

    def for_evaluation(self, changes: dict[str, Any] | None) -> Self:
        """Return these keys with ``eval.env_kwargs``, which replace its id or its arguments."""
        kwargs = (self.kwargs or {}) | (changes or {})
        task = kwargs.pop("id") if "id" in (changes or {}) else self.id
        return dataclasses.replace(self, id=task, kwargs=kwargs or None)

    def read(
        self, device: torch.device, count: int, limit: int | None, *, for_eval: bool, **options: Any
    ) -> UserEnv:
        """``options`` are those of ``UserEnv`` that the recipe decides."""
        allow_imports_from_here()
        is_flat = getattr(self, "flatten", False)
        fallback = (None if is_flat else self.max_steps) or LONGEST_EPISODE if for_eval else None
        try:
            simulators = self.simulators(count, limit, fallback)
        except (TypeError, AssertionError, LookupError) as error:
            if not self.kwargs:
                raise
            reason = str(error).partition(" was raised from")[0]
            raise SettingError(
                f"env.kwargs={self.kwargs} gives {type(error).__name__}: {reason}"
            ) from error
        if for_eval and self.learning_wrappers and "observations" in simulators.normalizers:
            say(
                "This run has env.learning_wrappers=true, so NormalizeObservation starts afresh "
                "here, and the agent sees other values than in training. Train with it false."
            )
        options = {"rescale_actions": self.rescale_actions} | options
        options["exact_integers"] = self.exact_integers
        options["join"] = options.get("join", False) and not is_flat
        try:
            read_as = "array" if is_flat else self.read_as
            return UserEnv(simulators, read_as=read_as, device=device, **options)
        except BaseException:
            simulators.close()
            raise

    def simulators(self, count: int, limit: int | None, fallback: int | None) -> Simulators:
        """Return ``count`` copies, with a time limit or one for an env that has none."""
        raise NotImplementedError

    def shared_options(self, limit: int | None, fallback: int | None) -> dict[str, Any]:
        """Return the arguments that all simulators take."""
        return {
            "max_steps": limit,
            "fallback_max_steps": fallback,
            "action_mask": self.action_mask,
            "observation_keys": names_in("env.observation_keys", self.observation_keys),
        }

    def wrapping(self, base: type) -> list[Callable]:
        return [
            functools.partial(_wrap, name, find_class("env.wrappers", name, base), arguments)
            for name, arguments in self.wrapper_arguments()
        ]

    def _announce(self, env: UserEnv, *, is_standardized: bool) -> None:
        """Say how each entry is read, and whether an episode may never end."""
        say(f"Reading {self.id}{', with vectors standardised' if is_standardized else ''}:")
        for line in env.describe():
            say(f"  {line}")
        if size := self.new_size():
            say(f"  Images are resized to {size[0]} x {size[1]}.")
        for kind in taken_over(self, env):
            say(f"The wrapper that normalises {kind} is frozen, and the agent does that itself.")
        if not env.simulators.has_time_limit:
            say(
                f"{self.id} declares no time limit, so an episode lasts until the env ends it, and "
                f"in evaluation up to {LONGEST_EPISODE:,} steps. To set one, use env.max_steps."
            )


@dataclass
class GymConfig(OwnEnvConfig):
    name: str = "gym"
    id: str = setting("CartPole-v1", "a Gymnasium id, or module:Name-v0 for your own", main=True)
    asynchronous: bool = setting(
        False, "step each copy in its own process: for slow envs", resumable=True
    )
    flatten: bool = setting(False, "read any observation as one array, in its own dtype")
    vectorized: bool = setting(False, "make the id's own batched env, in place of single copies")
    autoreset: str | None = setting(
        None, "when a batched env resets; null: as it declares", choices=tuple(AUTORESET_MODES)
    )

    def check_together(self) -> None:
        super().check_together()
        if self.flatten and (self.observation_keys or self.read_as):
            raise SettingError("env.observation_keys and env.read_as need env.flatten=false.")

    def simulators(self, count: int, limit: int | None, fallback: int | None) -> Simulators:
        options = self.shared_options(limit, fallback)
        module, colon, _ = self.id.partition(":")
        if colon and all(map(str.isidentifier, module.split("."))):
            with suppress(ModuleNotFoundError):  # Gymnasium tells of that.
                import_named(module)
        if (make := self._batched_maker()) is None:
            options |= {"wrappers": self.wrapping(gymnasium.Wrapper), "flatten": self.flatten}
            options |= {"freeze_normalizers": not self.learning_wrappers}
            return GymSimulators(
                self.id, count, kwargs=self.kwargs, asynchronous=self.asynchronous, **options
            )
        if self.flatten or self.asynchronous:
            raise SettingError("env.flatten and env.asynchronous are not for a batched env.")
        takes = inspect.signature(make).parameters
        if not ("num_envs" in takes or any(x.kind is x.VAR_KEYWORD for x in takes.values())):
            raise ValueError("It has no batched version, which would take num_envs.")
        spec = gymnasium.registry.get(self.id.rpartition(":")[2])
        options["max_steps"] = limit = limit or getattr(spec, "max_episode_steps", None)
        own = {"max_episode_steps": limit} if limit and "max_episode_steps" in takes else {}
        env = make(**(self.kwargs or {}) | own, num_envs=count)
        for wrap in self.wrapping(VectorWrapper):
            env = wrap(env)
        if not self.learning_wrappers:
            refuse_vector_normalizers(env)
        return VectorSimulators(env, autoreset=self.autoreset, **options)

    def _batched_maker(self) -> Callable | None:
        """Return what takes ``num_envs``, if the id is a batched env's or ``vectorized`` asks."""
        register_family(self.id)
        module, _, name = self.id.rpartition(":")
        if (spec := gymnasium.registry.get(name)) is None:
            kind = getattr(sys.modules.get(module), name, None)
            return kind if isinstance(kind, type) and issubclass(kind, VectorEnv) else None
        is_batched = self.vectorized or spec.entry_point is None
        entry = (spec.vector_entry_point if is_batched else None) or spec.entry_point
        make: Any = load_env_creator(entry) if isinstance(entry, str) else entry
        if not (is_batched or (isinstance(make, type) and issubclass(make, VectorEnv))):
            return None
        return functools.partial(make, **spec.kwargs)


@dataclass
class TorchRLConfig(OwnEnvConfig):
    name: str = "torchrl"
    id: str = setting("torchrl.envs:PendulumEnv", "any EnvBase, as module:Class", main=True)
    in_graph: bool = setting(False, "step a batched env inside the policy's compiled graph")

    def simulators(self, count: int, limit: int | None, fallback: int | None) -> Simulators:
        kind, options = find_class("env.id", self.id, EnvBase), self.shared_options(limit, fallback)
        options |= {"kwargs": self.kwargs, "transforms": self.wrapping(Transform)}
        with in_one_line(self.as_typed):
            return (GraphSimulators if self.in_graph else TorchRLSimulators)(kind, count, **options)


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


def _wrap(name: str, kind: type, arguments: dict[str, Any], *env: Any) -> Any:
    if env:  # YAML has no tuples, and Gymnasium's wrappers insist on them.
        arguments = {key: tuple(x) if isinstance(x, list) else x for key, x in arguments.items()}
    with in_one_line(f"env.wrappers: {name}"):
        return kind(*env, **arguments)
