"""Finding the nearest entries of an episodic memory, in C++ or in plain torch."""

import torch
from torch import Tensor, nn

from trl_explore.functional.distances import (
    Metric,
    Ring,
    distance_ratios,
    squared_distances,
    temporal_distances,
)
from trl_explore.modules._kernels import cpp
from trl_explore.modules._kernels.cpp import Array

_IN_CPP: tuple[Metric, ...] = (squared_distances, temporal_distances, distance_ratios)


def serves(entries: Tensor, metric: Metric) -> bool:
    fits = entries.is_cpu and entries.dtype == torch.float32 and metric in _IN_CPP
    return fits and cpp.library("nearest") is not None


def in_torch(
    queries: Tensor, entries: Tensor, times: Tensor, ring: Ring, count: int, metric: Metric
) -> Tensor:
    """Return the ``[B, T, count]`` least distances to those of ``[B, N, D]`` that a step sees."""
    apart = metric(queries, entries).masked_fill(ring.misses(times), torch.inf)
    if count == 1:
        return apart.amin(2, keepdim=True)
    padded = nn.functional.pad(apart, (0, max(0, count - apart.shape[2])), value=torch.inf)
    return padded.topk(count, largest=False).values


def in_cpp(
    queries: Tensor, entries: Tensor, times: Tensor, ring: Ring, count: int, metric: Metric
) -> Tensor:
    (rows, steps, width), slots = queries.shape, entries.shape[1]
    found = queries.new_empty(rows, steps, count)
    cpp.call(
        "nearest",
        "search",
        (rows, steps, slots, width, count, _IN_CPP.index(metric)),
        queries=Array(queries, (rows, steps, width)),
        entries=Array(entries, (rows, slots, width)),
        times=Array(times.float(), (rows, slots)),
        oldest=Array((ring.now - ring.remembered).float(), (rows, steps)),
        now=Array(ring.now.float(), (rows, steps)),
        found=Array(found, (rows, steps, count)),
    )
    return found
