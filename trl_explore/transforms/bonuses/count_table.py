"""The size of an episode's count table, and what any such memory says about its size."""

import torch
from torch import Tensor

from trl_explore.functional.counts import HASHES
from trl_explore.transforms.normalizers import State

ORDINARY_EPISODE = 4500  # Five minutes of Atari. It stands in for a time limit that is not known.

_LEAST_SLOTS, _MOST_SLOTS, _SLOTS_A_KEY = 2**13, 2**21, 8
_SAMPLED_SLOTS, _FULL = 1024, 0.3  # With this share of slots in use, 9% of new keys are missed.


class Store:
    """The layout of one env's memory. A bonus and its clones share one.

    Args:
        size: its slots. With None, the first env that the bonus meets decides.
        meanwhile: the size until then.
    """

    def __init__(self, size: int | None, meanwhile: int) -> None:
        self.size, self.is_sized = int(size or meanwhile), size is not None

    def fit(self, entries: int) -> None:
        """Make room for this many distinct entries in an episode."""
        raise NotImplementedError

    def initial(self, like: Tensor) -> State:
        """Return one env's memory at an episode's start, on ``like``'s device."""
        raise NotImplementedError

    def adopt(self, memory: State) -> None:
        """Take the size of a memory that is being loaded."""
        raise NotImplementedError

    def overflow(self, memory: State) -> str | None:
        """Return what is lost and what to do, if an episode has outgrown ``memory``."""
        raise NotImplementedError


class CountTable(Store):
    """Two hash tables of counts, for :func:`~trl_explore.functional.counts.count_visits`."""

    name = "counts"

    def __init__(self, size: int | None) -> None:
        super().__init__(size, _LEAST_SLOTS)

    def fit(self, entries: int) -> None:
        wanted = 1 << (_SLOTS_A_KEY * entries - 1).bit_length()
        self.size = min(max(wanted, _LEAST_SLOTS), _MOST_SLOTS)

    def initial(self, like: Tensor) -> State:
        table = like.new_zeros(HASHES, self.size, dtype=torch.int32)
        return {"counts": table, "is_new": like.new_ones((), dtype=torch.bool)}

    def adopt(self, memory: State) -> None:
        if self.name in memory:
            self.size, self.is_sized = memory[self.name][0].numel() // HASHES, True

    def in_use(self, slots: Tensor, memory: State) -> Tensor:
        return slots > 0

    def overflow(self, memory: State) -> str | None:
        if self.name not in memory:
            return None
        sample = memory[self.name].flatten(1)[:, :_SAMPLED_SLOTS]
        if self.in_use(sample, memory).float().mean(1).max() <= _FULL:
            return None
        return f"it takes new observations for seen ones. Raise capacity from {self.size}"
