"""Batched environments."""

from trl_explore.envs.atari import Atari
from trl_explore.envs.catch import Catch
from trl_explore.envs.gym_vector import GymVectorEnv
from trl_explore.envs.labyrinth import Labyrinth
from trl_explore.envs.minigrid import MiniGrid
from trl_explore.envs.ram_labels import RAM_LABELS
from trl_explore.envs.social import SocialRoom
from trl_explore.envs.task_batch import TaskBatch

__all__ = [
    "RAM_LABELS",
    "Atari",
    "Catch",
    "GymVectorEnv",
    "Labyrinth",
    "MiniGrid",
    "SocialRoom",
    "TaskBatch",
]
