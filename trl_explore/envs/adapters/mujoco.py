"""Gymnasium's MuJoCo tasks with variable gaps. It needs the ``mujoco`` extra."""

import functools
import math
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor

from trl_explore.modules.ode.rules import Rules, never


class _Task(NamedTuple):
    longest_gap: int
    control_cost: float
    alive_bonus: float = 0.0
    fastest: float = math.inf


TASKS = {
    "HalfCheetah": _Task(9, 0.1),
    "Swimmer": _Task(7, 1e-4),
    "Hopper": _Task(7, 1e-3, alive_bonus=1.0, fastest=10.0),
}
_TIME_LIMIT = 10_000


def _reward(
    task: _Task, tick: float, before: Tensor, action: Tensor, after: Tensor, elapsed: Tensor
) -> Tensor:
    speed = (after[..., -1] - before[..., -1]) / (elapsed * tick)
    return speed - task.control_cost * action.square().sum(-1) + task.alive_bonus


def _has_fallen(observation: Tensor) -> Tensor:
    height, angle, others = observation[..., 0], observation[..., 1], observation[..., 1:-1]
    return ~((height > 0.7) & (angle.abs() < 0.2) & (others.abs() < 100).all(-1))


class VariableGaps(gymnasium.Wrapper):
    """Hold each action of HalfCheetah, Swimmer or Hopper for a varying number of physics steps.

    The gap is ``round(A cos(20 pi |v|) + A + 1)`` ticks, with ``v`` the velocities before the step
    and ``A`` 4 for HalfCheetah and 3 otherwise (Du et al. 2020). It is in ``info["elapsed"]``. The
    observation is the positions without the root's x, the velocities, and that x last. The reward
    and termination are those of ``rules``, and an episode is truncated after 10,000 ticks.

    Example:
        >>> env = VariableGaps(gymnasium.make("Hopper-v5"))
        >>> env.reset(seed=0)[0].shape
        (12,)
    """

    def __init__(self, env: gymnasium.Env) -> None:
        name = type(env.unwrapped).__name__.removesuffix("Env")
        if name not in TASKS:
            raise ValueError(f"Variable gaps are defined for {', '.join(TASKS)}, and not {name}.")
        super().__init__(env)
        self._task, self._time = TASKS[name], 0
        robot: Any = env.unwrapped
        self._robot = robot
        size = robot.model.nq + robot.model.nv
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.rules = Rules(
            functools.partial(_reward, self._task, float(robot.model.opt.timestep)),
            _has_fallen if name == "Hopper" else never,
            gaps=(1, self._task.longest_gap),
            time_limit=_TIME_LIMIT,
            odometers=(size - 1,),
        )

    def _observe(self) -> np.ndarray:
        data, fastest = self._robot.data, self._task.fastest
        parts = [data.qpos[1:], data.qvel.clip(-fastest, fastest), data.qpos[:1]]
        return np.concatenate(parts, dtype=np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        self.env.reset(seed=seed, options=options)
        self._time = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        before, reach = self._observe(), (self._task.longest_gap - 1) / 2
        speed = np.linalg.norm(before[self._robot.model.nq - 1 : -1].astype(np.float64))
        gap = round(reach * math.cos(20 * math.pi * speed) + reach + 1)
        self._robot.frame_skip, self._time = gap, self._time + gap
        truncated = self.env.step(action)[3] or self._time >= _TIME_LIMIT
        after = self._observe()
        step = [torch.tensor(x, dtype=torch.float32) for x in (before, action, after, gap)]
        terminated = bool(self.rules.terminal(step[2]))
        return after, self.rules.reward(*step).item(), terminated, truncated, {"elapsed": gap}


def make_task(name: str, **options: Any) -> VariableGaps:
    try:
        return VariableGaps(gymnasium.make(f"{name}-v5", max_episode_steps=-1, **options).unwrapped)
    except gymnasium.error.DependencyNotInstalled as error:
        raise ImportError(
            'This needs the mujoco extra: run `pip install "gymnasium[mujoco]"`.'
        ) from error


for _name in TASKS:
    if f"Timed{_name}-v0" not in gymnasium.registry:
        gymnasium.register(f"Timed{_name}-v0", functools.partial(make_task, _name))
