"""Giving an agent a single Gymnasium env to play in."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from torchrl.envs import Compose, EnvBase, GymWrapper

from trl_explore.envs import GymSimulators
from trl_explore.runs.deploy.stepper import base_of, transforms_of


def attach_to_any(own: EnvBase, append: Callable[[EnvBase], EnvBase], other: Any) -> EnvBase:
    """Call ``append`` on an env with the agent's specs. Convert a Gymnasium env that has others."""
    base = base_of(own)
    reads_gym = isinstance(getattr(base, "simulators", None), GymSimulators)
    if isinstance(other, EnvBase) and not (reads_gym and _needs_converting(other, base)):
        return append(other)
    raw = other._env if isinstance(other, GymWrapper) else other
    if not (reads_gym and isinstance(raw, gymnasium.Env)):
        takes = "one Gymnasium env, one GymEnv without transforms, or " if reads_gym else ""
        raise ValueError(
            f"attach takes {takes}a TorchRL env with the specs of agent.env, but got "
            f"{type(other).__name__}. For any other, call agent.act."
        )
    env, transforms = base.around(base.simulators.around(raw)), transforms_of(own)
    return env.append_transform(Compose(*transforms)) if transforms else env


def _needs_converting(other: EnvBase, base: Any) -> bool:
    def layout(env: EnvBase) -> list[Any]:
        specs, action = env.full_observation_spec_unbatched, env.action_spec_unbatched
        shapes = {key: spec.shape for key, spec in specs.items(True, True)}
        seen = [shapes.get(key) for key in keys]
        bounds = [getattr(action.space, side, None) for side in ("low", "high")]
        return [seen, action.shape, [x if x is None else x.tolist() for x in bounds]]

    keys = list(base.full_observation_spec_unbatched.keys(True, True))
    # `GymEnv` leaves the values as the env gives them, even where the shapes agree.
    is_shifted = any(np.any(start) for start in base.simulators.starts.values())
    differs = is_shifted or base.observations.converts
    return layout(other) != layout(base) or (isinstance(other, GymWrapper) and differs)
