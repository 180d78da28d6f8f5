"""Craftax, with its achievements and its renderer (Matthews et al. 2024, arXiv:2402.16801)."""

import functools
import importlib
import importlib.util
import sys
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from trl_explore.envs.adapters.crafter import ACHIEVEMENTS
from trl_explore.envs.adapters.gymnax import GymnaxSimulators, import_jax

TASKS = tuple(
    f"Craftax{game}-{view}-v1" for game in ("-Classic", "") for view in ("Symbolic", "Pixels")
)
_PIXELS_OF_A_BLOCK = 16


class CraftaxSimulators(GymnaxSimulators):
    """Copies of Craftax, to give to ``UserEnv``. It needs the ``craftax`` extra.

    Each achievement is a key of ``info`` that is always logged. At an episode's end it is 100 if
    the episode unlocked it, so its mean is a percentage.

    Args:
        task: one of ``TASKS``.
        num_envs: how many copies.
        **options: the other arguments of :class:`GymnaxSimulators`.
    """

    def __init__(self, task: str = TASKS[0], num_envs: int = 1, **options: Any) -> None:
        if task not in TASKS:
            raise ValueError(f"Craftax has no task {task!r}: it has {', '.join(TASKS)}.")
        if importlib.util.find_spec("craftax") is None:
            raise ImportError("This needs the craftax extra: run `pip install craftax`.")
        import_jax()
        self._game = "craftax.craftax_classic" if "Classic" in task else "craftax.craftax"
        self._render: Any = None
        with redirect_stdout(sys.stderr):  # It tells of its textures.
            make = importlib.import_module("craftax.craftax_env").make_craftax_env_from_name
            super().__init__(functools.partial(make, task, auto_reset=False), num_envs, **options)
        self.can_draw = True
        achievements = importlib.import_module(f"{self._game}.constants").Achievement
        self.info_keys = [ACHIEVEMENTS + x.name.lower() for x in achievements]

    def draw(self) -> np.ndarray:
        jax = import_jax()
        if self._render is None:
            renderer = importlib.import_module(f"{self._game}.renderer")
            with redirect_stdout(sys.stderr):
                render = renderer.make_craftax_pixel_renderer(_PIXELS_OF_A_BLOCK)
            self._render = jax.jit(lambda states: render(jax.tree.map(lambda x: x[0], states)))
        return np.asarray(self._render(self.vector_env.carried[1])).clip(0, 255).astype(np.uint8)
