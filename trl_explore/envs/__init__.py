"""Batched environments."""

from trl_explore.envs.atari import Atari
from trl_explore.envs.gym_vector import GymVectorEnv
from trl_explore.envs.labyrinth import Labyrinth

__all__ = ["Atari", "GymVectorEnv", "Labyrinth"]
