"""What is known of a task whose decisions come at irregular times."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


def never(observation: Tensor) -> Tensor:
    return torch.zeros_like(observation[..., 0], dtype=torch.bool)


@dataclass(frozen=True)
class Rules:
    """The parts of a task that are known and not learned. Real and imagined steps share them.

    Attributes:
        reward: maps a batch of ``(observation, action, next_observation, elapsed)`` to ``[N]``
            rewards. ``elapsed`` is ``[N]``.
        terminal: maps a batch of next observations to ``[N]`` booleans.
        gaps: the shortest and longest gap. With two ints, every gap is whole.
        time_limit: the elapsed time at which an episode is truncated.
        odometers: entries of the observation that the reward reads and nothing else depends on,
            such as the distance run. Networks are kept from seeing them.
    """

    reward: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    terminal: Callable[[Tensor], Tensor] = never
    gaps: tuple[float, float] = (1, 1)
    time_limit: float = math.inf
    odometers: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not (0 <= self.gaps[0] <= self.gaps[1] < math.inf and self.time_limit > 0):
            raise ValueError(
                f"Need 0 <= shortest <= longest gap and a positive time limit, got {self.gaps} "
                f"and {self.time_limit}."
            )
