"""Cutting chosen entries of the observation, or of ``info``, into cells."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, TensorSpec

from trl_explore.envs.notes import POSITION, Grid, Notes
from trl_explore.envs.user.observations import as_key
from trl_explore.functional.nested import entry_at
from trl_explore.modules.encoders import has_bounds, index_classes
from trl_explore.modules.specs import Path, entries_of, name_of
from trl_explore.runs.errors import SettingError


class _Source(NamedTuple):
    """An entry of the observation or some of its values, or else a note."""

    name: str
    path: Path | None = None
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

    def __init__(self, sources: list[_Source], axes: np.ndarray, grid: Grid | None = None) -> None:
        self._sources, (self.low, self.width, self.counts) = sources, axes
        self.names = list(grid.names if grid else (source.name for source in sources))
        total = math.prod(self.counts.tolist())
        self.reachable = grid.reachable if grid else int(total) if total < 1e15 else None
        self.is_top_down = grid is not None and grid.is_top_down

    @classmethod
    def on(cls, grid: Grid) -> "Binning":
        return cls([_Source(POSITION)], np.array([grid.low, grid.width, grid.counts], float), grid)

    @classmethod
    def of(
        cls,
        keys: Sequence[str],
        spec: TensorSpec,
        bins: int,
        width: Any,
        whole: Collection[Path] = (),
    ) -> "Binning":
        """``width`` is None, one number, or one for each key. ``whole`` floats hold integers."""
        widths = width if isinstance(width, list) else [width] * len(keys)
        if len(widths) != len(keys):
            raise SettingError(f"coverage.width={width} needs one number, or one for each key.")
        sources = [_source(key, entries_of(spec)) for key in keys]
        parts = [_axes(x, spec, bins, own, whole) for x, own in zip(sources, widths, strict=True)]
        binning = cls(sources, np.concatenate(parts, axis=1))
        binning._sizes = [part.shape[1] for part in parts]
        return binning

    _sizes: list[int] | None = None

    @property
    def note_keys(self) -> list[str]:
        return [source.note for source in self._sources if source.path is None]

    def values(self, rollout: TensorDictBase, notes: Notes) -> Tensor | None:
        """Return ``[num_envs, T, D]``, or None if no step of the rollout gave some note."""
        if any(key not in notes for key in self.note_keys):
            return None
        if self._sizes is None:
            return notes[POSITION]
        seen, parts = rollout["next", "observation"], []
        for source in self._sources:
            own = notes[source.note] if source.path is None else entry_at(seen, source.path)
            parts.append(own.reshape(*rollout.shape, -1)[..., source.columns].cpu().double())
        self._fit_to([part.shape[2] for part in parts])
        return torch.cat(parts, dim=2)

    def _fit_to(self, sizes: list[int]) -> None:
        """A note's length is not known until it is seen."""
        if self._sizes is not None and sizes != self._sizes:
            axes = np.split(
                np.stack([self.low, self.width, self.counts]), np.cumsum(self._sizes), 1
            )
            fitted = [np.broadcast_to(x, (3, size)) for x, size in zip(axes, sizes, strict=False)]
            (self.low, self.width, self.counts), self._sizes = np.concatenate(fitted, 1), sizes

    def cells(self, values: np.ndarray) -> np.ndarray:
        """Return ``[N, D]`` whole numbers. A value beyond a bound is in the outermost cell."""
        cells, has_end = np.floor((values - self.low) / self.width), np.isfinite(self.counts)
        return np.where(has_end, cells.clip(0, self.counts - 1), cells).astype(np.int64)

    def __str__(self) -> str:
        widths = [f"{x:.3g}" for x in self.width]
        shown = widths[0] if len(set(widths)) == 1 else " x ".join(widths[:8])
        total = f", of which there are {self.reachable:,}" if self.reachable else ""
        return f"{', '.join(self.names)} in cells of {shown}{total}"


def _source(key: str, entries: dict[Path, TensorSpec]) -> _Source:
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
    source: _Source, spec: TensorSpec, bins: int, width: float | None, whole: Collection[Path]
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
