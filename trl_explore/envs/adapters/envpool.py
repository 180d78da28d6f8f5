"""Any of EnvPool's tasks, as one pool, for :class:`UserEnv`."""

import difflib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from trl_explore.envs.adapters.vector_simulators import VectorSimulators
from trl_explore.envs.batched import spread_seeds


class EnvPoolSimulators(VectorSimulators):
    """Copies of one of EnvPool's tasks, to give to ``UserEnv``. It needs the ``envpool`` extra.

    Args:
        task: its id in EnvPool, such as Procgen's ``"MazeEasy-v0"``.
        num_envs: how many copies.
        kwargs: the task's own options, such as Procgen's ``num_levels``.
        max_steps: replaces the task's own time limit, or cuts it short where that is fixed.
        **options: the other arguments of :class:`VectorSimulators`.
    """

    def __init__(
        self,
        task: str,
        num_envs: int = 1,
        *,
        kwargs: Mapping[str, Any] | None = None,
        max_steps: int | None = None,
        **options: Any,
    ) -> None:
        try:
            import envpool
        except ImportError as error:
            raise ImportError("This needs the envpool extra: run `pip install envpool`.") from error

        if task not in (known := envpool.list_all_envs()):
            close = " or ".join(difflib.get_close_matches(task, known, n=2, cutoff=0))
            raise ValueError(f"EnvPool has no task {task!r}. Try {close}.")
        own = {"num_threads": min(num_envs, torch.get_num_threads()), **(kwargs or {})}
        if max_steps is not None and max_steps > envpool.make_spec(task).config.max_episode_steps:
            own["max_episode_steps"] = max_steps
        self._task, self._options = task, own | {"num_envs": num_envs}
        super().__init__(self._pool(0), max_steps=max_steps, **options)

    def _pool(self, seed: int) -> Any:
        import envpool

        seeds = (spread_seeds(seed, self._options["num_envs"]) >> 1).tolist()
        pool = envpool.make_gymnasium(self._task, seed=seeds, **self._options)
        _open_bounds(pool.single_observation_space)
        return pool

    def _honours_reset_mask(self) -> bool:
        return True

    def _reset_all(self, seed: int | None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:  # A pool takes its seeds only as it is made.
            self.vector_env.close()
            self.vector_env = self._pool(seed)
        return self.vector_env.reset()


def _open_bounds(space: spaces.Space) -> None:
    """EnvPool writes "no lower bound" as the smallest positive float."""
    for part in space.values() if isinstance(space, spaces.Dict) else ():
        _open_bounds(part)
    if isinstance(space, spaces.Box) and space.dtype.kind == "f":
        space.low[space.low == np.finfo(space.dtype).tiny] = -np.inf
