"""Stepping the copies of a Gymnasium vector env, each of which is a ``PlainCopy``.

Copies in this process are stepped directly. For a quick env such as CartPole, ``SyncVectorEnv``'s
merging of spaces and ``info`` takes as long as the env itself, and ours have one known form.
"""

from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

Arrays = tuple[np.ndarray, ...]


def step_all(vector_env: VectorEnv, actions: np.ndarray) -> tuple[Any, ...]:
    """Return what ``vector_env.step`` would."""
    if not isinstance(vector_env, SyncVectorEnv):
        return vector_env.step(actions)
    steps = [env.step(action) for env, action in zip(vector_env.envs, actions, strict=True)]
    observations, *columns, infos = zip(*steps, strict=True)
    arrays = tuple(np.array(entry) for entry in zip(*observations, strict=True))
    return arrays, *map(np.array, columns), {"own": [info["own"] for info in infos]}


def reset_some(vector_env: VectorEnv, rows: np.ndarray, latest: Arrays) -> Arrays:
    """Reset the copies in ``rows``, and return ``latest`` with their first observations."""
    if not isinstance(vector_env, SyncVectorEnv):
        return vector_env.reset(options={"reset_mask": rows})[0]
    arrays = tuple(array.copy() for array in latest)
    for row in np.flatnonzero(rows):
        for array, first in zip(arrays, vector_env.envs[row].reset()[0], strict=True):
            array[row] = first
    return arrays
