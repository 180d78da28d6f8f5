"""The tasks of `suite.py` that no package registers. They were fixed before any tuning."""

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class DeepSea(gymnasium.Env):
    """Only going right at every step finds the treasure (Osband et al. 2020, arXiv:1908.03568).

    The agent sinks one row at each step, and sees the board with a 1 at its own cell. Going right
    costs ``0.01 / size``. Which action does so is drawn for each cell, alike in every copy.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.observation_space, self.action_space = Box(0, 1, (size, size)), Discrete(2)
        self.rightward = np.random.default_rng(size).integers(2, size=(size, size))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.row = self.column = 0
        return self._board(), {}

    def step(self, action: int) -> Step:
        goes_right = bool(action == self.rightward[self.row, self.column])
        self.column = self.column + 1 if goes_right else max(0, self.column - 1)
        self.row += 1
        found = self.column == self.size
        reward = found - goes_right * 0.01 / self.size
        return self._board(), reward, self.row == self.size, False, {"is_success": found}

    def _board(self) -> np.ndarray:
        board = np.zeros((self.size, self.size), np.float32)
        if self.row < self.size:
            board[self.row, self.column] = 1
        return board


class _Walk(gymnasium.Env):
    """Four moves on a map, from its ``S``. A ``#`` is a wall."""

    rows: tuple[str, ...]
    action_space = Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.y, self.x = divmod("".join(self.rows).index("S"), len(self.rows[0]))
        self.steps, self.has_key = 0, False
        return self._seen(), {}

    def _move(self, action: int) -> str:
        """Return the sign that the agent then stands on."""
        x, y = self.x + (1, 0, -1, 0)[action], self.y + (0, 1, 0, -1)[action]
        if self.rows[y][x] != "#":
            self.x, self.y = x, y
        self.steps += 1
        return self.rows[self.y][self.x]

    def _seen(self) -> np.ndarray:
        return np.array([self.x, self.y], np.float32)


class TollRoad(_Walk):
    """Each step costs 1, and the goal gives 200. A pit ends the episode, and so the costs too."""

    rows = (
        "###############",
        "#S...........O#",
        "#.....O.......#",
        "###########..##",
        "#.............#",
        "#O.......O....#",
        "##..###########",
        "#.............#",
        "#.....O.....G.#",
        "###############",
    )
    observation_space = Box(0, 14, (2,))

    def step(self, action: int) -> Step:
        sign = self._move(action)
        return self._seen(), 200.0 * (sign == "G") - 1, sign in "GO", False, _success(sign == "G")


class NoisyVault(_Walk):
    """Fetch the key, and bring it to the vault beyond the start, for a reward of 0.01.

    The agent sees its position, whether it has the key, a clock, and four entries of pure noise.
    """

    rows = (
        "###################",
        "#..V..#.....#.....#",
        "#.....#.....#...K.#",
        "#.....#.....#.....#",
        "#.....#.....#.....#",
        "###.#####.#####.###",
        "#.....#.....#.....#",
        "#.................#",
        "#.S...#.....#.....#",
        "#.....#.....#.....#",
        "###################",
    )
    observation_space = Box(-np.inf, np.inf, (8,))

    def step(self, action: int) -> Step:
        sign = self._move(action)
        self.has_key |= sign == "K"
        is_open = self.has_key and sign == "V"
        return self._seen(), 0.01 * is_open, is_open, False, _success(is_open)

    def _seen(self) -> np.ndarray:
        noise = self.np_random.normal(size=4)
        return np.array([self.x, self.y, self.has_key, self.steps / 200, *noise], np.float32)


def _success(has_succeeded: bool) -> dict[str, bool]:
    return {"is_success": has_succeeded}


def far_point_maze(**options: Any) -> gymnasium.Env:
    """Gymnasium-Robotics' large maze, from one corner to the opposite one, where it ends."""
    from gymnasium_robotics.envs.maze.maps import LARGE_MAZE
    from gymnasium_robotics.envs.maze.point_maze import PointMazeEnv

    cells: list[list[Any]] = copy.deepcopy(LARGE_MAZE)
    cells[1][1], cells[7][10] = "r", "g"
    return PointMazeEnv(cells, continuing_task=False, **options)


for _size in (20, 30):
    gymnasium.register(
        f"DeepSea{_size}-v0", f"{__name__}:DeepSea", max_episode_steps=_size, kwargs={"size": _size}
    )
gymnasium.register("TollRoad-v0", f"{__name__}:TollRoad", max_episode_steps=200)
gymnasium.register("NoisyVault-v0", f"{__name__}:NoisyVault", max_episode_steps=200)
gymnasium.register("FarPointMaze-v0", far_point_maze, max_episode_steps=800)
