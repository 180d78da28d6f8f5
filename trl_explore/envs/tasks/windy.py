"""The windy gridworld with continuous positions."""

import numpy as np
import torch
from torch import Tensor

from trl_explore.envs.tasks.tensor_env import TimedEnv
from trl_explore.modules import Rules

_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1), (1, 1), (-1, 1), (1, -1), (-1, -1))
_BOX = (3.5, 5.0)


def _is_goal(position: Tensor) -> Tensor:
    return (position[..., 0].abs() <= 0.5) & ((position[..., 1] - 2).abs() <= 0.5)


def _reward(position: Tensor, action: Tensor, after: Tensor, elapsed: Tensor) -> Tensor:
    return 10 * _is_goal(after) - elapsed


def _wind(y: Tensor) -> Tensor:
    return 0.0425 * (((y >= -2.5) & (y <= 3.5)).float() + ((y > 0.5) & (y < 2.5)).float())


class WindyGrid(TimedEnv):
    """Cross a band of wind to a goal, in gaps of 1 to 7 ticks (Du et al. 2020).

    The observation is ``(x, y)``. Each tick moves 0.17 in one of eight directions, with noise and
    wind. A step's reward is minus its gap, and 10 more if it ends at the goal, which can be
    overshot. An episode is truncated after 150 ticks. The arguments are those of :class:`TimedEnv`.

    Example:
        >>> step = WindyGrid(num_envs=2).rollout(3)["next"]
        >>> step["reward"].equal(-step["elapsed"])
        True
    """

    def __init__(
        self,
        num_envs: int = 1,
        *,
        max_steps: int | None = None,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        rules = Rules(_reward, _is_goal, gaps=(1, 7), time_limit=150)
        super().__init__(rules, 2, len(_MOVES), num_envs, max_steps, seed, device)
        moves = torch.tensor(_MOVES, dtype=torch.float32, device=self.device)
        self._moves, self._box = (
            0.17 * moves / moves.norm(dim=1, keepdim=True),
            moves.new_tensor(_BOX),
        )

    def _first_state(self) -> Tensor:
        return self._uniform(2) - self._box.new_tensor([0.5, 5.0])

    def _tick(self, state: Tensor, action: Tensor) -> Tensor:
        noise = torch.randn(state.shape, generator=self._generator).to(self.device)
        moved = state + self._moves[action] + 0.05 * noise
        moved[:, 0] += _wind(state[:, 1])
        return moved.clamp(-self._box, self._box)

    def draw(self) -> np.ndarray:
        """Render the first env: wind is blue, the goal green, and the agent orange."""
        y, x = torch.meshgrid(
            torch.linspace(5, -5, 300), torch.linspace(-3.5, 3.5, 210), indexing="ij"
        )
        places = torch.stack([x, y], dim=-1)
        picture = 250 - _wind(y).unsqueeze(-1) * torch.tensor([900, 500, 100])
        picture[_is_goal(places)] = torch.tensor([60.0, 170, 90])
        picture[(places - self.states["state"][0].cpu()).norm(dim=-1) < 0.15] = torch.tensor(
            [230.0, 120, 20]
        )
        return picture.byte().numpy()
