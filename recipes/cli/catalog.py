"""The recipes. Each is a module of this package with ``Config``, ``train`` and ``make_agent``."""

import importlib
from types import ModuleType

RECIPES = {
    "r2d2_curiosity": "R2D2 with latent-world-model curiosity, or another bonus",
    "ppo_bonus": "recurrent PPO with any bonus",
    "sac_bonus": "soft actor-critic with any bonus, or MaxInfoSAC",
    "representations": "a self-supervised encoder on random play, scored by a probe",
    "dqn": "prioritized double DQN with any bonus",
    "curl_dqn": "DQN from pixels, with CURL and augmentation",
    "multitask_dqn": "one DQN for several tasks, with shared hidden layers",
    "latent_ode": "a continuous-time world model, and a policy learned inside it",
    "latent_ode_mpc": "planning with a continuous-time world model, on continuous control",
    "curious_dreamer": "DreamerV3 with Curious Replay and Plan2Explore",
}


def recipe_module(name: str) -> ModuleType:
    if name not in RECIPES:
        from trl_explore.runs import RunError

        raise RunError(f"There is no recipe {name!r}: this release has {', '.join(RECIPES)}.")
    return importlib.import_module(f"trl_explore.recipes.{name}")
