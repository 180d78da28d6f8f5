"""Estimates over runs, with 95% bootstrap intervals.

The functions of ``Scores`` follow Agarwal et al. 2021 (arXiv:2108.13264). Each takes a method's
scores as one sequence for each task, with a value for each run. It resamples the runs within each
task, and returns the estimate and its interval's two ends. Tasks count equally, whatever their
numbers of runs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torchrl.collectors import bootstrap_estimate

from trl_explore.runs.metrics import Row

_POINTS = 150

Scores = Sequence[Sequence[float]]

_RESAMPLES = 2000


def estimate(values: Any, statistic: str = "iqm") -> np.ndarray:
    """Return the estimate over the last dimension, and its interval's two ends, as ``[3, ...]``."""
    result = bootstrap_estimate(
        torch.as_tensor(values, dtype=torch.float64),
        statistic=statistic,
        num_resamples=_RESAMPLES,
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


def aggregate_iqm(scores: Scores) -> np.ndarray:
    """Return the mean of the middle half of all tasks' runs, as ``[3]``.

    Example:
        >>> float(aggregate_iqm([[0.0, 0.4], [0.6, 9.0]])[0])
        0.5
    """

    def iqm(tasks: list[np.ndarray]) -> np.ndarray:
        common = math.lcm(*(task.shape[1] for task in tasks))
        pooled = np.concatenate(tasks, axis=1)
        weights = np.concatenate([np.full(x.shape[1], common // x.shape[1]) for x in tasks])
        order, total = pooled.argsort(1), weights.sum()
        ends = weights[order].cumsum(1)
        kept = np.diff(ends.clip(total // 4, total - total // 4), axis=1, prepend=total // 4)
        return (kept * np.take_along_axis(pooled, order, 1)).sum(1) / kept.sum(1)

    return _with_interval(iqm, scores)


def performance_profile(scores: Scores, thresholds: Any) -> np.ndarray:
    """Return the share of runs that score above each threshold, as ``[3, thresholds]``.

    Example:
        >>> performance_profile([[0.0, 0.4], [0.6, 1.0]], [0.0, 0.5])[0].tolist()
        [0.75, 0.5]
    """

    def shares(tasks: list[np.ndarray]) -> np.ndarray:
        return np.mean([(x[..., None] > np.asarray(thresholds)).mean(1) for x in tasks], axis=0)

    return _with_interval(shares, scores)


def probability_of_improvement(scores: Scores, others: Scores) -> np.ndarray:
    """Return the chance that a run beats one of ``others`` on a random task, as ``[3]``.

    A tie counts as half.

    Example:
        >>> float(probability_of_improvement([[1.0, 3.0]], [[1.0, 2.0]])[0])
        0.625
    """
    if len(scores) != len(others):
        raise ValueError(f"One method has {len(scores)} tasks, and the other {len(others)}.")

    def chance(tasks: list[np.ndarray]) -> np.ndarray:
        pairs = zip(tasks[: len(scores)], tasks[len(scores) :], strict=True)
        signs = [np.sign(x[:, :, None] - y[:, None]).mean((1, 2)) for x, y in pairs]
        return (1 + np.mean(signs, axis=0)) / 2

    return _with_interval(chance, [*scores, *others])


def _with_interval(statistic: Callable[[list[np.ndarray]], Any], scores: Scores) -> np.ndarray:
    """``statistic`` takes ``[resamples, runs]`` for each task."""
    tasks = [np.asarray(task, dtype=float) for task in scores]
    if not tasks or not all(x.ndim == 1 and len(x) and np.isfinite(x).all() for x in tasks):
        raise ValueError("Give one sequence of finite scores for each task, with at least one run.")
    generator = np.random.default_rng(0)  # The same runs give the same report.
    resampled = statistic([generator.choice(x, (_RESAMPLES, len(x))) for x in tasks])
    interval = np.percentile(resampled, [2.5, 97.5], axis=0)
    return np.concatenate([statistic([x[None] for x in tasks]), interval])
