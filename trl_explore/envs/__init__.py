"""Batched environments."""

from trl_explore.envs.adapters.atari import Atari
from trl_explore.envs.adapters.crafter import Crafter, CrafterScore
from trl_explore.envs.adapters.dm_control import DMControl
from trl_explore.envs.adapters.gym_vector import GymVectorEnv
from trl_explore.envs.adapters.minigrid import MiniGrid
from trl_explore.envs.adapters.ram_labels import RAM_LABELS
from trl_explore.envs.adapters.timed_gym import TimedGymEnv
from trl_explore.envs.imagined import ImaginedEnv
from trl_explore.envs.task_batch import TaskBatch
from trl_explore.envs.tasks.acrobot import TimedAcrobot
from trl_explore.envs.tasks.catch import Catch
from trl_explore.envs.tasks.changing import ChangingRoom
from trl_explore.envs.tasks.hiv import HIVTreatment
from trl_explore.envs.tasks.labyrinth import Labyrinth
from trl_explore.envs.tasks.social import SocialRoom
from trl_explore.envs.tasks.timed import TimedEnv
from trl_explore.envs.tasks.windy import WindyGrid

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
    "TimedEnv",
    "TimedGymEnv",
    "WindyGrid",
]
