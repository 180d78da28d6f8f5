"""A small task that changes partway through a run."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical

from trl_explore.envs.tasks.tensor_env import TensorEnv

_SIDE, _EPISODE = 5, 32
_MOVES = ((0, 0), (0, -1), (1, 0), (0, 1), (-1, 0))
# The cells along the walls, clockwise.
_RING = (0, 1, 2, 3, 4, 9, 14, 19, 24, 23, 22, 21, 20, 15, 10, 5)


class ChangingRoom(TensorEnv):
    """A 5x5 room that is empty at first. Partway through the run, a ball appears in it.

    The ball rolls clockwise along the walls, a cell a step, from a random place. The agent stays or
    moves a cell, and earns 1 for each step that it ends on the ball. An episode is truncated after
    32 steps. ``"observation"`` is ``[2, 5, 5]``: the agent's cell, and the ball's.

    Args:
        num_envs: the rooms that step together.
        change_at: episodes that begin after this many steps, summed over envs, have the ball.
        max_steps: the time limit.
        seed: fixes the starts. By default it comes from torch's generator.
        device: where the rooms live.

    Example:
        >>> steps = ChangingRoom(change_at=32).rollout(40, break_when_any_done=False)
        >>> steps["observation"][0, 30:34, 1].sum((1, 2))
        tensor([0., 0., 1., 1.])
    """

    max_steps: int

    def __init__(
        self,
        num_envs: int = 1,
        *,
        change_at: int = 20_000,
        max_steps: int = _EPISODE,
        seed: int | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(
            num_envs, Bounded(0.0, 1.0, (2, _SIDE, _SIDE)), Categorical(5), seed, device
        )
        self.change_at, self.max_steps, self.frames = change_at, max_steps, 0
        self._moves, self._ring = (torch.tensor(x, device=self.device) for x in (_MOVES, _RING))

    def _first_states(self) -> dict[str, Tensor]:
        place, ball = (self._uniform(2) * _SIDE).long(), (self._uniform() * len(_RING)).long()
        has_ball = torch.full_like(ball, self.frames >= self.change_at)
        return {"place": place, "ball": ball, "has_ball": has_ball, "steps": torch.zeros_like(ball)}

    def _observe(self) -> Tensor:
        now = self.states
        cells = [
            now["place"][:, 0] * _SIDE + now["place"][:, 1],
            self._ring[now["ball"] % len(_RING)],
        ]
        planes = torch.nn.functional.one_hot(torch.stack(cells, dim=1), _SIDE**2).float()
        planes[:, 1] *= now["has_ball"].unsqueeze(1)
        return planes.view(-1, 2, _SIDE, _SIDE)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        now, self.frames = self.states, self.frames + self.num_envs
        place = (now["place"] + self._moves[tensordict.get("action")]).clamp(0, _SIDE - 1)
        self._advance(tensordict, place=place, ball=now["ball"] + 1, steps=now["steps"] + 1)
        planes, is_over = self._observe(), self.states["steps"] >= self.max_steps
        return self._transition(
            planes, planes.prod(1).sum((1, 2)), torch.zeros_like(is_over), is_over
        )

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"frames": self.frames}

    def restore(self, snapshot: dict[str, Any]) -> bool:
        self.frames = snapshot["frames"]
        return super().restore(snapshot)

    def draw(self) -> np.ndarray:
        """Render the first room: the agent is orange, and the ball blue."""
        inks = np.array([[20, 130, 230], [190, 110, 20]])
        picture = 250 - np.einsum("pyx,pc->yxc", self._observe()[0].cpu().numpy(), inks)
        return picture.clip(0).astype(np.uint8).repeat(48, 0).repeat(48, 1)
