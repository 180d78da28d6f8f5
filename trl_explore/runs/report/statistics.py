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
        torch.as_tensor(values),
        statistic=statistic,
        num_resamples=2000,
        generator=torch.Generator().manual_seed(0),  # The same runs give the same page.
    )
    return np.stack([result[key].numpy() for key in ("estimate", "ci_low", "ci_high")])


def curve(runs: Sequence[list[Row]], across: str, figure: str) -> tuple[np.ndarray, np.ndarray]:
    """Return places along ``across``, and the :func:`estimate` of ``figure`` at each.

    Each run is interpolated between its rows, and never beyond them: a place takes the runs that
    reach it. Where none does, the estimate is NaN. The curve begins where all runs have begun, or
    one has ended: a run that joined it late would look like a dip.
    """
    points = [
        np.array([(row.get(across), row.get(figure)) for row in rows], dtype=float).reshape(-1, 2)
        for rows in runs
    ]
    lines = [line[np.isfinite(line).all(1)].T for line in points if np.isfinite(line).all(1).any()]
    if not lines:
        return np.empty(0), np.empty((3, 0))
    places = np.unique(np.concatenate([x for x, _ in lines]))
    places = places[places >= min(max(x[0] for x, _ in lines), min(x[-1] for x, _ in lines))]
    if len(places) > _POINTS:
        places = np.linspace(places[0], places[-1], _POINTS)
    values = np.stack([np.interp(places, x, y, left=np.nan, right=np.nan) for x, y in lines], 1)
    reached, estimates = ~np.isnan(values), np.full((3, len(places)), np.nan)
    for present in np.unique(reached[reached.any(1)], axis=0):
        where = (reached == present).all(1)
        estimates[:, where] = estimate(values[where][:, present])
    return places, estimates
