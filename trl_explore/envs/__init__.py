"""Batched environments."""

from typing import TYPE_CHECKING, Any

from trl_explore.envs.adapters.atari import Atari
from trl_explore.envs.adapters.crafter import Crafter, CrafterScore
from trl_explore.envs.adapters.dm_control import DMControl
from trl_explore.envs.adapters.graph_simulators import GraphSimulators
from trl_explore.envs.adapters.gym_vector import GymVectorEnv
from trl_explore.envs.adapters.ram_labels import RAM_LABELS
from trl_explore.envs.adapters.timed_gym import TimedGymEnv
from trl_explore.envs.adapters.torchrl_simulators import TorchRLSimulators
from trl_explore.envs.errors import EnvError
from trl_explore.envs.imagined import ImaginedEnv
from trl_explore.envs.minigrid.env import MiniGrid
from trl_explore.envs.task_batch import TaskBatch
from trl_explore.envs.tasks.acrobot import TimedAcrobot
from trl_explore.envs.tasks.catch import Catch
from trl_explore.envs.tasks.changing import ChangingRoom
from trl_explore.envs.tasks.hiv import HIVTreatment
from trl_explore.envs.tasks.labyrinth import Labyrinth
from trl_explore.envs.tasks.social import SocialRoom
from trl_explore.envs.tasks.timed import TimedEnv
from trl_explore.envs.tasks.windy import WindyGrid
from trl_explore.envs.user.env import UserEnv

if TYPE_CHECKING:
    from trl_explore.envs.adapters.gym_simulators import GymSimulators

__all__ = [
    "RAM_LABELS",
    "Atari",
    "Catch",
    "ChangingRoom",
    "Crafter",
    "CrafterScore",
    "DMControl",
    "EnvError",
    "GraphSimulators",
    "GymSimulators",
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
    "TorchRLSimulators",
    "UserEnv",
    "WindyGrid",
]


def __getattr__(name: str) -> Any:
    if name == "GymSimulators":  # Imported on use, since it loads Gymnasium.
        from trl_explore.envs.adapters.gym_simulators import GymSimulators

        return GymSimulators
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
