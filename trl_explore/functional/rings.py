"""A ring of each episode's latest steps, searched and written for many steps at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from trl_explore.functional.masks import blank, select


class Ring(NamedTuple):
    """Where ``[B, T]`` new steps stand against rings that hold ``size`` steps each.

    Time counts from the first new step, so what a ring holds lies at negative times. A ring is
    ``[B, size + 1, ...]``, and its last slot takes the steps that need not be kept.

    Attributes:
        length: ``[B]``, the steps of the episode that came before the new ones.
        begin: ``[B, T]``, the time at which each step's episode began.

    Example:
        >>> ring = Ring.at(torch.tensor([0]), torch.tensor([[False, False, True]]), size=2)
        >>> ring.misses(ring.now).int()
        tensor([[[0, 1, 1],
                 [0, 0, 1],
                 [1, 1, 0]]], dtype=torch.int32)
    """

    length: Tensor
    begin: Tensor
    now: Tensor
    size: int

    @classmethod
    def at(cls, length: Tensor, starts: Tensor, size: int) -> "Ring":
        """``starts`` marks the steps before which a ring is emptied."""
        now = torch.arange(starts.shape[1], device=starts.device).expand_as(starts)
        return cls(
            length, torch.where(starts, now, -length.unsqueeze(1)).cummax(1).values, now, size
        )

    @property
    def remembered(self) -> Tensor:
        """``[B, T]``: how many steps each one sees, itself included."""
        return (self.now - self.begin + 1).clamp(max=self.size)

    def slot_times(self, slots: int) -> Tensor:
        """Return ``[B, slots]``. A slot that was never written lies before its episode."""
        numbers = torch.arange(slots, device=self.length.device)
        return -1 - (self.length.unsqueeze(1) - 1 - numbers) % self.size

    def slots_in_turn(self, count: int, turn: Tensor) -> Tensor:
        """Return ``[B, N]``: up to ``count`` written slots from ``turn`` on, and move that on.

        The ring's last slot fills the rest.
        """
        used = self.length.clamp(max=self.size).unsqueeze(1)
        numbers = torch.arange(min(count, self.size) + 1, device=used.device)
        slots = (turn.unsqueeze(1) + numbers) % used.clamp(min=1)
        turn.copy_(slots[:, -1])
        return slots.where(numbers < used, self.size)[:, :-1]

    def misses(self, times: Tensor) -> Tensor:
        """Return ``[B, T, N]``: whether each of ``[B, N]`` times is outside each step's memory."""
        # Floats compare several times as fast, and these times are small.
        times, now = times.float().unsqueeze(1), self.now.float().unsqueeze(2)
        return (times > now) | (times <= now - self.remembered.unsqueeze(2))

    def earlier(self, stored: Tensor, new: Tensor, age: Tensor) -> Tensor:
        """Return the entry of ``age`` steps before each new one. Call it before :meth:`write`."""
        rows, time = torch.arange(len(new), device=new.device).unsqueeze(1), self.now - age
        from_ring = stored[rows, (self.length.unsqueeze(1) + time) % self.size]
        return select(time >= 0, new[rows, time.clamp(min=0)], from_ring)

    def write(self, stored: Tensor, new: Tensor) -> None:
        """Keep the entries that the last step sees, in place."""
        rows = torch.arange(len(new), device=new.device).unsqueeze(1)
        is_kept = self.now[:, -1:] - self.now < self.remembered[:, -1:]
        slots = torch.where(is_kept, (self.now - self.begin) % self.size, self.size)
        stored[rows, slots] = blank(new, is_kept)

    @property
    def length_after(self) -> Tensor:
        return self.now[:, -1] + 1 - self.begin[:, -1]
