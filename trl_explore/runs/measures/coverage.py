"""How much of its world an agent has seen, in cells of its observation or of ``info``."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, TensorSpec
from torchrl.envs import EnvBase

from trl_explore.envs import UserEnv
from trl_explore.envs.notes import POSITION, Grid, Notes
from trl_explore.envs.user.observations import as_key
from trl_explore.functional.nested import entry_at
from trl_explore.modules.specs import Path as Entry
from trl_explore.modules.specs import entries_of, has_bounds, index_classes, name_of
from trl_explore.runs.errors import SettingError
from trl_explore.runs.measures.base import Measure, Report
from trl_explore.runs.metrics import Row, reward_and_end
from trl_explore.runs.plots import new_figure, save_figure
from trl_explore.runs.progress import say

_MOST_VALUES_WAITING = 2**18
_MOST_CELLS_A_SIDE = 512
_HALF = 2**31  # Two coordinates share an int64 exactly, so that a picture can place them.
_RECENCY = 4  # A step's weight in a cell's mean bonus is its frame to this power.


class _Source(NamedTuple):
    """An entry of the observation or some of its values, or else a note."""

    name: str
    path: Entry | None = None
    columns: slice = slice(None)

    @property
    def note(self) -> str:
        return self.name.removeprefix("info.")


class Binning:
    """Say which cell each step ends in.

    Attributes:
        names: of what is binned.
        low: where cell 0 begins, for each value or for all.
        width: a cell's size, likewise.
        counts: the cells along each value, or infinity.
        reachable: how many cells there are, if that is known.
        is_top_down: whether an image's second axis points down.
    """

    def __init__(
        self, sources: list[_Source], axes: list[np.ndarray], grid: Grid | None = None
    ) -> None:
        """``axes`` has the ``[3, D]`` low, width and count of each source's values."""
        self._sources, self._axes = sources, axes
        self.low, self.width, self.counts = np.concatenate(axes, axis=1)
        self.names = list(grid.names if grid else (source.name for source in sources))
        total = math.prod(self.counts.tolist())
        self.reachable = grid.reachable if grid else int(total) if total < 1e15 else None
        self.is_top_down = grid is not None and grid.is_top_down

    @classmethod
    def on(cls, grid: Grid) -> "Binning":
        axes = np.array([grid.low, grid.width, grid.counts], float)
        return cls([_Source(POSITION)], [axes], grid)

    @classmethod
    def of(
        cls,
        keys: Sequence[str],
        spec: TensorSpec,
        bins: int,
        width: Any,
        whole: Collection[Entry] = (),
    ) -> "Binning":
        """``width`` is None, one number, or one for each key. ``whole`` floats hold integers."""
        widths = width if isinstance(width, list) else [width] * len(keys)
        if len(widths) != len(keys):
            raise SettingError(f"coverage.width={width} needs one number, or one for each key.")
        sources = [_source(key, entries_of(spec)) for key in keys]
        parts = [_axes(x, spec, bins, own, whole) for x, own in zip(sources, widths, strict=True)]
        return cls(sources, parts)

    @property
    def note_keys(self) -> list[str]:
        return [source.note for source in self._sources if source.path is None]

    def values(self, rollout: TensorDictBase, notes: Notes) -> Tensor | None:
        """Return ``[num_envs, T, D]``, or None if no step of the rollout gave some note."""
        if any(key not in notes for key in self.note_keys):
            return None
        if self.note_keys == [POSITION]:  # It stays on its device.
            return notes[POSITION]
        seen, parts = rollout["next", "observation"], []
        for source in self._sources:
            own = notes[source.note] if source.path is None else entry_at(seen, source.path)
            parts.append(own.reshape(*rollout.shape, -1)[..., source.columns].cpu().double())
        sizes = [part.shape[2] for part in parts]
        if sizes != [x.shape[1] for x in self._axes]:  # A note's length is not known until now.
            self._axes = [
                np.broadcast_to(x, (3, n)) for x, n in zip(self._axes, sizes, strict=True)
            ]
            self.low, self.width, self.counts = np.concatenate(self._axes, axis=1)
        return torch.cat(parts, dim=2)

    def cells(self, values: np.ndarray) -> np.ndarray:
        """Return ``[N, D]`` whole numbers. A value beyond a bound is in the outermost cell."""
        cells, has_end = np.floor((values - self.low) / self.width), np.isfinite(self.counts)
        return np.where(has_end, cells.clip(0, self.counts - 1), cells).astype(np.int64)

    def __str__(self) -> str:
        widths = [f"{x:.3g}" for x in self.width]
        shown = widths[0] if len(set(widths)) == 1 else " x ".join(widths[:8])
        total = f", of which there are {self.reachable:,}" if self.reachable else ""
        return f"{', '.join(self.names)} in cells of {shown}{total}"


def _source(key: str, entries: dict[Entry, TensorSpec]) -> _Source:
    named = {name_of(path): path for path in entries}
    whole, (start, _, last) = ".".join(as_key(tuple(key.split(".")))), key.rpartition(".")
    if whole in named:
        return _Source(key, named[whole])
    path = named.get(whole.rpartition(".")[0]) if start else None
    if path is not None and last.isdecimal() and int(last) < entries[path].shape.numel():
        return _Source(key, path, slice(int(last), int(last) + 1))
    if key.startswith("info.") and key != "info.":
        return _Source(key)
    offered = ", ".join(f"{name} {list(entries[path].shape)}" for name, path in named.items())
    raise SettingError(
        f"coverage.keys has {key}, but the observation's entries are {offered}. Name one, one of "
        f"its values as {next(iter(named))}.0, or a key of info as info.KEY."
    )


def _axes(
    source: _Source, spec: TensorSpec, bins: int, width: float | None, whole: Collection[Entry]
) -> np.ndarray:
    """Return the low, width and count of each of a source's values, as ``[3, D]``."""
    if source.path is None:
        return np.array([[0], [width or 1], [np.inf]], float)
    entry = entries_of(spec)[source.path]
    low, high = (torch.full(entry.shape, x, dtype=torch.float64) for x in (-torch.inf, torch.inf))
    if classes := index_classes(entry):
        low, high = low.zero_(), (torch.tensor(classes) - 1).expand(entry.shape).double()
    elif isinstance(entry, Bounded):
        low, high = entry.space.low.cpu().double(), entry.space.high.cpu().double()
    low, high = low.flatten()[source.columns], high.flatten()[source.columns]
    is_bounded = has_bounds(low, high)
    is_whole = source.path in whole or not entry.dtype.is_floating_point
    if width is None and not is_whole and not (is_bounded | (low == high)).all():
        raise SettingError(
            f"coverage.keys has {source.name}, which has no bounds to cut into coverage.bins: give "
            "a cell's size in the env's units, as in coverage.width=0.5."
        )
    span = (high - low + is_whole).where(is_bounded, 1.0)
    widths = span / bins if width is None and not is_whole else torch.full_like(low, width or 1)
    counts = (span / widths - 1e-9).ceil().where(is_bounded, torch.inf).where(low != high, 1.0)
    return torch.stack([low.where(is_bounded, 0.0), widths, counts]).numpy()


class Coverage(Measure):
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

    @classmethod
    def of(
        cls,
        env: EnvBase,
        keys: str | list[str] | None = None,
        bins: int = 16,
        width: float | list[float] | None = None,
    ) -> "Coverage | None":
        """Return the measure that the keys under ``coverage`` describe, if there is any to take.

        Without ``keys`` it counts the agent's position, where the env knows one.
        """
        base = getattr(env, "base_env", env)
        if keys is None:
            grid = base.grid if hasattr(type(base), "grid") else None
            return None if grid is None else cls(Binning.on(grid))
        if keys == []:
            return None
        spec = env.full_observation_spec_unbatched["observation"]
        whole = base.observations.whole_paths if isinstance(base, UserEnv) else ()
        names = [str(key) for key in (keys if isinstance(keys, list) else [keys])]
        binning = Binning.of(names, spec, bins, width, whole)
        say(f"Coverage counts {binning}.")
        return cls(binning)

    @property
    def note_keys(self) -> list[str]:
        return self.binning.note_keys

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

    def _totals(self) -> dict[str, Any]:
        self._count()
        unit = "rooms" if self.binning.names == ["info.room"] else "cells"
        totals: dict[str, Any] = {f"{unit}_visited": len(self.ids)}
        if self.binning.reachable:
            totals["coverage"] = len(self.ids) / self.binning.reachable
        return totals

    def columns(self, report: Report) -> Row:
        """Return the totals, and the mean cells of the episodes that ended since the last row."""
        totals = self._totals()
        counts, self._of_episodes = self._of_episodes, []
        name = "episode_" + next(iter(totals)).removesuffix("_visited")
        return totals | {name: sum(counts) / len(counts) if counts else None}

    def summary(self, folder: Path, title: str) -> dict[str, Any]:
        """Return the totals, and draw the heat maps if the cells have two dimensions."""
        if (maps := self.maps()) is not None:
            save_heat_maps(folder / "coverage.png", self.binning, *maps, title)
        return self._totals() | {"binning": str(self.binning)}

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


def save_heat_maps(
    path: Path,
    binning: Binning,
    cells: np.ndarray,
    visits: np.ndarray,
    bonus: np.ndarray,
    title: str,
) -> None:
    """Draw where the agent has been, and where its bonus was high."""
    from matplotlib.colors import LogNorm

    first, last = cells.min(1), cells.max(1)
    if binning.reachable and binning.counts.max() <= _MOST_CELLS_A_SIDE:
        first, last = first * 0, binning.counts.astype(int) - 1
    # Far too many cells are merged, with the visits summed.
    step = -((first - last - 1) // _MOST_CELLS_A_SIDE)
    (across, up), shape = (cells - first[:, None]) // step[:, None], (last - first) // step + 1
    counts, sums = np.zeros((2, *shape[::-1]))
    np.add.at(counts, (up, across), visits)
    np.add.at(sums, (up, across), visits * bonus)
    counts[counts == 0] = np.nan
    panels: dict[str, Any] = {"visits": (counts, LogNorm(), "viridis")}
    if np.isfinite(bonus).any():
        panels["mean bonus, weighted to late visits"] = (sums / counts, None, "magma")

    is_squares = binning.is_top_down  # Whose numbers belong at their middles.
    ends = binning.low + binning.width * (np.stack([first, first + shape * step]) - is_squares / 2)
    names = binning.names if len(binning.names) == 2 else [f"{binning.names[0]}.{x}" for x in "01"]
    figure = new_figure(3.7 * len(panels), 3.4)
    figure.suptitle(title, parse_math=False, fontsize=10, wrap=True)
    for place, (name, (values, norm, colours)) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), place, facecolor="#dddddd")
        axes.set_title(name, size=10)
        aspect: Any = "equal" if binning.width[0] == binning.width[1] else "auto"
        extent = tuple(ends.T.flatten())
        figure.colorbar(
            axes.imshow(values, colours, norm, aspect=aspect, origin="lower", extent=extent)
        )
        axes.set_xlabel(names[0], parse_math=False)
        axes.set_ylabel(names[1], parse_math=False)
        if is_squares:
            axes.invert_yaxis()
            axes.locator_params(integer=True, nbins=10)
    save_figure(path, figure)
