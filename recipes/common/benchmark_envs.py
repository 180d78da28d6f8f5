"""The keys of ``env=`` for the simulators of outside benchmarks."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import gymnasium

from trl_explore.envs import CraftaxSimulators, EnvPoolSimulators, GymnaxSimulators, GymSimulators
from trl_explore.envs.adapters import craftax
from trl_explore.envs.adapters.gymnax import GymnaxEnv
from trl_explore.envs.adapters.minihack import PREFIX
from trl_explore.envs.user.simulators import Simulators
from trl_explore.recipes.common.classes import find_class, is_class_name
from trl_explore.recipes.common.own_envs import OwnEnvConfig
from trl_explore.recipes.common.settings import names_in, setting
from trl_explore.runs import SettingError


@dataclass
class _BatchedConfig(OwnEnvConfig):
    TUNED_LIKE = "gym"

    def check_together(self) -> None:
        super().check_together()
        if self.wrappers:
            raise SettingError(f"env={self.name} steps one batch, which takes no env.wrappers.")


@dataclass
class EnvPoolConfig(_BatchedConfig):
    name: str = "envpool"
    id: str = setting("CartPole-v1", "any task of EnvPool's, such as MazeEasy-v0", main=True)

    def simulators(self, count: int, limit: int | None, fallback: int | None) -> Simulators:
        options = self.shared_options(limit, fallback)
        return EnvPoolSimulators(self.id, count, kwargs=self.kwargs, **options)


@dataclass
class GymnaxConfig(_BatchedConfig):
    name: str = "gymnax"
    id: str = setting("CartPole-v1", "an id of gymnax's, or module:Class for your own", main=True)
    kwargs: Any = setting(None, "the env's params or arguments, such as {size:20}", main=True)

    def simulators(self, count: int, limit: int | None, fallback: int | None) -> Simulators:
        env: Any = self.id
        if is_class_name(self.id):
            env = find_class("env.id", self.id, GymnaxEnv)
        return GymnaxSimulators(
            env, count, kwargs=self.kwargs, **self.shared_options(limit, fallback)
        )


@dataclass
class CraftaxConfig(GymnaxConfig):
    name: str = "craftax"
    id: str = setting(craftax.TASKS[0], "the game and its view", choices=craftax.TASKS, main=True)
    # Its entries lie in [0, 1], and most are flags that are seldom set.
    normalize_observations: bool = setting(False, "standardise vectors with running statistics")
    tiles: bool = setting(False, "give Classic's symbols as a map of ids and a vector of counters")

    def simulators(self, count: int, limit: int | None, fallback: int | None) -> Simulators:
        options = self.shared_options(limit, fallback)
        return CraftaxSimulators(self.id, count, tiles=self.tiles, kwargs=self.kwargs, **options)


@dataclass
class MiniHackConfig(OwnEnvConfig):
    TUNED_LIKE = "gym"

    name: str = "minihack"
    id: str = setting("MiniHack-Room-Random-15x15-v0", "any MiniHack task", main=True)
    observation_keys: Any = setting(
        ["glyphs_crop", "blstats", "message"], "any of MiniHack's entries, or parts of them"
    )
    steps_per_level: int = setting(
        100, "in training, steps before MultiRoom or LavaCrossing compiles a new level", low=0
    )
    asynchronous: bool = setting(False, "step each copy in its own process", resumable=True)

    def for_evaluation(self, changes: dict[str, Any] | None) -> Self:
        return dataclasses.replace(super().for_evaluation(changes), steps_per_level=0)

    def simulators(self, count: int, limit: int | None, fallback: int | None) -> Simulators:
        kwargs: dict[str, Any] = {
            "steps_per_level": self.steps_per_level,
            "lean": not self.wrappers,
        }
        if names := names_in("env.observation_keys", self.observation_keys):
            kwargs["observation_keys"] = sorted({name.partition("[")[0] for name in names})
        return GymSimulators(
            self.id if PREFIX in self.id else f"{PREFIX}{self.id.removesuffix('-v0')}-v0",
            count,
            kwargs=kwargs | (self.kwargs or {}),
            wrappers=self.wrapping(gymnasium.Wrapper),
            asynchronous=self.asynchronous,
            freeze_normalizers=not self.learning_wrappers,
            **self.shared_options(limit, fallback),
        )
