"""The acrobot, with irregular gaps."""

import math

import numpy as np
import torch
from torch import Tensor

from trl_explore.envs.tasks.tensor_env import TimedEnv
from trl_explore.modules import Rules
from trl_explore.modules._kernels.runge_kutta_torch import take_steps


def _height(state: Tensor) -> Tensor:
    return -state[..., 0].cos() - (state[..., 0] + state[..., 1]).cos()


def _reward(state: Tensor, action: Tensor, after: Tensor, elapsed: Tensor) -> Tensor:
    return _height(after)


def _is_up(state: Tensor) -> Tensor:
    return _height(state) > 1


def _slope(state: Tensor, torque: Tensor) -> Tensor:
    q1, q2, w1, w2 = state.unbind(1)
    cos, sin = q2.cos(), q2.sin()
    d1, d2, p2 = 3.5 + cos, 1.25 + 0.5 * cos, 4.9 * (q1 + q2).sin()
    p1 = -(0.5 * w2 + w1) * w2 * sin + 14.7 * q1.sin() + p2
    a2 = (torque + d2 / d1 * p1 - 0.5 * w1**2 * sin - p2) / (1.25 - d2**2 / d1)
    return torch.stack([w1, w2, -(d2 * a2 + p1) / d1, a2], dim=1)


class TimedAcrobot(TimedEnv):
    """Swing a two-link pendulum up, in gaps of 1 to 5 ticks of 0.2 s (Du et al. 2020).

    The observation is both angles and their speeds, and the torque is -1, 0 or 1. A step gives the
    tip's height, and a height above 1 terminates. An episode is truncated after 500 ticks. Each
    tick is one RK4 step. The authors take one for the whole gap, so scores are not comparable with
    theirs. The arguments are those of :class:`TimedEnv`.

    Example:
        >>> TimedAcrobot(num_envs=2).rollout(3)["observation"].shape
        torch.Size([2, 3, 4])
    """

    def __init__(
        self,
        num_envs: int = 1,
        *,
        max_steps: int | None = None,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        rules = Rules(_reward, _is_up, gaps=(1, 5), time_limit=500)
        super().__init__(rules, 4, 3, num_envs, max_steps, seed, device)
        self._fastest = math.pi * torch.tensor([4.0, 9.0], device=self.device)

    def _first_state(self) -> Tensor:
        return 0.2 * self._uniform(4) - 0.1

    def _tick(self, state: Tensor, action: Tensor) -> Tensor:
        torque, tick = action - 1, state.new_full((1, len(state)), 0.2)
        angles, speeds = take_steps(lambda x: _slope(x, torque), state, tick, "rk4").chunk(2, 1)
        angles = (angles + math.pi) % (2 * math.pi) - math.pi
        return torch.cat([angles, speeds.clamp(-self._fastest, self._fastest)], dim=1)

    def draw(self) -> np.ndarray:
        """Render the first env, with the line that its tip must pass."""
        from PIL import Image, ImageDraw

        picture, joints = Image.new("RGB", (240, 240), (250, 250, 250)), [(120.0, 120.0)]
        for angle in self.states["state"][0, :2].cumsum(0).tolist():
            joints.append(
                (joints[-1][0] + 55 * math.sin(angle), joints[-1][1] + 55 * math.cos(angle))
            )
        pen = ImageDraw.Draw(picture)
        pen.line([(0, 65), (240, 65)], (60, 170, 90), 2)
        pen.line(joints, (230, 120, 20), 8, "curve")
        return np.array(picture)
