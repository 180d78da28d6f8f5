"""The rows of ``metrics.csv``."""

import csv
import io
import itertools
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.runs.episodes import EpisodeTally, reward_and_end
from trl_explore.runs.errors import RunError
from trl_explore.runs.files import replacing, writing

Row = dict[str, float | None]

COUNTERS = ("frames", "updates", "seconds", "emulator_frames", "episodes")
_EPISODE_COLUMNS = ("episode_return", "episode_length")


class Metrics:
    """Gather metrics as tensors, and read them only when a row is due.

    Attributes:
        rows: the rows so far. They are part of the state, so a resumed run has each just once.
        largest_return: the largest size of any episode's return in those rows.
    """

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.largest_return = 0.0
        self._tally = EpisodeTally()
        self._steps: list[tuple[Tensor, Tensor]] = []
        self._figures: dict[str, list[Tensor]] = defaultdict(list)

    def add_steps(self, rollout: TensorDictBase) -> None:
        self._steps.append(reward_and_end(rollout))
        after = rollout.get("next")
        for key in after.keys():  # noqa: SIM118
            if key == "intrinsic_reward" or key.endswith("_bonus"):
                name = "bonus" if key == "intrinsic_reward" else key
                self._figures[f"{name}_raw"].append(after.get(f"{key}_raw").mean())
                self._figures[f"{name}_scaled"].append(after.get(key).mean())

    def add_figures(self, results: TensorDictBase) -> None:
        """Keep each entry that is a single number."""
        for name, value in results.items():
            if isinstance(value, Tensor) and value.ndim == 0:
                self._figures[name].append(value.detach())

    def add_values(self, columns: dict[str, list[float]]) -> None:
        for name, values in columns.items():
            self._figures[name] += torch.tensor(values, dtype=torch.float64).unbind()

    def end_row(self, counters: Row, more: Row | None = None) -> Row:
        """Add a row with the means since the last. The return is None if no episode ended."""
        figures = self._gathered()
        self._figures.clear()
        if "episode_return" in figures:
            largest = figures["episode_return"].abs().max().item()
            self.largest_return = max(self.largest_return, largest)
        row = {**counters, "episodes": len(figures.get("episode_return", ()))}
        row |= dict.fromkeys(_EPISODE_COLUMNS)
        # A metric is NaN where its batch had nothing to measure it on.
        means = {name: values.nanmean().item() for name, values in figures.items()}
        row |= {name: None if math.isnan(x) else x for name, x in means.items()}
        self.rows.append(row | (more or {}))
        return self.rows[-1]

    def _gathered(self) -> dict[str, Tensor]:
        """Return each metric's values since the last row, as a vector on the CPU."""
        if self._steps:
            reward, over = (torch.cat(parts, 1).cpu() for parts in zip(*self._steps, strict=True))
            self._steps.clear()
            for name, values in zip(_EPISODE_COLUMNS, self._tally.add(reward, over), strict=True):
                self._figures[name] += values.unbind()
        return {name: _on_the_host(values) for name, values in self._figures.items() if values}

    def drop_unfinished_episodes(self, rows: list[int] | None = None) -> None:
        """Forget the episodes so far of these envs, or of all, since they were cut short."""
        self._gathered()
        if rows is None or self._tally.unfinished is None:
            self._tally.unfinished = None
        else:
            self._tally.unfinished.view(2, -1)[:, rows] = 0

    def state_dict(self) -> dict[str, Any]:
        figures = self._gathered()
        state = {"rows": self.rows, "figures": figures, "unfinished": self._tally.unfinished}
        return state | {"largest_return": self.largest_return}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows, self._tally.unfinished = state["rows"], state["unfinished"]
        self.largest_return = state.get("largest_return", 0.0)
        for name, values in state["figures"].items():
            self._figures[name] = list(values.clone())


def _on_the_host(values: list[Tensor]) -> Tensor:
    """Those from before a resume are there already. The others take one transfer."""
    runs = itertools.groupby(values, lambda value: value.device)
    return torch.cat([torch.stack(list(run)).cpu().double() for _, run in runs])


def write_rows(path: Path, rows: list[Row]) -> None:
    """Write the whole file anew."""
    columns = _columns(rows) or ["frames"]
    with replacing(path) as file:
        file.write(_as_csv(columns, [dict(zip(columns, columns, strict=True)), *rows]))


def append_last_row(path: Path, rows: list[Row]) -> None:
    """The file gains a column when a new metric appears, as losses do after the warm-up."""
    columns = _columns(rows[:-1])
    if not rows[-1].keys() <= set(columns):
        return write_rows(path, rows)
    with writing(path), path.open("ab") as file:
        file.write(_as_csv(columns, rows[-1:]))


def read_rows(path: Path) -> list[Row]:
    """Return a file's rows, less any that a killed run left half written."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
        lines = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1]))
        return [{name: float(x) if x else None for name, x in line.items()} for line in lines]
    except (OSError, ValueError, TypeError, csv.Error) as error:
        raise RunError(f"{path} cannot be read ({error}).") from error


def _columns(rows: list[Row]) -> list[str]:
    return list({name: None for row in rows for name in row})


def _as_csv(columns: list[str], rows: list[Any]) -> bytes:
    text = io.StringIO()
    csv.DictWriter(text, columns, lineterminator="\n").writerows(
        {name: f"{x:.6g}" if isinstance(x, float) else x for name, x in row.items()} for row in rows
    )
    return text.getvalue().encode()
