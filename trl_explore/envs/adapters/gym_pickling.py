"""Pickling Gymnasium's simulators, and finding out whether that keeps their state."""

import pickle
from contextlib import closing
from copy import deepcopy
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from torch import Tensor
from torchrl.checkpoint import GlobalRNGState

_TRIAL_STEPS = 25


def pickled(value: Any) -> Tensor | None:
    """Return a pickle as a tensor of bytes, which a checkpoint can hold without opening it."""
    try:
        return torch.frombuffer(bytearray(cloudpickle.dumps(value)), dtype=torch.uint8)
    except Exception:  # An env may hold anything, and refuse in any way.
        return None


def unpickled(data: Tensor) -> Any:
    try:
        return pickle.loads(data.numpy().tobytes())
    except Exception:  # The env's code may have changed since.
        return None


def survives_pickling(vector_env: gymnasium.vector.VectorEnv) -> bool:
    """Play a spare simulator, copy it in mid-episode, and see whether the two go on alike.

    That a pickle loads says nothing: MuJoCo's, Box2D's and ALE's come back as new envs.
    """
    inner = vector_env.unwrapped
    if not isinstance(inner, gymnasium.vector.SyncVectorEnv):
        return False
    generators = GlobalRNGState()
    before = generators.state_dict()
    try:
        with closing(inner.env_fns[0]()) as original:
            original.reset(seed=0)
            original.action_space.seed(0)
            actions = [original.action_space.sample() for _ in range(2 * _TRIAL_STEPS)]
            _play(original, actions[:_TRIAL_STEPS])
            with closing(pickle.loads(cloudpickle.dumps(original))) as copy:
                futures = []
                for env in (original, copy):
                    generators.load_state_dict(before)  # An env may draw from these too.
                    futures.append([*_play(env, actions[_TRIAL_STEPS:]), deepcopy(env.reset()[0])])
        return data_equivalence(futures[0], futures[1], exact=True)
    except Exception:  # A copy without its state often cannot step at all.
        return False
    finally:
        generators.load_state_dict(before)


def _play(env: gymnasium.Env, actions: list[Any]) -> list[Any]:
    seen = []
    for action in actions:
        observation, reward, terminated, truncated, _ = env.step(action)
        seen += [deepcopy(observation), np.array([reward, terminated, truncated], dtype=float)]
        if terminated or truncated:
            seen.append(deepcopy(env.reset()[0]))
    return seen
