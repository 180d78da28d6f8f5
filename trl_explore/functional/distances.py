"""The distances of episodic bonuses, and the rings of steps that they are taken to.

A metric compares each of ``[B, M, D]`` queries with each of ``[B, N, D]`` entries.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trl_explore.functional.masks import blank, select

Metric = Callable[[Tensor, Tensor], Tensor]
_BLOCK = 64  # The cost of a block grows with the cube of its steps.


def squared_distances(queries: Tensor, entries: Tensor) -> Tensor:
    """Return ``[B, M, N]`` squared Euclidean distances.

    The product is in float64, since in float32 equal points would be a thousandth apart.
    """
    x, y = queries.double(), entries.double()
    squares = x.square().sum(2).unsqueeze(2) + y.square().sum(2).unsqueeze(1)
    return squares.baddbmm(x, y.mT, alpha=-2).to(queries.dtype).relu()


def distance_ratios(queries: Tensor, entries: Tensor) -> Tensor:
    """DEIR's: the first halves' squared distance, over the distance between the second halves."""
    seen, lived = map(squared_distances, queries.chunk(2, dim=2), entries.chunk(2, dim=2))
    return seen / (lived.sqrt() + 1e-6)


def quasimetric(start: Tensor, end: Tensor) -> Tensor:
    """ETD's distance from each start to each end, with gradients.

    It is the largest fall among the first halves, plus the distance between the second halves.
    """
    (u_from, v_from), (u_to, v_to) = start.chunk(2, dim=2), end.chunk(2, dim=2)
    falls = u_from.mT.contiguous().unsqueeze(3) - u_to.mT.contiguous().unsqueeze(2)
    largest = falls.detach().amax(1, keepdim=True)
    # This is `amax`'s gradient without its count of ties, which takes a CPU most of the time.
    gradient = (falls - falls.detach()).where(falls.detach() >= largest, 0).sum(1)
    return (largest.squeeze(1) + gradient).relu() + (squared_distances(v_from, v_to) + 1e-8).sqrt()


def temporal_distances(queries: Tensor, entries: Tensor) -> Tensor:
    """The quasimetric from each entry to each query, without a table of each value's fall."""
    (u_to, v_to), (u_from, v_from) = queries.chunk(2, dim=2), entries.chunk(2, dim=2)
    # Once no difference can be negative, the largest is a norm, which has a fused kernel.
    lift = (u_to.amax() - u_from.amin()).relu()
    largest = torch.cdist(u_to, u_from + lift, p=torch.inf) - lift
    return largest.relu_() + squared_distances(v_to, v_from).sqrt_()


def elliptical_distances(
    inverse: Tensor, embeddings: Tensor, starts: Tensor | None, *, ridge: float
) -> Tensor:
    """Return ``z^T C^-1 z``, where ``C = ridge I + sum z z^T`` over the episode's earlier steps.

    Args:
        inverse: ``[B, D, D]``, each row's ``C^-1`` so far. It is left as after the last step.
        embeddings: ``[B, T, D]``.
        starts: ``[B, T]``, the steps that begin an episode. None if none do.
        ridge: ``C`` at an episode's start is this times the identity.

    Example:
        >>> inverse = torch.eye(1, dtype=torch.float64).unsqueeze(0)
        >>> elliptical_distances(inverse, torch.ones(1, 4, 1), None, ridge=1.0)
        tensor([[1.0000, 0.5000, 0.3333, 0.2500]])
    """
    z = embeddings.to(inverse.dtype)
    if starts is None and z.shape[1] == 1:  # Sherman and Morrison's rank-one update.
        solved = z @ inverse
        distance = (solved * z).sum(-1)
        inverse.sub_((solved / (1 + distance.unsqueeze(-1))).mT * solved)
        return distance.float()
    starts = torch.zeros_like(z[..., 0], dtype=torch.bool) if starts is None else starts
    blocks = zip(z.split(_BLOCK, dim=1), starts.split(_BLOCK, dim=1), strict=True)
    return torch.cat([_block(inverse, *block, ridge) for block in blocks], dim=1).float()


def _block(inverse: Tensor, z: Tensor, starts: Tensor, ridge: float) -> Tensor:
    """Make T rank-one updates at once: they are the steps of factorising ``I + Z C^-1 Z^T``."""
    episodes = starts.cumsum(1)
    solved = torch.where((episodes == 0).unsqueeze(-1), z @ inverse, z / ridge)
    gram = (solved @ z.mT) * (episodes.unsqueeze(1) == episodes.unsqueeze(2))
    eye = torch.eye(max(z.shape[1:]), dtype=z.dtype, device=z.device)
    steps, size = z.shape[1:]
    factor = torch.linalg.cholesky_ex(gram + eye[:steps, :steps]).L
    last = solved * (episodes == episodes[:, -1:]).unsqueeze(-1)
    updates = torch.linalg.solve_triangular(factor, last, upper=False)
    start = torch.where((episodes[:, -1] == 0).view(-1, 1, 1), inverse, eye[:size, :size] / ridge)
    inverse.copy_(torch.baddbmm(start, updates.mT, updates, alpha=-1))
    return (factor.diagonal(dim1=1, dim2=2).square() - 1).clamp(min=0)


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
