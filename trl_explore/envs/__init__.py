"""Batched environments."""

import importlib
from typing import TYPE_CHECKING, Any

from trl_explore.envs.adapters.atari import RAM_LABELS, Atari
from trl_explore.envs.adapters.crafter import Crafter, CrafterScore
from trl_explore.envs.adapters.dm_control import DMControl
from trl_explore.envs.adapters.torchrl_simulators import GraphSimulators, TorchRLSimulators
from trl_explore.envs.checks import EnvError
from trl_explore.envs.frames import FrameStack, Resize
from trl_explore.envs.imagined import ImaginedEnv
from trl_explore.envs.minigrid.env import MiniGrid
from trl_explore.envs.task_batch import TaskBatch
from trl_explore.envs.tasks.acrobot import TimedAcrobot
from trl_explore.envs.tasks.catch import Catch
from trl_explore.envs.tasks.changing import ChangingRoom
from trl_explore.envs.tasks.hiv import HIVTreatment
from trl_explore.envs.tasks.labyrinth import Labyrinth
from trl_explore.envs.tasks.social import SocialRoom
from trl_explore.envs.tasks.tensor_env import TimedEnv
from trl_explore.envs.tasks.windy import WindyGrid
from trl_explore.envs.user.env import UserEnv

if TYPE_CHECKING:
    from trl_explore.envs.adapters.craftax import CraftaxSimulators, craftax_tiles
    from trl_explore.envs.adapters.envpool import EnvPoolSimulators
    from trl_explore.envs.adapters.gym_simulators import GymSimulators
    from trl_explore.envs.adapters.gym_vector import GymVectorEnv
    from trl_explore.envs.adapters.gymnax import GymnaxSimulators
    from trl_explore.envs.adapters.split_images import SplitImages
    from trl_explore.envs.adapters.vector_simulators import VectorSimulators

__all__ = [
    "RAM_LABELS",
    "Atari",
    "Catch",
    "ChangingRoom",
    "CraftaxSimulators",
    "Crafter",
    "CrafterScore",
    "DMControl",
    "EnvError",
    "EnvPoolSimulators",
    "FrameStack",
    "GraphSimulators",
    "GymSimulators",
    "GymVectorEnv",
    "GymnaxSimulators",
    "HIVTreatment",
    "ImaginedEnv",
    "Labyrinth",
    "MiniGrid",
    "Resize",
    "SocialRoom",
    "SplitImages",
    "TaskBatch",
    "TimedAcrobot",
    "TimedEnv",
    "TorchRLSimulators",
    "UserEnv",
    "VectorSimulators",
    "WindyGrid",
    "craftax_tiles",
]

# These are imported on use, since they load Gymnasium.
_MODULES = {
    "CraftaxSimulators": "craftax",
    "craftax_tiles": "craftax",
    "EnvPoolSimulators": "envpool",
    "GymnaxSimulators": "gymnax",
    "VectorSimulators": "vector_simulators",
    "GymSimulators": "gym_simulators",
    "GymVectorEnv": "gym_vector",
    "SplitImages": "split_images",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.adapters.{_MODULES[name]}"), name)
