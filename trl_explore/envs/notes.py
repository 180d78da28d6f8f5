"""What an env says beside its steps, and where its agent is. No learner sees either."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_explore.envs.checks import EnvError

# Among the notes. It cannot be a key of `info`, as users type those.
POSITION = ""

Notes = dict[str, Tensor]


class Grid(NamedTuple):
    """The cells that an agent's position falls in.

    Attributes:
        names: of the two axes, across and then up.
        low: where the first cell begins on each.
        width: a cell's size on each.
        counts: the cells along each.
        reachable: how many cells are no walls, if that is known.
        is_top_down: whether the second axis points down in the env's own images.
    """

    names: tuple[str, str]
    low: tuple[float, float]
    width: tuple[float, float]
    counts: tuple[int, int]
    reachable: int | None = None
    is_top_down: bool = False

    @classmethod
    def of_squares(cls, across: int, down: int, reachable: int | None = None) -> "Grid":
        return cls(("column", "row"), (0, 0), (1, 1), (across, down), reachable, True)


def values_in(infos: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> Notes:
    """Return ``[num_envs, D]`` numbers for each key that some copy gave, with NaN for the others.

    A dot in a key leads into a nested dictionary.
    """
    notes = {}
    for key in keys if any(infos) else ():
        given = {row: x for row, info in enumerate(infos) if (x := value_at(info, key)) is not None}
        if given:
            try:
                numbers = np.array([np.ravel(x) for x in given.values()], dtype=np.float64)
            except (TypeError, ValueError):
                shown = f"{next(iter(given.values()))!r:.60}"
                raise EnvError(f"info[{key!r}] is {shown}, but it must be numbers.") from None
            column = np.full((len(infos), numbers.shape[1]), np.nan)
            column[list(given)] = numbers
            notes[key] = torch.from_numpy(column)
    return notes


def value_at(info: Any, key: str) -> Any:
    """Return what a dotted key leads to, or None."""
    if key in info or "." not in key:
        return info.get(key)
    first, _, rest = key.partition(".")
    return value_at(info[first], rest) if isinstance(info.get(first), Mapping) else None


def stacked(parts: Sequence[Notes], dim: int) -> Notes:
    """Stack notes along a new dimension. Where one lacks a key, that is NaN."""
    joined = {}
    for key in dict.fromkeys(key for part in parts for key in part):
        columns: list[Any] = [part.get(key) for part in parts]
        if any(column is None for column in columns):
            blank = torch.full_like(next(x for x in columns if x is not None), torch.nan)
            columns = [blank if x is None else x for x in columns]
        try:
            joined[key] = torch.stack(columns, dim)
        except RuntimeError:
            raise EnvError(f"info[{key!r}] changes its length from step to step.") from None
    return joined


class Notebook:
    """Gather an env's notes on each step of a rollout.

    Args:
        env: a ``BatchedEnv``. Once this is its ``notebook``, its transformed env fills it.
        keys: those of ``info``, and perhaps ``POSITION``.
    """

    def __init__(self, env: Any, keys: Sequence[str]) -> None:
        self._env, self._steps, self._rollout = env, list[Notes](), Notes()
        self._wants_position = POSITION in keys and env.grid is not None
        self._keys = [key for key in keys if key != POSITION]

    def read(self) -> Notes:
        """Return the notes on the last step. Call it before any reset."""
        notes = self._env.said(self._keys)
        return notes | {POSITION: self._env.place()} if self._wants_position else notes

    def add(self) -> None:
        """Keep the notes on the last step."""
        self._steps.append(self.read())

    def add_rollout(self, notes: Notes) -> None:
        """Keep ``[num_envs, T, D]`` notes, in place of those on single steps."""
        self._rollout = notes

    def take(self) -> Notes:
        """Return ``[num_envs, T, D]`` notes on the steps since the last call."""
        steps, rollout, self._steps, self._rollout = self._steps, self._rollout, [], {}
        return rollout or stacked(steps, 1)


def start_notebook(env: Any, keys: Sequence[str]) -> Notebook:
    """Have one of our envs, under its transforms, take notes. Any other env has none to give."""
    base = getattr(env, "base_env", env)
    if not hasattr(type(base), "notebook"):
        return Notebook(None, ())
    base.notebook = Notebook(base, keys)
    return base.notebook
