"""Gymnasium's spaces as TorchRL specs."""

import functools
import math
from collections.abc import Callable

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, TensorSpec

_MOST_JOINT_ACTIONS = 4096


def observation_spec(space: spaces.Space) -> TensorSpec:
    """Return the spec of one env's observation."""
    if isinstance(space, spaces.Box):
        low, high = torch.tensor(space.low), torch.tensor(space.high)
        return Bounded(low, high, space.shape, dtype=low.dtype)
    if isinstance(space, spaces.MultiBinary):
        return Binary(shape=space.shape, dtype=torch.int8)
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return Categorical(int(space.n))
    if isinstance(space, spaces.MultiDiscrete) and not space.start.any():
        return MultiCategorical(torch.tensor(space.nvec))
    raise ValueError(
        f"Observations in {space} are not supported. Wrap the env in FlattenObservation."
    )


def action_spec_and_decoder(
    space: spaces.Space,
) -> tuple[TensorSpec, Callable[[np.ndarray], np.ndarray]]:
    """Return the spec of one env's action, and what turns a batch of those into Gymnasium's."""
    if isinstance(space, spaces.Box):
        return observation_spec(space), np.asarray
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n)), functools.partial(np.add, space.start)
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), dtype=np.int8)
    if not isinstance(space, spaces.MultiDiscrete):
        raise ValueError(f"Actions in {space} are not supported. Use a Discrete or a Box space.")
    sizes = space.nvec.flatten().tolist()
    if math.prod(sizes) > _MOST_JOINT_ACTIONS:
        raise ValueError(
            f"{space} has over {_MOST_JOINT_ACTIONS} combinations. Wrap the env to offer fewer."
        )
    table = np.array(list(np.ndindex(*sizes)), space.dtype).reshape(-1, *space.shape) + space.start
    return Categorical(len(table)), functools.partial(np.take, table, axis=0)


def make_single(
    env_id: str, max_steps: int | None, fallback_max_steps: int | None, *, render: bool
) -> gymnasium.Env:
    """Make one env whose observations are arrays."""
    if env_id.startswith((".", ":")) or env_id.count(":") > 1:
        raise ValueError("An id is Name-v0, or module:Name-v0 with a module's full name.")
    if env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        import ale_py

        gymnasium.register_envs(ale_py)
    env = gymnasium.make(env_id, max_episode_steps=max_steps)
    if render and "rgb_array" in env.metadata.get("render_modes", ()):
        env.close()
        env = gymnasium.make(env_id, max_episode_steps=max_steps, render_mode="rgb_array")
    if fallback_max_steps and not (env.spec and env.spec.max_episode_steps):
        env = gymnasium.wrappers.TimeLimit(env, fallback_max_steps)
    space = env.observation_space
    if isinstance(space, spaces.Box) or not space.is_np_flattenable:
        return env
    return gymnasium.wrappers.FlattenObservation(env)
