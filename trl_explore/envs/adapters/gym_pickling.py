"""Pickling Gymnasium's simulators, and finding out whether that keeps their state."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv, VectorEnv
from torch import Tensor
from torchrl.checkpoint import GlobalRNGState

from trl_explore.envs.adapters.gym_unpickling import is_complete, read_pickle

_TRIAL_STEPS = 25

# Returns a legal action for an observation, from the generator's random numbers.
Chooser = Callable[[Any, np.random.Generator], Any]


def pickled(value: Any) -> Tensor | None:
    """Return a pickle as a tensor of bytes, which a checkpoint can hold without opening it."""
    try:
        return torch.frombuffer(bytearray(cloudpickle.dumps(value)), dtype=torch.uint8)
    except Exception:  # An env may hold anything, and refuse in any way.
        return None


def unpickled(data: Tensor, like: VectorEnv, choose: Chooser | None = None) -> Any:
    """Return a pickled tuple that begins with a vector env such as ``like``, or else None.

    It runs no code from ``data``, which may name only what ``like`` and its kind hold.
    """
    try:
        makers = like.unwrapped.env_fns  # type: ignore[attr-defined]
        with _played_spare(like, choose) as (spare, _):
            state = read_pickle(data.numpy().tobytes(), [like, spare], makers)
        state[0].unwrapped.env_fns = makers
        return state if is_complete(state, makers) else None
    except Exception:  # The env's code may have changed since.
        return None


def survives_pickling(vector_env: VectorEnv, choose: Chooser | None = None) -> bool:
    """Play a spare simulator, copy it in mid-episode, and see whether the two go on alike.

    That a pickle loads says nothing: MuJoCo's, Box2D's and ALE's come back as new envs.
    """
    if not isinstance(vector_env.unwrapped, SyncVectorEnv):
        return False
    try:
        with (
            _played_spare(vector_env, choose) as (original, observation),
            closing(read_pickle(cloudpickle.dumps(original), [original])) as copy,
        ):
            futures = []
            for env in (original, copy):
                with _generators_kept():  # An env may draw from these too.
                    futures.append([*_play(env, observation, choose), deepcopy(env.reset()[0])])
            return is_complete(copy) and data_equivalence(futures[0], futures[1], exact=True)
    except Exception:  # A copy without its state often cannot step at all.
        return False


@contextmanager
def _generators_kept() -> Iterator[None]:
    generators = GlobalRNGState()
    before = generators.state_dict()
    try:
        yield
    finally:
        generators.load_state_dict(before)


@contextmanager
def _played_spare(vector_env: Any, choose: Chooser | None) -> Iterator[tuple[gymnasium.Env, Any]]:
    """Yield a new simulator in mid-episode, and what it shows."""
    with _generators_kept(), closing(vector_env.unwrapped.env_fns[0]()) as spare:
        yield spare, _play(spare, spare.reset(seed=0)[0], choose)[-1]


def _play(env: gymnasium.Env, observation: Any, choose: Chooser | None) -> list[Any]:
    """Return all that the env gave, which ends with the observation to act on next."""
    seen, generator, actions = [], np.random.default_rng(0), deepcopy(env.action_space)
    actions.seed(0)
    for _ in range(_TRIAL_STEPS):
        action = actions.sample() if choose is None else choose(observation, generator)
        observation, reward, terminated, truncated, _ = env.step(action)
        seen += [np.array([reward, terminated, truncated], dtype=float), deepcopy(observation)]
        if terminated or truncated:
            seen.append(observation := deepcopy(env.reset()[0]))
    return seen
