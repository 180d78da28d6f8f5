"""Reading episodes from a table that has one row for each observation."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

# Larger whole numbers are codes, and a one-hot vector with a place for each would be mostly unused.
_INDICES = range(256)


def episodes_in_table(
    table: Any,
    time: str,
    observations: Sequence[str],
    action: str | Sequence[str] | None,
    episode: str | None,
) -> tuple[list[dict[str, np.ndarray]], tuple[Any, ...]]:
    """Return what ``Trajectories.from_episodes`` takes, and the labels of the actions.

    ``Trajectories.from_table`` explains the arguments.
    """
    table = pd.DataFrame(table)
    names = [observations] if isinstance(observations, str) else list(observations)
    if not names:
        raise ValueError("observations must name at least one column.")
    times, seen = _numbers(table, time), np.stack([_numbers(table, name) for name in names], 1)
    _require(time, np.isfinite(times))
    for name, values in zip(names, seen.T, strict=True):
        _require(name, ~np.isinf(values), "infinite")
    ids = np.zeros(len(times), int)
    if episode is not None:
        # Episodes keep the order of their first rows, so that a split does not depend on names.
        numbers = _choices(table, episode)[0]
        _require(episode, numbers >= 0)
        ids = pd.factorize(numbers)[0]

    order = np.lexsort((times, ids))
    groups = np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)
    if all(len(rows) < 2 for rows in groups):
        raise ValueError("No episode has two rows, so there is no step to learn from.")
    if lone := sum(len(rows) == 1 for rows in groups):
        warnings.warn(f"{lone} episodes have only one row, and are left out.", stacklevel=3)

    is_last = np.isin(np.arange(len(times)), [rows[-1] for rows in groups])
    actions = np.zeros(len(times), int)
    labels: tuple[Any, ...] = ()
    if isinstance(action, str):
        actions, labels = _choices(table, action)
        _require(action, (actions >= 0) | is_last)
    elif action:
        actions = np.stack([_numbers(table, name) for name in action], 1)
        for name, values in zip(action, actions.T, strict=True):
            _require(name, np.isfinite(values) | is_last)
    episodes = [
        {"observations": seen[x], "mask": ~np.isnan(seen[x]), "times": times[x]}
        | {"actions": actions[x[:-1]]}
        for x in groups
        if len(x) > 1
    ]
    return episodes, labels


def _column(table: pd.DataFrame, name: str) -> pd.Series:
    if name not in table:
        raise ValueError(f"The table has no column {name!r}: it has {list(table)}.")
    return table[name]


def _numbers(table: pd.DataFrame, name: str) -> np.ndarray:
    """Dates and durations become seconds."""
    if (column := _column(table, name)).dtype.kind in "Mm":
        column = (column - column.min()).dt.total_seconds()
    try:
        return column.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The column {name!r} must hold numbers, with NaN where one is missing: {error}. When "
            "pandas reads the file, set na_values=, decimal= or parse_dates=."
        ) from None


def _choices(table: pd.DataFrame, name: str) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Return each row's number, which is -1 for an empty cell, and the label of each number."""
    column = _column(table, name).astype("category")
    try:
        labels = sorted(column.cat.categories.tolist())
    except TypeError:
        raise ValueError(f"The column {name!r} mixes text and numbers.") from None
    if labels and all(type(x) in (int, float) and x in _INDICES for x in labels):
        labels = list(range(int(labels[-1]) + 1))
    numbers = pd.Index(labels, dtype=object).get_indexer(column.astype(object))
    # Only these types can be in a file that loads without running code.
    return numbers, tuple(x if type(x) in (bool, int, float) else str(x) for x in labels)


def _require(name: str, is_fine: np.ndarray, fault: str = "missing or infinite") -> None:
    if not is_fine.all():
        row = int(np.argmin(is_fine))
        raise ValueError(f"In row {row}, counting from 0, the column {name!r} is {fault}.")
