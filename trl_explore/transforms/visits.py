"""Counting an episode's visits to each observation, for RIDE and NovelD."""

from typing import Any

import torch
from torch import Tensor

from trl_explore.functional.counts import HASHES, count_visits, hash_keys
from trl_explore.transforms.episodic import EpisodicReward
from trl_explore.transforms.normalizers import State


class CountsVisits(EpisodicReward):
    """An episodic bonus with a count table for each env.

    Args:
        capacity: the slots in each of an env's two tables. After ``n`` distinct keys, a new one
            is taken for seen with chance ``(1 - exp(-n / capacity))^2``. No count is too low.
        resolution: floats are rounded to multiples of this before they are compared. With None,
            only exact repeats count, which a continuous observation seldom has.
    """

    def __init__(
        self, *, capacity: int = 8192, resolution: float | None = None, **options: Any
    ) -> None:
        if capacity < 1 or (resolution is not None and resolution <= 0):
            raise ValueError(f"capacity and resolution must be positive: {capacity}, {resolution}.")
        super().__init__(**options)
        self.capacity, self.resolution = int(capacity), resolution

    def initial_memory(self) -> State:
        table = self.scale.new_zeros(HASHES, self.capacity, dtype=torch.int32)
        return {"counts": table, "is_new": self.scale.new_ones((), dtype=torch.bool)}

    def hashed(self, keys: Tensor) -> Tensor:
        if self.resolution is not None and keys.dtype.is_floating_point:
            keys = (keys / self.resolution).round()
        return hash_keys(keys)

    def earlier_visits(self, values: list[Tensor], starts: Tensor | None, memory: State) -> Tensor:
        """Return the episode's earlier visits to each next observation. Its first one counts."""
        observation, _, next_observation = values
        shape = (len(observation), observation.shape[1], -1)
        hashes = [self.hashed(value.reshape(shape)) for value in (observation, next_observation)]
        is_first = (
            torch.zeros_like(hashes[0][..., 0], dtype=torch.bool) if starts is None else starts
        )
        is_first = torch.cat([memory["is_new"].unsqueeze(1), is_first[:, 1:]], dim=1)
        memory["is_new"].zero_()
        counted = torch.stack([is_first, torch.ones_like(is_first)], dim=2).flatten(1)
        episodes = None if starts is None else starts.cumsum(1).repeat_interleave(2, dim=1)
        pairs = torch.stack(hashes, dim=2).flatten(1, 2)
        return count_visits(memory["counts"], pairs, counted, episodes)[:, 1::2]
