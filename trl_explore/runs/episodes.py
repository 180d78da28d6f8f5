"""Evaluating a policy on whole episodes, and drawing one of them."""

import os
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite
from torchrl.envs import EnvBase

from trl_explore.envs import EnvError, Labyrinth, TaskBatch
from trl_explore.envs.adapters.crafter import ACHIEVEMENTS, crafter_score
from trl_explore.envs.batched import BatchedEnv
from trl_explore.modules.specs import ImageSpec, entries_of
from trl_explore.runs.compile.accelerator import Step
from trl_explore.runs.measures.info import InfoTally, keys_to_log
from trl_explore.runs.metrics import reward_and_end
from trl_explore.runs.progress import say
from trl_explore.runs.states import randomness_set_aside
from trl_explore.transforms.keys import ELAPSED_KEY, next_key

_MOST_STEPS_DRAWN = 1000

_SECONDS_BETWEEN_LINES = 10


class Recording:
    """Follow a batched env's first copy from its reset to the end of its episode.

    No fault of a renderer costs a score, or passes unnoticed. An env without a renderer is shown by
    the first image of its observation. ``state`` is what its reset gave, or None to record nothing.

    Attributes:
        pictures: an image for each step, if the env can be rendered.
        fault: why there are none, if drawing failed.
        score: the return of the steps that were drawn.
        bonuses: each step's raw bonus, if there is one.
        openings: in a labyrinth, the maze.
        cells: in a labyrinth, where the agent was at each moment.
    """

    def __init__(self, env: EnvBase, state: TensorDictBase | None) -> None:
        self._env, self.is_over, self.score = env, state is None, 0.0
        self.fault: str | None = None
        self.pictures: list[np.ndarray] = []
        self.bonuses: list[float] = []
        self.cells: list[int] = []
        is_maze = isinstance(getattr(env, "base_env", env), Labyrinth)
        self.openings = env.openings[0].tolist() if is_maze else None
        if state is not None:
            self._look(state)

    def _look(self, state: TensorDictBase) -> None:
        try:
            picture = getattr(self._env, "draw", lambda: None)()
            if picture is None and not getattr(self._env, "draws_apart", False):
                picture = _image_in(self._env, state)
            if picture is not None or self.pictures:
                self.pictures.append(_as_rgb(picture, self.pictures))
        except Exception as error:  # A renderer may fail in any way.
            return self.give_up(error)
        if self.openings is not None:
            self.cells.append(int(self._env.position[0]))
        self.is_over = picture is None or len(self.pictures) > _MOST_STEPS_DRAWN

    def add(self, step: TensorDictBase, over: Tensor) -> None:
        if not self.is_over:
            self._look(step["next"])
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
    recording = Recording(env, None)
    try:
        with randomness_set_aside(), env.drawing():
            state = env.reset()
            recording = Recording(env, state)
            if not (recording.pictures or recording.fault):
                raise EnvError("render() gave nothing")
            while not recording.is_over:
                step = env.step(policy(state))
                recording.add(step, step["next", "done"])
                state = env.maybe_reset(env.step_mdp(step))
    except Exception as error:  # The scores are in, and nothing here may lose them.
        recording.give_up(error)
    return recording


def _image_in(env: EnvBase, state: TensorDictBase) -> np.ndarray | None:
    """Return the first env's first image. Of a stack, that is its newest frame or plane."""
    specs = entries_of(env.full_observation_spec_unbatched.get("observation", Composite()))
    for path in (path for path, spec in specs.items() if isinstance(spec, ImageSpec)):
        planes = state["observation", *path][0].cpu()
        planes = planes[-3:] if len(planes) % 3 == 0 else planes[-1:]
        return planes.movedim(0, -1).clamp(0, 1 if planes.is_floating_point() else 255).numpy()
    return None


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


@dataclass
class Evaluation:
    """Each episode's raw return and length, and a record of one of the first env's episodes.

    Attributes:
        discounted: each episode's discounted return, if a discount was given.
        tasks: in a ``TaskBatch``, which episodes were each task's.
        terminated: whether each episode ended by itself, and not at a time limit.
        info: each episode's ``success``, and its value of each chosen key, where the env gave them.
    """

    returns: Tensor
    lengths: Tensor
    first: Recording
    discounted: Tensor | None = None
    tasks: dict[str, Tensor] = field(default_factory=dict)
    terminated: Tensor | None = None
    info: dict[str, list[float]] = field(default_factory=dict)

    def figures(self) -> dict[str, Any]:
        figures = {
            "eval_return_mean": self.returns.mean().item(),
            "eval_return_std": self.returns.std(correction=0).item(),
            "eval_length_mean": self.lengths.mean().item(),
            "eval_episodes": len(self.returns),
        }
        if self.terminated is not None:
            figures["eval_terminated_share"] = self.terminated.double().mean().item()
        figures |= {f"eval_{name}": sum(x) / len(x) for name, x in self.info.items() if x}
        if rates := [x for name, x in figures.items() if ACHIEVEMENTS in name]:
            figures["eval_crafter_score"] = crafter_score(torch.tensor(rates, dtype=torch.float64))
        if self.discounted is not None:
            figures["eval_discounted_return_mean"] = self.discounted.mean().item()
        for kind, values in (("return", self.returns), ("discounted_return", self.discounted)):
            for name, own in self.tasks.items():
                if values is not None and own.any():
                    figures[f"eval_{kind}_{name}"] = values[own].mean().item()
        return figures


@torch.no_grad()
def evaluate(
    env: EnvBase,
    policy: Step,
    episodes: int,
    gamma: float | Tensor | None = None,
    *,
    record: bool = True,
    info_keys: Any = None,
) -> Evaluation:
    """Play ``episodes`` fresh episodes in a batched env.

    Each env plays a share that is fixed in advance. Taking the first episodes to finish would
    favour short ones. With ``gamma``, one for all envs or one for each, returns are also
    discounted: by ``("next", "elapsed")`` if the env gives it, and otherwise by steps.
    ``record`` says whether the first episode is rendered, or in a user's env one more episode. A
    long evaluation reports its progress. ``info_keys`` is as in the key ``env.info_keys``.
    """
    rows = torch.arange(env.batch_size[0], device=env.device)
    left = (rows < episodes % len(rows)) + episodes // len(rows)
    # Each env's return, steps, discounted return and time so far.
    sums, finished = torch.zeros(len(rows), 4, dtype=torch.float64, device=env.device), []
    state = env.reset()
    base = getattr(env, "base_env", env)
    is_apart = record and isinstance(base, BatchedEnv) and base.draws_apart
    first, told_at = Recording(env, state if record and not is_apart else None), time.monotonic()
    tally, info = InfoTally(keys_to_log(base, info_keys)), defaultdict[str, list[float]](list)
    while left.any():
        step = env.step(policy(state))
        reward, over = reward_and_end(step)
        said = base.said(list(tally.statistics)) if isinstance(base, BatchedEnv) else {}
        notes = {key: values.unsqueeze(1) for key, values in said.items()}
        for name, values in tally.add(notes, (over & (left > 0)).unsqueeze(1)).items():
            info[name] += values
        first.add(step, over)
        ones = torch.ones_like(reward)
        elapsed = step.get(next_key(ELAPSED_KEY), ones).flatten()
        weight = 1 if gamma is None else gamma ** sums[:, 3]
        sums += torch.stack([reward, ones, weight * reward, elapsed], dim=1)
        if over.any():
            counted = over & (left > 0)
            ended = step["next", "terminated"]
            finished.append(torch.cat([sums[:, :3], rows.unsqueeze(1), ended], dim=1)[counted])
            left, sums[over] = left - counted.long(), 0
        state = env.maybe_reset(env.step_mdp(step))
        if time.monotonic() - told_at > _SECONDS_BETWEEN_LINES:
            told_at, done, longest = (
                time.monotonic(),
                episodes - int(left.sum()),
                int(sums[:, 1].max()),
            )
            say(f"Evaluating: {done} of {episodes} episodes are over; one is at step {longest:,}.")
    first = record_apart(env, policy) if is_apart else first
    if record and not (first.pictures or first.fault):
        first.fault = "the env has no rgb_array renderer here, and its observation has no image"
    if first.fault is not None:
        say(f"The episode is not drawn: {first.fault}.")
    returns, lengths, discounted, played_by, terminated = torch.cat(finished).cpu().unbind(1)
    names = list(base.tasks) if isinstance(base, TaskBatch) else []
    tasks = {name: played_by % len(names) == place for place, name in enumerate(names)}
    discounted_returns = None if gamma is None else discounted
    return Evaluation(
        returns, lengths, first, discounted_returns, tasks, terminated.bool(), dict(info)
    )
