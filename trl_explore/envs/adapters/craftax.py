"""Craftax, with its achievements and its renderer (Matthews et al. 2024, arXiv:2402.16801)."""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from gymnasium import spaces

from trl_explore.envs.adapters.crafter import ACHIEVEMENTS
from trl_explore.envs.adapters.gymnax import GymnaxSimulators, import_jax

TASKS = tuple(
    f"Craftax{game}-{view}-v1" for game in ("-Classic", "") for view in ("Symbolic", "Pixels")
)
_PIXELS_OF_A_BLOCK = 16
_VIEW, _BLOCKS, _CREATURES, _COUNTERS, _LEVELS = (7, 9), 17, 4, 16, 10
_MAP = _VIEW[0] * _VIEW[1] * (_BLOCKS + _CREATURES)  # The floats that come before the counters.


class CraftaxSimulators(GymnaxSimulators):
    """Copies of Craftax, to give to ``UserEnv``. It needs the ``craftax`` extra.

    Each achievement is a key of ``info`` that is always logged. At an episode's end it is 100 if
    the episode unlocked it, so its mean is a percentage.

    Args:
        task: one of ``TASKS``.
        num_envs: how many copies.
        tiles: whether Classic's 1,345 symbolic floats come as 145 integers. ``"map"`` has each
            cell's block and creature. ``"status"`` has the inventory, the four needs, the
            direction, the light in ten levels, and whether the player sleeps.
        **options: the other arguments of :class:`GymnaxSimulators`.
    """

    def __init__(
        self, task: str = TASKS[0], num_envs: int = 1, *, tiles: bool = False, **options: Any
    ) -> None:
        if task not in TASKS:
            raise ValueError(f"Craftax has no task {task!r}: it has {', '.join(TASKS)}.")
        if tiles and task != TASKS[0]:
            raise ValueError(f"Only {TASKS[0]} can be given as tiles, and not {task}.")
        if importlib.util.find_spec("craftax") is None:
            raise ImportError("This needs the craftax extra: run `pip install craftax`.")
        import_jax()
        self._game = "craftax.craftax_classic" if "Classic" in task else "craftax.craftax"
        self._render: Any = None
        with redirect_stdout(sys.stderr):  # It tells of its textures.
            make = importlib.import_module("craftax.craftax_env").make_craftax_env_from_name
            build = functools.partial(make, task, auto_reset=False)
            in_tiles = functools.partial(_InTiles, build)
            super().__init__(in_tiles if tiles else build, num_envs, **options)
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


class _InTiles:
    """Craftax-Classic, with its symbolic observation turned back into integers."""

    def __init__(self, build: Callable, **kwargs: Any) -> None:
        self.env = env = build(**kwargs)
        self.default_params, self.action_space = env.default_params, env.action_space

    def observation_space(self, params: Any) -> spaces.Dict:
        highest = np.broadcast_to(np.array([_BLOCKS - 1, _CREATURES], np.uint8), (*_VIEW, 2))
        status = spaces.MultiDiscrete([_LEVELS] * _COUNTERS + [4, _LEVELS, 2])
        return spaces.Dict(map=spaces.Box(0 * highest, highest, dtype=np.uint8), status=status)

    def reset_env(self, *given: Any) -> Any:
        seen, state = self.env.reset_env(*given)
        return craftax_tiles(seen), state

    def step_env(self, *given: Any) -> Any:
        seen, *others = self.env.step_env(*given)
        return craftax_tiles(seen), *others


def craftax_tiles(seen: Any) -> dict[str, Any]:
    """Return one symbolic observation of Craftax-Classic as ``env.tiles=true`` gives it."""
    jnp = import_jax().numpy
    cells, counters, facing, light, sleeps = jnp.split(seen, np.cumsum([0, _COUNTERS, 4, 1]) + _MAP)
    blocks, creatures = jnp.split(cells.reshape(*_VIEW, -1), [_BLOCKS], axis=-1)
    ids = blocks.argmax(-1), (creatures * jnp.arange(1, _CREATURES + 1)).max(-1)
    levels = (counters * _LEVELS).round(), facing.argmax()[None], light * _LEVELS, sleeps
    status = jnp.concatenate(levels).clip(0, _LEVELS - 1)
    return {"map": jnp.stack(ids, -1).astype("uint8"), "status": status.astype("int32")}
