"""Layouts from the `minigrid` package's own generators, stepped as one batch in torch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_explore.envs.minigrid.backends import Backend, Outcome, picture_of
from trl_explore.envs.minigrid.rules import (
    EMPTY,
    GREY_WALL,
    MARGIN,
    VIEW,
    GridRules,
    GridState,
    codes_of,
    packed,
)
from trl_explore.envs.supply import Supply
from trl_explore.functional.masks import select

# The classes whose `step` the rules follow, each with its attribute that holds the target.
_TARGETS = {"MiniGridEnv": "", "UnlockEnv": "door"} | dict.fromkeys(
    ("KeyCorridorEnv", "ObstructedMazeEnv", "UnlockPickupEnv", "BlockedUnlockPickupEnv"), "obj"
)


def _rules_of(env: Any) -> str:
    return type(env).step.__qualname__.removesuffix(".step")


def steps_in_torch(env: Any) -> bool:
    """A user's subclass may change any rule, and so never does."""
    is_stock = type(env).__module__.startswith("minigrid.envs.")
    return is_stock and _rules_of(env) in _TARGETS and env.agent_view_size == VIEW


class InTorch(Backend):
    """Copies of the task that ``env`` is one of. It is kept to generate layouts, and to draw.

    Attributes:
        rules: step and observe the ``state``.
        state: its tensors are changed in place.
        layouts: the next episodes' first states.
    """

    view_shape, num_actions = (VIEW, VIEW, 3), 7

    def __init__(self, env: Any, num_envs: int, device: torch.device) -> None:
        self._env = env
        self.size, self.max_steps = (env.width, env.height), env.max_steps
        self.rules = GridRules(env.width, env.max_steps, env.see_through_walls).to(device)
        shape = (env.height + 2 * MARGIN, self.rules.stride)
        self._inside = np.arange(np.prod(shape)).reshape(shape)[MARGIN:-MARGIN, MARGIN:-MARGIN]
        self._empty = np.full(np.prod(shape), GREY_WALL, np.int32)
        self._empty[self._inside] = EMPTY
        blank = self._as_state([(self._empty, self._inside[0, 0], 0)] * num_envs)
        self.state = GridState(*(part.to(device) for part in blank))
        self.layouts = Supply(self._new_layout, 1, device)

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self.layouts.clear()

    def _new_layout(self, _: torch.Generator) -> GridState:
        return self._as_state([self._layout()])

    def _layout(self) -> tuple[np.ndarray, int, int]:
        """Do what the package's ``reset`` does, short of its slow first observation."""
        env, grid = self._env, self._empty.copy()
        env.np_random = np.random.default_rng(self._next_seed())
        env.agent_pos, env.agent_dir = (-1, -1), -1
        env._gen_grid(env.width, env.height)
        target = getattr(env, _TARGETS[_rules_of(env)], None)
        things = env.grid.grid
        # A task may share one object between all of its walls.
        known = {thing: packed(thing, target) for thing in set(things)}
        grid[self._inside.ravel()] = list(map(known.__getitem__, things))
        return grid, self._inside[env.agent_pos[1], env.agent_pos[0]], env.agent_dir

    @staticmethod
    def _as_state(layouts: list[tuple[np.ndarray, int, int]]) -> GridState:
        grid, place, direction = (torch.from_numpy(np.array(x)) for x in zip(*layouts, strict=True))
        carried = torch.full_like(place, EMPTY, dtype=grid.dtype)
        return GridState(grid, place, direction.long(), carried, torch.zeros_like(place))

    def restart(self, rows: Tensor) -> Tensor:
        for own, first in zip(self.state, self.layouts.take(rows), strict=True):
            own.copy_(select(rows, first, own))
        return self.rules.observe(self.state)

    def step(self, action: Tensor) -> Outcome:
        after, reward, terminated, truncated = self.rules.step(self.state, action)
        self._become(after)
        return self.rules.observe(after), reward, terminated, truncated

    def _become(self, state: GridState) -> None:
        for own, part in zip(self.state, state, strict=True):
            own.copy_(part)

    def place(self) -> Tensor:
        place, stride = self.state.place, self.rules.stride
        return torch.stack([place % stride, place // stride], 1) - MARGIN

    def draw(self) -> np.ndarray:
        from minigrid.core.grid import Grid
        from minigrid.core.world_object import WorldObj

        env, grid = self._env, self.state.grid[0].cpu().numpy()[self._inside].flatten()
        env.grid = Grid(*self.size)
        env.grid.grid = [WorldObj.decode(*codes_of(cell)) for cell in grid.tolist()]
        env.agent_pos, env.agent_dir = self.place()[0].tolist(), int(self.state.direction[0])
        return picture_of(env)

    def snapshot(self) -> dict[str, Any]:
        state = {name: part.clone() for name, part in self.state._asdict().items()}
        begun = self._episodes - len(self.layouts)  # The others are made again from their seeds.
        return {"seed": self._seed, "episodes": begun, "state": state}

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        self.layouts.clear()
        self._become(GridState(**snapshot["state"]))
