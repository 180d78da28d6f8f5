"""MiniHack's tasks, made to keep Gymnasium's promises (Samvelyan et al. 2021, arXiv:2109.13202)."""

import functools
import importlib
import importlib.metadata
import importlib.resources
import importlib.util
import math
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.seeding import np_random
from gymnasium.wrappers import TimeLimit

PREFIX = "MiniHack-"
TRAIL = "trail_crop"

_ALWAYS_READ = {"glyphs", "chars", "blstats", "message", "program_state", "internal", "tty_cursor"}
_MAP = (21, 79)
_COLUMNS_DRAWN = 31  # Around the agent.


def import_minihack() -> Any:
    """It takes one function from ``pkg_resources``, which setuptools no longer has."""
    if not all(map(importlib.util.find_spec, ("minihack", "nle"))):
        raise ImportError("This needs the minihack extra: run `pip install minihack`.")
    if "minihack" not in sys.modules:

        def resource_filename(package: str, name: str) -> str:
            return str(importlib.resources.files(package) / name)

        real = sys.modules.get("pkg_resources")
        sys.modules["pkg_resources"] = real or SimpleNamespace(resource_filename=resource_filename)  # type: ignore[assignment]
        try:
            layouts: Any = importlib.import_module("minihack.envs.minigrid")
            layouts.gym = SimpleNamespace(make=_make_layouts)
        finally:
            if real is None:
                del sys.modules["pkg_resources"]
    return sys.modules["minihack"]


def _make_layouts(name: str, **size: int) -> gymnasium.Env:
    """MiniHack 1.0.2 passes a size that MiniGrid's crossings refuse, as they have their own."""
    return gymnasium.make(name, **({} if "Crossing" in name else size))  # type: ignore[arg-type]


def make(
    env_id: str, *, steps_per_level: int = 0, lean: bool = False, **kwargs: Any
) -> gymnasium.Env:
    """Do as ``gymnasium.make`` does. Its time limit truncates, and does not terminate.

    With ``lean``, no caller may ask the game for entries that are not in its observation.
    """
    import_minihack()
    limit = kwargs.pop("max_episode_steps", None)
    kwargs.pop("render_mode", None)
    if has_trail := TRAIL in kwargs.get("observation_keys", ()):
        kwargs["observation_keys"] = [x for x in kwargs["observation_keys"] if x != TRAIL]
    # NetHack's luck and messages follow the moon, which it otherwise reads from today's date.
    game: Any = gymnasium.make(env_id, **{"fix_moon_phase": True} | kwargs).unwrapped
    limit, game._max_episode_steps = limit or game._max_episode_steps, math.inf
    if lean and importlib.metadata.version("nle").startswith("1.3."):
        _spare_work(game)
    env = MiniHackEnv(game, steps_per_level)
    return TimeLimit(Trail(env) if has_trail else env, limit)


def _spare_work(game: Any) -> None:
    """Half of a step goes to unread entries and to padding the map, and of a reset to a script."""
    events = getattr(game.reward_manager, "events", [game.reward_manager])
    by_message = import_minihack().reward_manager.MessageEvent
    reads_no_more = all(x is None or type(x) is by_message for x in events)
    if type(game).__module__.startswith("minihack.") and reads_no_more:
        read = {name.removesuffix("_crop") for name in game.observation_space} | _ALWAYS_READ
        buffers = {name: x for name, x in game.nethack._obs_buffers.items() if name in read}
        game.nethack._pynethack.set_buffers(**buffers)
        # Each step copies these twice, and an empty list is the cheapest thing to copy.
        game.nethack._obs = tuple(buffers.get(x, []) for x in game._observation_keys)
    if (side := game.obs_crop_h) == game.obs_crop_w:
        game._crop_observation = functools.partial(_crop, side=side, pad=game.obs_crop_pad)
    if hasattr(game, "minigrid_env"):
        game.update = functools.partial(_compile_level, folder=Path(game.nethack._vardir))


def _compile_level(level: str, *, folder: Path) -> None:
    """Do as MiniHack's shell script does, with two processes in place of its seven."""
    tools, parts = Path(import_minihack().base.HACKDIR), folder / "lib"
    (source := folder / "mylevel.des").write_text(level)
    subprocess.run([tools / "lev_comp", source], cwd=parts, check=True)
    subprocess.run([tools / "dlb", "cf", "../new", *os.listdir(parts)], cwd=parts, check=True)
    (folder / "new").replace(folder / "nhdat")


def _crop(cells: np.ndarray, place: Any, *, side: int, pad: int) -> np.ndarray:
    left, top = (int(x) - side // 2 for x in place)
    seen = cells[max(top, 0) : top + side, max(left, 0) : left + side]
    crop = np.full((side, side, *cells.shape[2:]), pad, cells.dtype)
    crop[max(-top, 0) :, max(-left, 0) :][: seen.shape[0], : seen.shape[1]] = seen
    return crop


class MiniHackEnv(gymnasium.Wrapper):
    """A seed fixes the game, ``info`` has ``is_success``, and it renders NetHack's tiles.

    NetHack blanks the screen as a game ends. A success keeps its true last observation, since the
    game is not quit before the reset. After a death, the last observation repeats the one before.

    Args:
        env: a MiniHack task, without wrappers.
        steps_per_level: a task that compiles a new level at each reset, which takes as long as
            a hundred steps, keeps each level until it has been played for this many.
    """

    env: Any

    def __init__(self, env: gymnasium.Env, steps_per_level: int = 0) -> None:
        super().__init__(env)
        self.metadata = {"render_modes": ["rgb_array"]}
        self.env._quit_game = lambda *_: None
        self._steps_per_level, self._played = steps_per_level, math.inf
        self._seeds = np_random()[0]
        self._tiles: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        game, base = self.env, import_minihack().MiniHack
        if seed is not None:
            self._seeds, self._played = np_random(seed)[0], math.inf
            if hasattr(game, "minigrid_env"):  # It lays the levels out.
                game.minigrid_env.reset(seed=seed)
        base.seed(game, *self._seeds.integers(2**62, size=2).tolist(), reseed=False)
        is_kept = self._played < self._steps_per_level and hasattr(game, "minigrid_env")
        observation, info = base.reset(game) if is_kept else game.reset()
        self._played = self._played if is_kept else 0
        return self._kept(observation), info

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._played += 1
        status, statuses = info["end_status"], self.env.StepStatus
        info["is_success"] = status == statuses.TASK_SUCCESSFUL
        observation = self._shown if status == statuses.DEATH else self._kept(observation)
        return observation, reward, terminated, truncated, info

    def _kept(self, observation: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The game writes each step into the same arrays."""
        self._shown = {name: value.copy() for name, value in observation.items()}
        game = self.env
        self._glyphs = game.last_observation[game._glyph_index].copy()
        self.place = game.last_observation[game._blstats_index][:2].tolist()
        return self._shown

    def render(self) -> np.ndarray:
        tiles = import_minihack().tiles
        self._tiles = self._tiles or tiles.GlyphMapper()
        left = np.clip(self.place[0] - _COLUMNS_DRAWN // 2, 0, _MAP[1] - _COLUMNS_DRAWN)
        return self._tiles.to_rgb(self._glyphs[:, left : left + _COLUMNS_DRAWN])


class Trail(gymnasium.ObservationWrapper):
    """Add ``trail_crop``, which is ``1 - 2^-n`` in each nearby cell that has had ``n`` visits.

    It shows a policy what an episodic bonus remembers (Castanyer et al. 2024, arXiv:2310.18144).
    """

    env: Any

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._game, self._visited = env.unwrapped, np.zeros(_MAP, np.float32)
        trail = gymnasium.spaces.Box(0, 1, (self._game.obs_crop_h,) * 2)
        self.observation_space = gymnasium.spaces.Dict({**env.observation_space, TRAIL: trail})

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._visited.fill(0)
        return super().reset(**options)

    def observation(self, observation: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        column, row = place = self.env.place
        self._visited[row, column] = (self._visited[row, column] + 1) / 2
        return observation | {TRAIL: _crop(self._visited, place, side=self._game.obs_crop_h, pad=0)}
