"""How much of its world an agent has seen."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.envs.notes import Notes
from trl_explore.runs.episodes import reward_and_end
from trl_explore.runs.measures.binning import Binning

_MOST_VALUES_WAITING = 2**18
_HALF = 2**31  # Two coordinates share an int64 exactly, so that a picture can place them.
_RECENCY = 4  # A step's weight in a cell's mean bonus is its frame to this power.


class Coverage:
    """Count the visits to each cell, over the run and within each episode.

    Attributes:
        ids: each visited cell's number, in order.
        sums: for each of them, its visits, the weighted sum of its bonus, and the sum of weights.
    """

    def __init__(self, binning: Binning) -> None:
        self.binning, self.ids, self.sums = binning, np.empty(0, np.int64), np.empty((3, 0))
        self._waiting: list[tuple[Tensor, Tensor, Tensor | None, int]] = []
        self._size = 0
        # The envs and the cells of the episodes under way, and the counts of those that ended.
        self._open, self._of_episodes = np.empty((2, 0), np.int64), list[int]()

    def add(self, rollout: TensorDictBase, notes: Notes, frames: int) -> None:
        """Keep a rollout's part until there is enough to count at once."""
        values = self.binning.values(rollout, notes)
        if values is None:
            values = torch.full((*rollout.shape, len(self.binning.low)), torch.nan)
        if self._waiting and values.shape[2] != self._waiting[0][0].shape[2]:
            self._count()
        bonus = rollout.get(("next", "intrinsic_reward"), None)
        self._waiting.append((values, reward_and_end(rollout)[1], bonus, frames))
        self._size += values.numel()
        if self._size > _MOST_VALUES_WAITING:
            self._count()

    def _count(self) -> None:
        if not self._waiting:
            return
        values, over, bonuses, frames = zip(*self._waiting, strict=True)
        self._waiting, self._size = [], 0
        seen, ends = (torch.cat(x, 1).cpu().numpy() for x in ([x.double() for x in values], over))
        is_known = np.isfinite(seen).all(2)
        ids = _numbered(self.binning.cells(seen[is_known])) if is_known.any() else self.ids[:0]
        weights = np.repeat(np.array(frames, float) ** _RECENCY, [x.shape[1] for x in over])
        bonus = np.zeros(ends.shape)
        if bonuses[0] is None:
            weights = np.zeros_like(weights)
        else:
            bonus = torch.cat(bonuses, 1)[..., 0].cpu().numpy()
        terms = [np.broadcast_to(x, ends.shape)[is_known] for x in (1.0, weights * bonus, weights)]
        self.ids, places = np.unique(np.concatenate([self.ids, ids]), return_inverse=True)
        pairs = zip(self.sums, terms, strict=True)
        self.sums = np.stack([np.bincount(places, np.concatenate(x), len(self.ids)) for x in pairs])
        self._count_episodes(ids, ends, is_known)

    def _count_episodes(self, ids: np.ndarray, ends: np.ndarray, is_known: np.ndarray) -> None:
        envs = len(ends)
        # Env i's episodes are i, i + envs and so on, of which the first was under way.
        episodes = (ends.cumsum(1) - ends) * envs + np.arange(envs)[:, None]
        episode, cell = np.concatenate([self._open, np.stack([episodes[is_known], ids])], axis=1)
        order = np.lexsort([cell, episode])
        episode, cell = episode[order], cell[order]
        is_first = (np.diff(episode, prepend=-1) != 0) | (np.diff(cell, prepend=0) != 0)
        episode, cell = episode[is_first], cell[is_first]
        counts = np.bincount(episode, minlength=episodes.max() + 1)
        self._of_episodes += counts[episodes[ends]].tolist()
        is_open = episode // envs == ends.sum(1)[episode % envs]
        self._open = np.stack([episode[is_open] % envs, cell[is_open]])

    def totals(self) -> dict[str, Any]:
        self._count()
        unit = "rooms" if self.binning.names == ["info.room"] else "cells"
        totals: dict[str, Any] = {f"{unit}_visited": len(self.ids)}
        if self.binning.reachable:
            totals["coverage"] = len(self.ids) / self.binning.reachable
        return totals

    def end_row(self) -> dict[str, Any]:
        """Return the totals, and the mean cells of the episodes that ended since the last row."""
        totals = self.totals()
        counts, self._of_episodes = self._of_episodes, []
        name = "episode_" + next(iter(totals)).removesuffix("_visited")
        return totals | {name: sum(counts) / len(counts) if counts else None}

    def maps(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Return the ``[2, N]`` visited cells, their visits and mean bonus, if they are 2D."""
        self._count()
        if len(self.binning.low) != 2 or not len(self.ids):
            return None
        across, up = np.divmod(self.ids + _HALF, 2 * _HALF)
        with np.errstate(invalid="ignore"):
            return np.stack([across, up - _HALF]), self.sums[0], self.sums[1] / self.sums[2]

    def drop_unfinished_episodes(self, rows: list[int] | None = None) -> None:
        self._count()
        self._open = self._open[:, ~np.isin(self._open[0], self._open[0] if rows is None else rows)]

    def state_dict(self) -> dict[str, Any]:
        self._count()
        arrays = {"ids": self.ids, "sums": self.sums, "open": self._open}
        tensors = {name: torch.tensor(x) for name, x in arrays.items()}
        return tensors | {"of_episodes": self._of_episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.ids, self.sums, self._open = (state[x].numpy().copy() for x in ("ids", "sums", "open"))
        self._of_episodes = list(state["of_episodes"])


def _numbered(cells: np.ndarray) -> np.ndarray:
    """One number for each of ``[N, D]`` cells. Beyond two dimensions it is a 64-bit hash."""
    if cells.shape[1] <= 2:
        return cells.clip(1 - _HALF, _HALF - 1) @ np.array([2 * _HALF, 1])[-cells.shape[1] :]
    return cells @ (np.random.default_rng(0).integers(2**62, size=cells.shape[1]) * 2 + 1)
