"""Estimates over runs, with 95% bootstrap intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchrl.collectors import bootstrap_estimate

from trl_explore.runs.metrics import Row

_POINTS = 150


def estimate(values: Any, statistic: str = "iqm") -> np.ndarray:
    """Return the estimate over the last dimension, and its interval's two ends, as ``[3, ...]``."""
    result = bootstrap_estimate(
        torch.as_tensor(values, dtype=torch.float64),
        statistic=statistic,
        num_resamples=2000,
        generator=torch.Generator().manual_seed(0),  # The same runs give the same page.
    )
    return np.stack([result[key].numpy() for key in ("estimate", "ci_low", "ci_high")])


def curve(
    runs: Sequence[list[Row]], across: str, figure: str, *, have_ended: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return places along ``across``, and the :func:`estimate` of ``figure`` at each.

    Every run counts at every place, or the curve would move as one joined or left it. So it begins
    where all have begun, and a run that has ended keeps its last value. Unless the runs
    ``have_ended``, it stops where the shortest does.
    """
    points = [
        np.array([(row.get(across), row.get(figure)) for row in rows], dtype=float).reshape(-1, 2)
        for rows in runs
    ]
    lines = [line[np.isfinite(line).all(1)].T for line in points if np.isfinite(line).all(1).any()]
    if not lines:
        return np.empty(0), np.empty((3, 0))
    places, first = np.unique(np.concatenate([x for x, _ in lines])), max(x[0] for x, _ in lines)
    last = places[-1] if have_ended else max(first, min(x[-1] for x, _ in lines))
    places = places[(places >= first) & (places <= last)]
    if len(places) > _POINTS:
        places = np.linspace(places[0], places[-1], _POINTS)
    return places, estimate(np.stack([np.interp(places, x, y) for x, y in lines], 1))
