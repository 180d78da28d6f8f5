"""Reading episodes from a table that has one row for each observation."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np


def episodes_in_table(
    table: Any,
    time: str,
    observations: Sequence[str],
    action: str | Sequence[str] | None,
    episode: str | None,
) -> list[dict[str, np.ndarray]]:
    """Return what ``Trajectories.from_episodes`` takes. ``from_table`` explains the arguments."""
    names = [observations] if isinstance(observations, str) else list(observations)
    if not names:
        raise ValueError("observations must name at least one column.")
    times, seen = _times(table, time), np.stack([_numbers(table, name) for name in names], 1)
    _require(time, np.isfinite(times))
    for name, values in zip(names, seen.T, strict=True):
        _require(name, ~np.isinf(values), "infinite")
        if np.isnan(values).all():
            raise ValueError(f"The column {name!r} has no values.")
    ids = np.zeros(len(times), int)
    if episode is not None:
        ids = _choices(table, episode, np.ones(len(times), bool))

    # Episodes keep the order of their first rows, so that a split does not depend on their names.
    order = np.lexsort((times, np.unique(ids, return_index=True)[1][ids]))
    groups = np.split(order, np.flatnonzero(np.diff(ids[order])) + 1)
    is_followed = np.ones(len(times), bool)
    is_followed[[rows[-1] for rows in groups]] = False
    if not is_followed.any():
        raise ValueError("No episode has two rows, so there is no step to learn from.")
    if lone := sum(len(rows) == 1 for rows in groups):
        warnings.warn(f"{lone} episodes have only one row, and are left out.", stacklevel=3)

    actions = np.zeros(len(times), int)
    if isinstance(action, str):
        actions = _choices(table, action, is_followed)
    elif action:
        actions = np.stack([_numbers(table, name) for name in action], 1)
        for name, values in zip(action, actions.T, strict=True):
            _require(name, np.isfinite(values) | ~is_followed)
    return [
        {"observations": seen[x], "mask": ~np.isnan(seen[x]), "times": times[x]}
        | {"actions": actions[x[:-1]]}
        for x in groups
        if len(x) > 1
    ]


def _column(table: Any, name: str) -> Any:
    names = list(table.dtype.names or ()) if isinstance(table, np.ndarray) else list(table.keys())
    if name not in names:
        raise ValueError(f"The table has no column {name!r}: it has {names}.")
    return table[name]


def _numbers(table: Any, name: str) -> np.ndarray:
    column = _column(table, name)
    try:
        return np.asarray(column, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The column {name!r} must hold numbers, with NaN where one is missing: {error}. When "
            "pandas reads the file, set na_values=, decimal= or parse_dates=."
        ) from None


def _times(table: Any, name: str) -> np.ndarray:
    """Dates and durations become seconds."""
    column = _column(table, name)
    if (kind := getattr(getattr(column, "dtype", None), "kind", "")) not in ("M", "m"):
        return _numbers(table, name)
    times = np.asarray(column, dtype=f"{kind}8[us]")
    return (times - np.zeros((), times.dtype)) / np.timedelta64(1, "s")


def _choices(table: Any, name: str, is_needed: np.ndarray) -> np.ndarray:
    """Return each needed row's place among the sorted, distinct values of those rows."""
    labels = np.asarray(_column(table, name), dtype=object)
    is_given = np.array([_is_given(x) for x in labels], bool)
    _require(name, is_given | ~is_needed)
    places = np.zeros(len(labels), int)
    try:
        places[is_needed] = np.unique(labels[is_needed], return_inverse=True)[1]
    except TypeError:
        raise ValueError(f"The column {name!r} mixes text and numbers.") from None
    return places


def _is_given(label: Any) -> bool:
    # NaN and NaT are unequal to themselves, and pandas's NA compares as NA.
    return label is not None and isinstance(same := label == label, bool | np.bool_) and bool(same)


def _require(name: str, is_fine: np.ndarray, fault: str = "missing or infinite") -> None:
    if not is_fine.all():
        row = int(np.argmin(is_fine))
        raise ValueError(f"In row {row}, counting from 0, the column {name!r} is {fault}.")
