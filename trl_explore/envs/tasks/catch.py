"""A small pixel task: catching a falling ball."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical

from trl_explore.envs.batched import BatchedEnv
from trl_explore.functional.masks import select

_CELLS, _CELL_PIXELS = 10, 4
_SIDE = (_CELLS + 2) * _CELL_PIXELS
_BRIGHTEST_BACKGROUND, _UNSEEN = 150, 1024
_MADE_AT_ONCE = 1024


class Catch(BatchedEnv):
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

    steps_in_a_graph = True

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
        super().__init__(num_envs, picture, Categorical(3), device)
        chosen = greys[:_UNSEEN] if unseen else greys[_UNSEEN:]
        self._patterns = chosen.to(self.device, torch.uint8) if backgrounds else None
        names = ["ball", "paddle", "row", *["pattern"] * bool(backgrounds)]
        self.states = {x: torch.zeros(num_envs, dtype=torch.long, device=device) for x in names}
        self._add_supply("starts", self._new_starts, _MADE_AT_ONCE)
        self._set_seed(seed)

    def _new_starts(self, generator: torch.Generator) -> list[Tensor]:
        ball, paddle = (torch.rand(_MADE_AT_ONCE, 2, generator=generator) * _CELLS).long().T
        starts = [ball, paddle, torch.zeros_like(ball)]
        if self._patterns is not None:
            starts.append(torch.randint(len(self._patterns), ball.shape, generator=generator))
        return starts

    def _restart(self, rows: Tensor) -> dict[str, Tensor]:
        firsts = self.supplies["starts"].take(rows)
        for state, first in zip(self.states.values(), firsts, strict=True):
            state.copy_(select(rows, first, state))
        return {"observation": self._observe()}

    def _observe(self) -> Tensor:
        now, places = self.states, torch.arange((_CELLS + 2) ** 2, device=self.device)
        is_paddle = places == (_CELLS * (_CELLS + 2) + now["paddle"] + 1).unsqueeze(1)
        is_ball = places == ((now["row"] + 1) * (_CELLS + 2) + now["ball"] + 1).unsqueeze(1)
        if self._patterns is None:
            cells = is_paddle.byte() * 128
        else:
            cells = self._patterns[now["pattern"]].flatten(1).masked_fill(is_paddle, 255)
        cells = cells.masked_fill(is_ball, 255).view(-1, _CELLS + 2, 1, _CELLS + 2, 1)
        return cells.expand(-1, -1, _CELL_PIXELS, -1, _CELL_PIXELS).reshape(-1, 1, _SIDE, _SIDE)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        # TorchRL pauses some envs through "_step", as under `break_when_all_done`.
        active = tensordict.get("_step", None)
        active = 1 if active is None else active.flatten()
        self.states["paddle"].add_((tensordict.get("action") - 1) * active).clamp_(0, _CELLS - 1)
        self.states["row"].add_(active)
        landed = self.states["row"] >= _CELLS - 1
        reward = landed * torch.where(self.states["paddle"] == self.states["ball"], 1.0, -1.0)
        return self._transition(self._observe(), reward, landed, torch.zeros_like(landed))

    def snapshot(self) -> dict[str, Any]:
        states = {name: x.clone() for name, x in self.states.items()}
        return {"states": states} | self._snapshot_supplies()

    def restore(self, snapshot: dict[str, Any]) -> bool:
        for name, saved in snapshot["states"].items():
            self.states[name].copy_(saved)
        self._restore_supplies(snapshot)
        return True

    def draw(self) -> np.ndarray:
        picture = self._observe()[0, 0].cpu().numpy()
        return picture.repeat(5, 0).repeat(5, 1)[..., None].repeat(3, 2)
