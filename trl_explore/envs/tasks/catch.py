"""A small pixel task: catching a falling ball."""

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical

from trl_explore.envs.tasks.tensor_env import TensorEnv

_CELLS, _CELL_PIXELS = 10, 4
_SIDE = (_CELLS + 2) * _CELL_PIXELS
_BRIGHTEST_BACKGROUND, _UNSEEN = 150, 1024


class Catch(TensorEnv):
    """Move a paddle under a ball that falls straight down a 10x10 grid, a row a step.

    Both are one cell wide and begin in random columns, and every ball can be reached. The actions
    are left, stay and right. The ninth step terminates, and gives +1 for a catch or -1 for a miss.
    A constant or random policy scores -0.8.

    ``"observation"`` is a ``[1, 48, 48]`` uint8 image. It has an empty margin of one cell, so
    that a shift of up to 4 pixels hides nothing.

    Args:
        num_envs: the games that step together.
        seed: fixes the starting columns. By default it comes from torch's generator.
        device: where the games live.
        backgrounds: if not 0, each episode is played in front of one of this many patterns of grey
            cells, which are the same for every seed. The paddle is then as bright as the ball.
        unseen: whether to use 1,024 other patterns in place of those, to test generalisation.

    Example:
        >>> Catch(num_envs=3).rollout(20)["observation"].shape
        torch.Size([3, 9, 1, 48, 48])
    """

    def __init__(
        self,
        num_envs: int = 1,
        *,
        seed: int | None = None,
        device: torch.device | str = "cpu",
        backgrounds: int = 0,
        unseen: bool = False,
    ) -> None:
        if backgrounds < 0:
            raise ValueError(f"backgrounds cannot be negative, got {backgrounds}.")
        shape, fixed = (_UNSEEN + backgrounds, _CELLS + 2, _CELLS + 2), torch.Generator()
        greys = torch.randint(_BRIGHTEST_BACKGROUND + 1, shape, generator=fixed.manual_seed(0))
        picture = Bounded(0, 255, (1, _SIDE, _SIDE), dtype=torch.uint8)
        super().__init__(num_envs, picture, Categorical(3), seed, device)
        chosen = greys[:_UNSEEN] if unseen else greys[_UNSEEN:]
        self._patterns = chosen.to(self.device, torch.uint8) if backgrounds else None

    def _first_states(self) -> dict[str, Tensor]:
        ball, paddle = (self._uniform(2) * _CELLS).long().unbind(1)
        states = {"ball": ball, "paddle": paddle, "row": torch.zeros_like(ball)}
        if self._patterns is not None:
            states["pattern"] = (self._uniform() * len(self._patterns)).long()
        return states

    def _observe(self) -> Tensor:
        now, envs = self.states, torch.arange(self.num_envs, device=self.device)
        shape = (self.num_envs, _CELLS + 2, _CELL_PIXELS, _CELLS + 2, _CELL_PIXELS)
        cells = torch.zeros(shape, dtype=torch.uint8, device=self.device)
        if self._patterns is not None:
            cells += self._patterns[now["pattern"]][:, :, None, :, None]
        cells[envs, _CELLS, :, now["paddle"] + 1] = 128 if self._patterns is None else 255
        cells[envs, now["row"] + 1, :, now["ball"] + 1] = 255
        return cells.view(self.num_envs, 1, _SIDE, _SIDE)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        paddle = (self.states["paddle"] + tensordict.get("action") - 1).clamp(0, _CELLS - 1)
        self._advance(tensordict, paddle=paddle, row=self.states["row"] + 1)
        landed = self.states["row"] >= _CELLS - 1
        reward = landed * torch.where(self.states["paddle"] == self.states["ball"], 1.0, -1.0)
        return self._transition(self._observe(), reward, landed, torch.zeros_like(landed))

    def draw(self) -> np.ndarray:
        picture = self._observe()[0, 0].cpu().numpy()
        return picture.repeat(5, 0).repeat(5, 1)[..., None].repeat(3, 2)
