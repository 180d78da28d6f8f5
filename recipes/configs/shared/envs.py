"""The keys of ``env=``."""

from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING

from trl_explore.recipes.configs.shared.settings import setting


@dataclass
class EnvConfig:
    name: str = MISSING
    num_envs: int = setting(16, "envs that step together", low=1)
    max_steps: int | None = setting(None, "time limit in training; null: the env's own", low=1)
    clip_reward: float | None = setting(None, "bound on the reward the learner sees", above=0)

    @property
    def clip_streams(self) -> Any:
        """``clip_reward``, as ``MixRewards`` takes it."""
        return None if self.clip_reward is None else {"reward": self.clip_reward}

    @property
    def as_typed(self) -> str:
        """The override that chose this task, for messages."""
        return f"env.id={self.id}" if hasattr(self, "id") else f"env={self.name}"


@dataclass
class LabyrinthConfig(EnvConfig):
    name: str = "labyrinth"
    size: int = setting(4, "cells along each side", low=2)


@dataclass
class AtariConfig(EnvConfig):
    name: str = "atari"
    id: str = setting("Freeway", "any ALE game")
    frame_stack: int = setting(1, "frames in an observation", low=1)
    full_size: bool = setting(False, "frames of 210x160, and not 84x84")
    episodic_life: bool = setting(True, "whether a lost life ends the learner's episode")
    sticky_actions: float = setting(0.0, "chance that an action repeats", low=0, high=1)


@dataclass
class GymConfig(EnvConfig):
    name: str = "gym"
    id: str = setting("CartPole-v1", "a Gymnasium id, or module:Name-v0 for your own")


@dataclass
class MiniGridConfig(EnvConfig):
    name: str = "minigrid"
    id: str = setting(
        "MiniGrid-DoorKey-8x8-v0", "a registered task, or module:Name-v0 for your own"
    )


@dataclass
class CatchConfig(EnvConfig):
    name: str = "catch"


@dataclass
class HIVConfig(EnvConfig):
    name: str = "hiv"
    partial: bool = setting(False, "hide the counts of infected cells")
    perturbation: float = setting(0.0, "how far patients differ, as a share", low=0, high=0.9)


@dataclass
class MuJoCoConfig(EnvConfig):
    name: str = "mujoco"
    id: str = setting("Hopper", "the task", choices=("HalfCheetah", "Swimmer", "Hopper"))


# The tasks with irregular gaps and discrete actions.
TIMED_ENVS = {"hiv": HIVConfig(), "windy": EnvConfig("windy"), "acrobot": EnvConfig("acrobot")}
