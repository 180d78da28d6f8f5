"""Gymnasium's spaces as TorchRL specs."""

import functools
import importlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, TensorSpec

from trl_explore.envs.minigrid.cells import LARGEST_CODES
from trl_explore.functional.images import is_image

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
    space: spaces.Space, *, joint: bool
) -> tuple[TensorSpec, Callable[[np.ndarray], np.ndarray]]:
    """Return the spec of one env's action, and what turns a batch of those into Gymnasium's."""
    if isinstance(space, spaces.Box):
        return observation_spec(space), functools.partial(_clipped, space)
    if isinstance(space, spaces.Discrete):
        return Categorical(int(space.n)), functools.partial(_shaped, space)
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), dtype=np.int8)
    if not isinstance(space, spaces.MultiDiscrete):
        raise ValueError(f"Actions in {space} are not supported. Use a Discrete or a Box space.")
    sizes = space.nvec.flatten().tolist()
    if not joint:
        return MultiCategorical(sizes), functools.partial(_shaped, space)
    if math.prod(sizes) > _MOST_JOINT_ACTIONS:
        raise ValueError(
            f"{space} has over {_MOST_JOINT_ACTIONS} combinations. Wrap the env to offer fewer."
        )
    table = np.array(list(np.ndindex(*sizes)), space.dtype).reshape(-1, *space.shape) + space.start
    return Categorical(len(table)), functools.partial(np.take, table, axis=0)


def _clipped(space: spaces.Box, actions: np.ndarray) -> np.ndarray:
    return np.clip(actions, space.low, space.high).astype(space.dtype)


def _shaped(space: Any, actions: np.ndarray) -> np.ndarray:
    return (actions.reshape(-1, *space.shape) + space.start).astype(space.dtype)


def minigrid_codes() -> list[int]:
    """Return the largest code of an object, a colour and a state."""
    largest = list(LARGEST_CODES)
    # A task with objects of its own has added them to MiniGrid's tables by now.
    if (tables := sys.modules.get("minigrid.core.constants")) is not None:
        for channel, name in enumerate(("OBJECT_TO_IDX", "COLOR_TO_IDX", "STATE_TO_IDX")):
            largest[channel] = max(largest[channel], *getattr(tables, name).values())
    return largest


def layers_of(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """Yield an env's wrappers from the outside in, and then the env itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers_of(env.env)


def time_limit_of(env: gymnasium.Env) -> int | None:
    """Return the most steps in an episode, if the env or a ``TimeLimit`` declares that."""
    limits = [vars(x).get("_max_episode_steps") for x in layers_of(env)]
    limits.append(getattr(env.unwrapped, "max_steps", None))
    return min((int(x) for x in limits if isinstance(x, int | np.integer) and x > 0), default=None)


def true_space(env: gymnasium.Env, space: Any) -> Any:
    """MiniGrid declares its grids of small codes as if they were pixels."""
    grid: Any = env.unwrapped
    is_minigrid = any(kind.__name__ == "MiniGridEnv" for kind in type(grid).__mro__)
    if not (is_minigrid and isinstance(space, spaces.Box) and space.dtype == np.uint8):
        return space
    layers, largest = {type(x).__name__: x for x in layers_of(env)}, minigrid_codes()
    views = [vars(x).get("agent_view_size") for x in layers.values()]
    sides = [(side, side) for side in views]
    if "FullyObsWrapper" in layers:
        sides, largest[2] = (
            [(grid.width, grid.height)],
            max(largest[2], 3),
        )  # The agent's direction.
    if "OneHotPartialObsWrapper" in layers:
        largest = [1] * space.shape[-1]
    is_drawn = any(name.startswith("RGBImg") for name in layers)
    if is_drawn or space.shape[-3:] not in [(*own, len(largest)) for own in sides]:
        return space
    high = np.broadcast_to(np.array(largest, np.uint8), space.shape)
    return spaces.Box(np.zeros_like(high), high, dtype=np.uint8)


class _SymbolicView(gymnasium.ObservationWrapper):
    """Keep a MiniGrid env's view alone, with the true range of its codes."""

    def __init__(self, env: gymnasium.Env, shape: tuple[int, ...]) -> None:
        super().__init__(env)
        declared: Any = env.observation_space
        space = true_space(env, declared["image"])
        is_codes = space is declared["image"] and not is_image(shape)
        self._largest = np.array(minigrid_codes() if is_codes else space.high[0, 0], np.uint8)
        high = np.broadcast_to(self._largest, shape)
        self.observation_space = spaces.Box(np.zeros_like(high), high, dtype=np.uint8)

    def observation(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        if ((codes := observation["image"].max((0, 1))) > self._largest).any():
            raise ValueError(
                f"The view has the codes {codes.tolist()}, but MiniGrid's tables of objects, "
                f"colours and states end at {self._largest.tolist()}. Add yours to them."
            )
        return observation["image"]


class ElapsedAsFloat(gymnasium.Wrapper):
    """A vector env gives all gaps the type of the first, so one int would round the others."""

    def step(self, action: Any) -> tuple[Any, ...]:
        *outcome, info = self.env.step(action)
        return *outcome, info | {"elapsed": float(np.asarray(info.get("elapsed", 1)).item())}


def register_family(env_id: str) -> None:
    """Import the package whose id this is, where Gymnasium would not."""
    if env_id.startswith((".", ":")) or env_id.count(":") > 1:
        raise ValueError("An id is Name-v0, or module:Name-v0 with a module's full name.")
    if env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        import ale_py

        gymnasium.register_envs(ale_py)
    if env_id.startswith(("MiniGrid-", "BabyAI-")) and env_id not in gymnasium.registry:
        importlib.import_module("minigrid")


def flattened(env: gymnasium.Env) -> gymnasium.Env:
    """Make the observation one array: MiniGrid's symbolic view, or else a flat vector."""
    space = env.observation_space
    if isinstance(space, spaces.Dict) and {"image", "mission"} <= space.keys():
        return _SymbolicView(env, space["image"].shape or ())
    if isinstance(space, spaces.Box) or not space.is_np_flattenable:
        return env
    return gymnasium.wrappers.FlattenObservation(env)


def make_single(
    env_id: str, max_steps: int | None, fallback_max_steps: int | None, *, render: bool
) -> gymnasium.Env:
    """Make one env whose observations are arrays."""
    register_family(env_id)
    env = gymnasium.make(env_id, max_episode_steps=max_steps)
    if render and "rgb_array" in env.metadata.get("render_modes", ()):
        env.close()
        env = gymnasium.make(env_id, max_episode_steps=max_steps, render_mode="rgb_array")
    if fallback_max_steps and not (env.spec and env.spec.max_episode_steps):
        env = gymnasium.wrappers.TimeLimit(env, fallback_max_steps)
    return flattened(env)
