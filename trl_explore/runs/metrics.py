"""The rows of ``metrics.csv``."""

import csv
import importlib.util
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_explore.runs.episodes import EpisodeTally, reward_and_end
from trl_explore.runs.errors import SettingError

LOGGERS = ("csv", "tensorboard", "wandb")
_BONUS_COLUMNS = {"bonus_raw": "intrinsic_reward_raw", "bonus_scaled": "intrinsic_reward"}


class Metrics:
    """Gather figures as tensors, and read them only when a row is due."""

    def __init__(self) -> None:
        self._tally = EpisodeTally()
        self._steps: list[tuple[Tensor, Tensor]] = []
        self._figures: dict[str, list[Tensor]] = defaultdict(list)

    def add_steps(self, rollout: TensorDictBase) -> None:
        self._steps.append(reward_and_end(rollout))
        for column, key in _BONUS_COLUMNS.items():
            if (bonus := rollout.get(("next", key), None)) is not None:
                self._figures[column].append(bonus.mean())

    def add_figures(self, results: TensorDictBase) -> None:
        """Keep each entry that is a single number."""
        for name, value in results.items():
            if value.ndim == 0:
                self._figures[name].append(value)

    def take_means(self) -> dict[str, float | None]:
        """Return the means since the last call. The return is None if no episode ended."""
        reward, over = (torch.cat(parts, dim=1) for parts in zip(*self._steps, strict=True))
        returns, lengths = self._tally.add(reward, over)
        means: dict[str, float | None] = {"episodes": len(returns)}
        for name, values in (("episode_return", returns), ("episode_length", lengths)):
            means[name] = values.mean().item() if len(values) else None
        for name, parts in self._figures.items():
            means[name] = torch.stack(parts).mean().item()
        self._steps.clear()
        self._figures.clear()
        return means


class MetricsFile:
    """A CSV file that gains a column when a new figure appears, as losses do after the warm-up."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns: list[str] = []
        self.rows: list[dict[str, float | None]] = []

    def append(self, row: dict[str, float | None]) -> None:
        self.rows.append(row)
        if new_columns := [name for name in row if name not in self.columns]:
            self.columns += new_columns
            partial = self.path.with_suffix(".partial")
            self._write(partial, "w", self.rows)
            partial.replace(self.path)
        else:
            self._write(self.path, "a", [row])

    def _write(self, path: Path, mode: str, rows: list[dict[str, float | None]]) -> None:
        with path.open(mode, newline="") as file:
            writer = csv.DictWriter(file, self.columns)
            if mode == "w":
                writer.writeheader()
            for row in rows:
                writer.writerow(
                    {name: f"{x:.6g}" if isinstance(x, float) else x for name, x in row.items()}
                )


def check_logger(name: str) -> None:
    """Refuse a logger whose package is missing."""
    if name != "csv" and importlib.util.find_spec(name) is None:
        raise SettingError(
            f'logger={name} needs an extra: run `pip install ".[{name}]"` in the checkout.'
        )


def make_logger(name: str, folder: Path, config: dict[str, Any]) -> Any:
    """Return the TorchRL logger that writes beside the CSV file, or None."""
    if name == "csv":
        return None
    from torchrl.record.loggers import TensorboardLogger, WandbLogger

    if name == "tensorboard":
        return TensorboardLogger("tensorboard", log_dir=str(folder))
    return WandbLogger(folder.name, save_dir=str(folder), project="trl_explore", config=config)
