"""Atari consoles stepped one by one, since ALE's own vector env does not show their RAM."""

from typing import Any

import numpy as np
import torch
from ale_py import ALEInterface, roms
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

_SCREEN, _FRAMES_A_STEP = (210, 160), 4


class ALEConsoles(VectorEnv):
    """The frames that :class:`~trl_explore.envs.Atari` takes from ALE, with ``info["ram"]``."""

    def __init__(
        self, rom: str, num_envs: int, size: tuple[int, int], sticky: float, noops: int = 30
    ) -> None:
        self.num_envs, self.sticky, self.noops = num_envs, sticky, noops
        self.metadata = {"autoreset_mode": AutoresetMode.DISABLED}
        self.consoles = [ALEInterface() for _ in range(num_envs)]
        for console in self.consoles:
            console.setFloat("repeat_action_probability", 0.0)  # Drawn here, under our seed.
            console.loadROM(str(roms.get_rom_path(rom)))
        self.actions = self.consoles[0].getMinimalActionSet()
        self.single_action_space = spaces.Discrete(len(self.actions))
        self.single_observation_space = spaces.Box(0, 255, (1, *size), np.uint8)
        self._screens = np.zeros((num_envs, 2, *_SCREEN), np.uint8)
        self._held = np.zeros(num_envs, int)
        self._down, self._across = map(_area_weights, size, _SCREEN)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        for row in np.flatnonzero((options or {}).get("reset_mask", np.ones(self.num_envs))):
            console, self._held[row] = self.consoles[row], 0
            console.reset_game()
            for _ in range(self.np_random.integers(self.noops + 1)):
                console.act(0)
            self._screens[row] = console.getScreenGrayscale()
        return self._frames(), self._info()

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        rewards = np.zeros(self.num_envs, np.float32)
        sticks = self.np_random.random((self.num_envs, _FRAMES_A_STEP)) < self.sticky
        for row, console in enumerate(self.consoles):
            for frame in range(_FRAMES_A_STEP):
                if not sticks[row, frame]:
                    self._held[row] = actions[row]
                rewards[row] += console.act(self.actions[self._held[row]])
                if frame >= _FRAMES_A_STEP - 2:
                    console.getScreenGrayscale(self._screens[row, frame % 2])
        over = np.array([console.game_over() for console in self.consoles])
        return self._frames(), rewards, over, np.zeros_like(over), self._info()

    def _frames(self) -> np.ndarray:
        screens = torch.from_numpy(np.maximum(self._screens[:, :1], self._screens[:, 1:]))
        return (self._down @ screens.float() @ self._across.T).round().byte().numpy()

    def _info(self) -> dict[str, np.ndarray]:
        return {
            "lives": np.array([console.lives() for console in self.consoles]),
            "ram": np.stack([console.getRAM() for console in self.consoles]),
        }


def _area_weights(size: int, source: int) -> torch.Tensor:
    """Return the share of each new pixel that each source pixel covers, as ALE resizes."""
    edges, pixels = torch.arange(size + 1).unsqueeze(1) * (source / size), torch.arange(source)
    overlap = torch.minimum(edges[1:], pixels + 1) - torch.maximum(edges[:-1], pixels)
    return overlap.clamp(min=0) * (size / source)
