"""Sampling slots in proportion to their mass, in plain torch."""

import math

import torch
from torch import Tensor

_BELOW_ONE = 1 - 1e-15


class PriorityTable:
    """Non-negative masses in a float64 table, with each row's sum beside it.

    A draw picks a row and then a slot in it, so draws and updates cost ``O(sqrt(size))``. It stands
    in for TorchRL's C++ segment trees, which load on one torch version only and stay on the CPU.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        # A batch reads every row's sum once, and one row for each draw. This suits 64 draws.
        self.width = math.isqrt(size // 64) + 1
        self.row_sums = torch.zeros(-(-size // self.width), dtype=torch.float64, device=device)
        self.mass = self.row_sums.new_zeros(len(self.row_sums) * self.width)

    def set(self, slots: Tensor, mass: Tensor) -> None:
        mass, by_row = mass.to(self.mass.dtype).expand(len(slots)), self.mass.view(-1, self.width)
        if torch.compiler.is_compiling():  # A compiled scatter would copy the whole table.
            self.mass.index_put_((slots,), mass)
        else:  # Of a slot listed twice, a CPU's scatter keeps the last. Indexing may keep either.
            self.mass.scatter_(0, slots, mass)
        # Summed afresh, so that no rounding error builds up and an empty row is exactly zero.
        if len(slots) > len(self.row_sums):
            self.row_sums.copy_(by_row.sum(1))
        else:
            rows = slots // self.width
            self.row_sums.index_put_((rows,), by_row.index_select(0, rows).sum(1))

    def draw(
        self, count: int, generator: torch.Generator | None, *, stratified: bool = False
    ) -> Tensor:
        """Return ``count`` slots, with replacement. A slot without mass is never sampled.

        ``stratified`` cuts the whole mass into ``count`` equal parts, and samples once from each.
        """
        for_row, for_slot = torch.rand(
            2, count, dtype=torch.float64, device=self.mass.device, generator=generator
        )
        totals = self.row_sums.cumsum(0)
        if stratified:
            places = torch.arange(count, device=totals.device)
            for_row = ((places + for_row) / count).clamp(max=_BELOW_ONE)
        rows = torch.searchsorted(totals, for_row * totals[-1], right=True)
        if stratified:
            above = (totals[rows] - for_row * totals[-1]) / self.row_sums[rows]
            for_slot = (1 - above).clamp(0, _BELOW_ONE)
        totals = self.mass.view(-1, self.width).index_select(0, rows).cumsum(1)
        columns = torch.searchsorted(totals, for_slot.unsqueeze(1) * totals[:, -1:], right=True)
        return rows * self.width + columns.squeeze(1)
