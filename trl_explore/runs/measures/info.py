"""One number for each episode, from each chosen key of the env's ``info``."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from trl_explore.envs import EnvError
from trl_explore.envs.notes import Notes

STATISTICS = ("last", "sum", "mean", "max", "min")
_SUCCESS_KEYS = ("success", "is_success")
_FOLDS: dict[str, Any] = {"sum": np.add, "mean": np.add, "max": np.fmax, "min": np.fmin}


def statistics_of(info_keys: Any) -> dict[str, str]:
    """Return each key with its statistic, from a name, a list of names, or such a dictionary."""
    if isinstance(info_keys, Mapping):
        return {str(key): str(statistic) for key, statistic in info_keys.items()}
    keys = [] if info_keys is None else info_keys if isinstance(info_keys, list) else [info_keys]
    return dict.fromkeys(map(str, keys), "last")


class InfoTally:
    """Fold each key's values over each env's episode, across rollouts.

    Success is tallied without asking. An episode that never gave a key has no value for it, except
    that it has not succeeded if other episodes have told of their success.

    Args:
        info_keys: as :func:`statistics_of` takes them.

    Attributes:
        statistics: each key that it looks for, with its statistic.
        missing: the keys that were asked for, and that no step has given yet.
    """

    def __init__(self, info_keys: Any = None) -> None:
        self._asked = statistics_of(info_keys)
        self.statistics = dict.fromkeys(_SUCCESS_KEYS, "last") | self._asked
        # For each key that has been seen: each env's value so far, and how many steps gave one.
        self._open: dict[str, np.ndarray] = {}
        self._unrated = 0

    @property
    def missing(self) -> list[str]:
        return [key for key in self._asked if key not in self._open]

    def add(self, notes: Notes, over: Tensor) -> dict[str, list[float]]:
        """Take ``[num_envs, T]`` steps. Return the values of the episodes that ended, by column."""
        for key in notes.keys() & self.statistics.keys():
            if notes[key].shape[2] != 1:
                raise EnvError(f"info[{key!r}] has {notes[key].shape[2]} numbers, and not one.")
            self._open.setdefault(key, np.zeros((2, len(over))))
        ends, columns = over.cpu().numpy(), dict[str, list[float]]()
        rated = next((key for key in _SUCCESS_KEYS if key in self._open), None)
        for key in (key for key in self.statistics if key in self._open):
            given = (
                notes[key][..., 0].cpu().numpy() if key in notes else np.full(ends.shape, np.nan)
            )
            values = np.concatenate(
                [self._step(key, *x) for x in zip(given.T, ends.T, strict=True)]
            )
            if key == rated:  # Many envs mention it only when it is true.
                columns["success"] = [0.0] * self._unrated + np.nan_to_num(values).tolist()
            elif key in self._asked:
                columns[f"info_{key}"] = values[~np.isnan(values)].tolist()
        self._unrated = 0 if rated else self._unrated + int(ends.sum())
        return columns

    def _step(self, key: str, given: np.ndarray, ends: np.ndarray) -> np.ndarray:
        (value, count), statistic = self._open[key], self.statistics[key]
        rows = ~np.isnan(given)
        folded = given if statistic == "last" else _FOLDS[statistic](value, given)
        value[rows] = np.where(count > 0, folded, given)[rows]
        count += rows
        result = value[ends] / (count[ends].clip(1) if statistic == "mean" else 1)
        result[count[ends] == 0], count[ends] = np.nan, 0
        return result

    def begin_row(self) -> None:
        """Earlier episodes belong to a row that has been written."""
        self._unrated = 0

    def drop_unfinished_episodes(self, rows: list[int] | None = None) -> None:
        for _, count in self._open.values():
            count[slice(None) if rows is None else rows] = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "open": {key: x.tolist() for key, x in self._open.items()},
            "unrated": self._unrated,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._open = {
            key: np.array(x) for key, x in state["open"].items() if key in self.statistics
        }
        self._unrated = state["unrated"]
