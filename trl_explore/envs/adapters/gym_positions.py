"""Where the agent is, in the Gymnasium envs that are known to have a position."""

from typing import Any

import gymnasium
import numpy as np

from trl_explore.envs.notes import Grid

_CAR_BINS = 32


def _family(env: Any) -> str | None:
    """By class names, so that no package has to be imported."""
    names = {kind.__name__ for kind in type(env).__mro__}
    families = {"MiniGridEnv": "grid", "PointMazeEnv": "maze", "MountainCarEnv": "car"}
    families["Continuous_MountainCarEnv"] = "car"
    return next((family for name, family in families.items() if name in names), None)


def grid_of(env: gymnasium.Env) -> Grid | None:
    base: Any = env.unwrapped
    if (family := _family(base)) == "grid":
        return Grid.of_squares(base.width, base.height)
    if family == "maze":
        maze, side = base.maze, base.maze.maze_size_scaling
        free = sum(cell != 1 for row in maze.maze_map for cell in row)
        low, counts = (-maze.x_map_center, -maze.y_map_center), (maze.map_width, maze.map_length)
        return Grid(("x", "y"), low, (side, side), counts, free)
    if family == "car":
        low = (base.min_position, -base.max_speed)
        spans = (base.max_position - base.min_position, 2 * base.max_speed)
        width = (spans[0] / _CAR_BINS, spans[1] / _CAR_BINS)
        return Grid(("position", "velocity"), low, width, (_CAR_BINS,) * 2, _CAR_BINS**2)
    return None


def position_reader(env: gymnasium.Env) -> Any:
    """Return a function of the unwrapped env, or None if it has no position."""
    return {"grid": _in_grid, "maze": _in_maze, "car": _of_car}.get(_family(env.unwrapped) or "")


def _in_grid(env: Any) -> tuple[float, float]:
    return tuple(env.agent_pos)


def _in_maze(env: Any) -> tuple[float, float]:
    return tuple(env.point_env.data.qpos[:2])


def _of_car(env: Any) -> tuple[float, float]:
    return tuple(np.ravel(env.state))
