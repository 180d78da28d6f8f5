"""The specs that :class:`UserEnv` gives a Gymnasium env's observation entries and actions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Bounded, TensorSpec

from trl_explore.envs.adapters import gym_copy, gym_spaces

_MOST_CHOICES, _MOST_ACTIONS = 1024, 2**24


def why_unreadable(space: spaces.Space) -> str | None:
    if not isinstance(space, gym_copy.READABLE):
        is_text = isinstance(space, spaces.Text) or type(space).__name__ == "MissionSpace"
        return "text" if is_text else f"a {type(space).__name__} space"
    return "empty" if 0 in (space.shape or ()) else None


def entry_spec(space: Any) -> TensorSpec:
    box = gym_copy.stored_space(space)
    if isinstance(space, spaces.Discrete):
        return gym_spaces.observation_spec(spaces.Discrete(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return gym_spaces.observation_spec(spaces.MultiDiscrete(space.nvec))
    return gym_spaces.observation_spec(space if isinstance(space, spaces.MultiBinary) else box)


def action_entry(space: Any) -> tuple[TensorSpec, Callable[[np.ndarray], np.ndarray]]:
    """Return one copy's action spec, and what turns a batch of those into Gymnasium's."""
    if 0 in (space.shape or ()):
        raise ValueError(f"The action space {space} is empty.")
    if isinstance(space, spaces.Discrete) and space.n > _MOST_ACTIONS:
        raise ValueError(f"The action space {space} has too many actions to score each.")
    if not isinstance(space, spaces.Box):
        return gym_spaces.action_spec_and_decoder(space, joint=False)
    if space.dtype is not None and space.dtype.kind == "f":
        low, high = (torch.tensor(x.flatten()).float() for x in (space.low, space.high))
        return Bounded(low, high, low.shape), functools.partial(_within, space)
    counts = space.high.astype(float) - space.low + 1
    if not counts.max() <= _MOST_CHOICES:
        raise ValueError(
            f"The action space {space} has over {_MOST_CHOICES} integers to choose from: declare "
            "it as floats, and round them in the env."
        )
    as_choices = spaces.MultiDiscrete(
        counts.flatten().astype(np.int64), start=space.low.flatten().astype(np.int64)
    )
    spec, decode = gym_spaces.action_spec_and_decoder(as_choices, joint=False)
    return spec, lambda actions: _within(space, decode(actions))


def _within(space: spaces.Box, actions: np.ndarray) -> np.ndarray:
    """float32 may have rounded a bound outwards."""
    return actions.reshape(-1, *space.shape).astype(space.dtype).clip(space.low, space.high)
