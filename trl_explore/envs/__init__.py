"""Batched environments."""

from trl_explore.envs.acrobot import TimedAcrobot
from trl_explore.envs.atari import Atari
from trl_explore.envs.catch import Catch
from trl_explore.envs.changing import ChangingRoom
from trl_explore.envs.crafter import Crafter, CrafterScore
from trl_explore.envs.dm_control import DMControl
from trl_explore.envs.gym_vector import GymVectorEnv
from trl_explore.envs.hiv import HIVTreatment
from trl_explore.envs.imagined import ImaginedEnv
from trl_explore.envs.labyrinth import Labyrinth
from trl_explore.envs.minigrid import MiniGrid
from trl_explore.envs.ram_labels import RAM_LABELS
from trl_explore.envs.social import SocialRoom
from trl_explore.envs.task_batch import TaskBatch
from trl_explore.envs.timed_gym import TimedGymEnv
from trl_explore.envs.windy import WindyGrid

__all__ = [
    "RAM_LABELS",
    "Atari",
    "Catch",
    "ChangingRoom",
    "Crafter",
    "CrafterScore",
    "DMControl",
    "GymVectorEnv",
    "HIVTreatment",
    "ImaginedEnv",
    "Labyrinth",
    "MiniGrid",
    "SocialRoom",
    "TaskBatch",
    "TimedAcrobot",
    "TimedGymEnv",
    "WindyGrid",
]
