"""Scores over several tasks, with 95% stratified bootstrap intervals (Agarwal et al. 2021).

Each function takes a method's scores as one sequence for each task, with a value for each run. It
resamples the runs within each task, and returns the estimate and its interval's two ends. Tasks
count equally, whatever their numbers of runs. See arXiv:2108.13264.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Scores = Sequence[Sequence[float]]

_RESAMPLES = 2000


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
