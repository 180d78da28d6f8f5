"""One number for each episode, from each chosen key of the env's ``info``."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.envs import EnvError
from trl_explore.envs.notes import Notes
from trl_explore.runs.measures.base import SUCCESS_KEYS, Measure, Report
from trl_explore.runs.metrics import Row, reward_and_end

STATISTICS = ("last", "sum", "mean", "max", "min")
_MOST_ROLLOUTS_WAITING = 256
_FOLDS: dict[str, Any] = {"sum": np.add, "mean": np.add, "max": np.fmax, "min": np.fmin}


def statistics_of(info_keys: Any) -> dict[str, str]:
    """Return each key with its statistic, from a name, a list of names, or such a dictionary."""
    if isinstance(info_keys, Mapping):
        return {str(key): str(statistic) for key, statistic in info_keys.items()}
    keys = [] if info_keys is None else info_keys if isinstance(info_keys, list) else [info_keys]
    return dict.fromkeys(map(str, keys), "last")


def keys_to_log(env: Any, info_keys: Any) -> dict[str, str]:
    """Do as :func:`statistics_of` does, and add the keys that the env's own benchmark needs."""
    return statistics_of(
        list(vars(getattr(env, "base_env", env)).get("info_keys", ()))
    ) | statistics_of(info_keys)


class InfoTally:
    """Fold each key's values over each env's episode, across rollouts.

    Success is tallied without asking. An episode that never gave a key has no value for it, except
    that it has not succeeded if other episodes have told of their success.

    Args:
        info_keys: as :func:`statistics_of` takes them.

    Attributes:
        statistics: each key that it looks for, with its statistic.
    """

    def __init__(self, info_keys: Any = None) -> None:
        self._asked = statistics_of(info_keys)
        self.statistics = dict.fromkeys(SUCCESS_KEYS, "last") | self._asked
        # For each key that has been seen: each env's value so far, and how many steps gave one.
        self._open: dict[str, np.ndarray] = {}
        self._unrated = 0

    def add(self, notes: Notes, over: Tensor) -> dict[str, list[float]]:
        """Take ``[num_envs, T]`` steps. Return the values of the episodes that ended, by column."""
        for key in notes.keys() & self.statistics.keys():
            if notes[key].shape[2] != 1:
                raise EnvError(f"info[{key!r}] has {notes[key].shape[2]} numbers, and not one.")
            self._open.setdefault(key, np.zeros((2, len(over))))
        ends, columns = over.cpu().numpy(), dict[str, list[float]]()
        rated = next((key for key in SUCCESS_KEYS if key in self._open), None)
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


class EpisodeInfo(Measure):
    """Report ``success`` and ``info_KEY``, as means over the episodes since the last row.

    Args:
        info_keys: as :func:`statistics_of` takes them.
    """

    def __init__(self, info_keys: Any = None) -> None:
        self._keys, self._tally = list(statistics_of(info_keys)), InfoTally(info_keys)
        self._ended = defaultdict[str, list[float]](list)
        self._silent_ends: list[Tensor] = []

    @property
    def note_keys(self) -> list[str]:
        return self._keys

    def add(self, rollout: TensorDictBase, notes: Notes, frames: int) -> None:
        over = reward_and_end(rollout)[1]
        if notes.keys() & self._tally.statistics.keys():
            self._count_silent_steps()
            self._count(notes, over)
        else:  # Most envs say nothing, and should not wait for a GPU at every rollout.
            self._silent_ends.append(over)
            if len(self._silent_ends) > _MOST_ROLLOUTS_WAITING:
                self._count_silent_steps()

    def _count(self, notes: Notes, over: Tensor) -> None:
        for name, values in self._tally.add(notes, over).items():
            self._ended[name] += values

    def _count_silent_steps(self) -> None:
        if self._silent_ends:
            self._count({}, torch.cat(self._silent_ends, 1))
            self._silent_ends.clear()

    def drop_unfinished_episodes(self, rows: list[int] | None = None) -> None:
        self._count_silent_steps()
        self._tally.drop_unfinished_episodes(rows)

    def columns(self, report: Report) -> Row:
        self._count_silent_steps()
        self._tally.begin_row()
        ended, self._ended = self._ended, defaultdict(list)
        return {name: sum(values) / len(values) for name, values in ended.items() if values}

    def state_dict(self) -> dict[str, Any]:
        self._count_silent_steps()
        return self._tally.state_dict() | {"ended": dict(self._ended)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._tally.load_state_dict(state)
        self._ended = defaultdict(list, state["ended"])
