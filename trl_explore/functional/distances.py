"""Distances from each of ``[B, M, D]`` queries to each of ``[B, N, D]`` entries."""

from collections.abc import Callable

import torch
from torch import Tensor

Metric = Callable[[Tensor, Tensor], Tensor]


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
