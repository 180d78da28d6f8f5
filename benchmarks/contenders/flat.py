"""An encoder that makes our PPO's network as large as NAVIX's two MLPs."""

import math

from torch import nn


class Flat(nn.Sequential):
    """Their first layers, side by side. Our two heads then each read both halves."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__(nn.Flatten(), nn.Linear(math.prod(shape), 2 * 64))
