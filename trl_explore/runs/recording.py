"""Drawing an episode, so that no fault of a renderer costs a score or passes unnoticed."""

import os
import sys
from typing import Any

import numpy as np
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from trl_explore.envs import EnvError, Labyrinth
from trl_explore.runs.compile.accelerator import Step
from trl_explore.runs.states import randomness_set_aside

_MOST_STEPS_DRAWN = 1000


class Recording:
    """Follow a batched env's first copy from its reset to the end of its episode.

    Attributes:
        pictures: an image for each step, if the env can be rendered.
        fault: why there are none, if drawing failed.
        score: the return of the steps that were drawn.
        bonuses: each step's raw bonus, if there is one.
        openings: in a labyrinth, the maze.
        cells: in a labyrinth, where the agent was at each moment.
    """

    def __init__(self, env: EnvBase, wanted: bool = True) -> None:
        self._env, self.is_over, self.score = env, not wanted, 0.0
        self.fault: str | None = None
        self.pictures: list[np.ndarray] = []
        self.bonuses: list[float] = []
        self.cells: list[int] = []
        is_maze = isinstance(getattr(env, "base_env", env), Labyrinth)
        self.openings = env.openings[0].tolist() if is_maze else None
        if wanted:
            self._look()

    def _look(self) -> None:
        try:
            picture = getattr(self._env, "draw", lambda: None)()
            if picture is not None or self.pictures:
                self.pictures.append(_as_rgb(picture, self.pictures))
        except Exception as error:  # A renderer may fail in any way.
            return self.give_up(error)
        if self.openings is not None:
            self.cells.append(int(self._env.position[0]))
        self.is_over = picture is None or len(self.pictures) > _MOST_STEPS_DRAWN

    def add(self, step: TensorDictBase, over: Tensor) -> None:
        if not self.is_over:
            self._look()
            self.score += step["next", "reward"][0].item()
            if (bonus := step.get(("next", "intrinsic_reward_raw"), None)) is not None:
                self.bonuses.append(bonus[0].item())
            self.is_over |= bool(over[0])

    def give_up(self, error: Exception) -> None:
        text = str(error) if isinstance(error, EnvError) else f"{type(error).__name__}: {error}"
        self.pictures, self.is_over = [], True
        self.fault = " ".join(text.split())[:200].rstrip(".")
        has_display = {"DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"} & os.environ.keys()
        if "mujoco" in sys.modules and sys.platform == "linux" and not has_display:
            self.fault += ". Without a display, MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa"


def record_apart(env: EnvBase, policy: Step) -> Recording:
    """Play and draw one episode, with the renderer in a process of its own."""
    recording = Recording(env, wanted=False)
    try:
        with randomness_set_aside(), env.drawing():
            state = env.reset()
            recording = Recording(env)
            if not (recording.pictures or recording.fault):
                raise EnvError("render() gave nothing")
            while not recording.is_over:
                step = env.step(policy(state))
                recording.add(step, step["next", "done"])
                state = env.maybe_reset(env.step_mdp(step))
    except Exception as error:  # The scores are in, and nothing here may lose them.
        recording.give_up(error)
    return recording


def _as_rgb(picture: Any, earlier: list[np.ndarray]) -> np.ndarray:
    """Return a copy as ``[H, W, 3]`` bytes. Grey, RGBA and floats in [0, 1] are converted."""
    pixels = np.atleast_3d(np.array(picture))
    is_plane = np.ndim(picture) in (2, 3) and pixels.size and pixels.shape[2] in (1, 3, 4)
    if not is_plane or pixels.dtype.kind not in "biuf":
        shape = list(np.shape(picture))
        raise EnvError(f"render() gave a {type(picture).__name__} of shape {shape}, not [H, W, 3]")
    if pixels.dtype.kind in "bf" and pixels.max() <= 1:
        pixels = pixels * 255.0
    if not (pixels.min() >= 0 and pixels.max() <= 255):
        raise EnvError(f"render() gave values from {pixels.min()} to {pixels.max()}")
    pixels = np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)).astype(np.uint8, order="C")
    if earlier and pixels.shape != earlier[0].shape:
        raise EnvError(f"render() gave {list(pixels.shape)} after {list(earlier[0].shape)}")
    return pixels
