"""What is known of particular Gymnasium envs: MiniGrid's codes, and where some agents are."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from trl_explore.envs.notes import Grid

Position = tuple[float, float]

_MINIGRID = "minigrid.minigrid_env.MiniGridEnv"
_MAZE = "gymnasium_robotics.envs.maze.point_maze.PointMazeEnv"
_CARS = (
    "gymnasium.envs.classic_control.mountain_car.MountainCarEnv",
    "gymnasium.envs.classic_control.continuous_mountain_car.Continuous_MountainCarEnv",
)
_CAR_BINS = 32


def is_a(value: Any, *classes: str) -> bool:
    """Do as ``isinstance`` does, for classes that are given by their full names.

    Nothing is imported, since an env's own package is loaded already.
    """
    named = (name.rpartition(".")[::2] for name in classes)
    return any(isinstance(value, getattr(sys.modules.get(x), name, ())) for x, name in named)


def minigrid_codes() -> list[int]:
    """Return the largest code of an object, a colour and a state."""
    largest = [10, 5, 2]
    # A task with objects of its own has added them to MiniGrid's tables by now.
    if (tables := sys.modules.get("minigrid.core.constants")) is not None:
        for channel, name in enumerate(("OBJECT_TO_IDX", "COLOR_TO_IDX", "STATE_TO_IDX")):
            largest[channel] = max(largest[channel], *getattr(tables, name).values())
    return largest


def largest_codes(layers: list[Any], shape: tuple[int, ...]) -> list[int] | None:
    """Return each channel's largest code, if bytes of this shape are a grid of MiniGrid's.

    Args:
        layers: the env's wrappers, and last the env itself.
        shape: that of one of its entries, which MiniGrid declares as if it were pixels.
    """

    def has(*wrappers: str) -> bool:
        return any(is_a(x, f"minigrid.wrappers.{name}") for x in layers for name in wrappers)

    if not is_a(layers[-1], _MINIGRID) or has("RGBImgObsWrapper", "RGBImgPartialObsWrapper"):
        return None
    largest, sides = minigrid_codes(), [(vars(x).get("agent_view_size"),) * 2 for x in layers]
    if has("FullyObsWrapper"):
        sides = [(layers[-1].width, layers[-1].height)]
        largest[2] = max(largest[2], 3)  # The agent's direction.
    if has("OneHotPartialObsWrapper"):
        largest = [1] * shape[-1]
    return largest if shape[-3:] in [(*own, len(largest)) for own in sides] else None


def positions_of(env: Any) -> tuple[Grid, Callable[[Any], Position]] | tuple[None, None]:
    """Return the cells of an unwrapped env, and the function of it that says where its agent is."""
    if is_a(env, _MINIGRID):
        return Grid.of_squares(env.width, env.height), _in_grid
    if is_a(env, _MAZE):
        maze, side = env.maze, env.maze.maze_size_scaling
        free = sum(cell != 1 for row in maze.maze_map for cell in row)
        low, counts = (-maze.x_map_center, -maze.y_map_center), (maze.map_width, maze.map_length)
        return Grid(("x", "y"), low, (side, side), counts, free), _in_maze
    if is_a(env, *_CARS):
        low, counts = (env.min_position, -env.max_speed), (_CAR_BINS, _CAR_BINS)
        width = ((env.max_position - env.min_position) / _CAR_BINS, 2 * env.max_speed / _CAR_BINS)
        return Grid(("position", "velocity"), low, width, counts, _CAR_BINS**2), _of_car
    return None, None


def _in_grid(env: Any) -> Position:
    return tuple(env.agent_pos)


def _in_maze(env: Any) -> Position:
    return tuple(env.point_env.data.qpos[:2])


def _of_car(env: Any) -> Position:
    return tuple(np.ravel(env.state))
