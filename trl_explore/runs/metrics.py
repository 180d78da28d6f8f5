"""What every run keeps count of: its times, returns and losses, and ``metrics.csv``."""

import csv
import io
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_explore.functional import running_returns
from trl_explore.functional.masks import delay
from trl_explore.runs.compile.accelerator import Accelerator
from trl_explore.runs.errors import RunError
from trl_explore.runs.files import replacing, writing

Row = dict[str, float | None]

COUNTERS = ("frames", "updates", "seconds", "emulator_frames", "episodes")
_EPISODE_COLUMNS = ("episode_return", "episode_length")

_MOST_LOSSES_WAITING = 8192


class Clock:
    """Count wall, compile and loop seconds. Time between a checkpoint and a resume is left out.

    Args:
        accelerator: knows the time spent compiling.
        started: the ``time.perf_counter()`` at which set-up began.
    """

    def __init__(self, accelerator: Accelerator, started: float) -> None:
        self._accelerator, self._started = accelerator, started
        self.loop_seconds = self._earlier_wall = self._earlier_compile = 0.0
        self.start_loop()

    @property
    def wall_seconds(self) -> float:
        return self._earlier_wall + time.perf_counter() - self._started

    @property
    def compile_seconds(self) -> float:
        return self._earlier_compile + self._accelerator.compile_seconds

    def start_loop(self) -> None:
        self._lap_began = self.wall_seconds - self.compile_seconds

    def end_turn(self) -> None:
        """Add the time since the last iteration, less any spent compiling, to ``loop_seconds``."""
        began = self._lap_began
        self.start_loop()
        self.loop_seconds += self._lap_began - began

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the time inside, such as an evaluation's, out of ``loop_seconds``."""
        self.end_turn()
        yield
        self.start_loop()

    def figures(self, frames: int) -> dict[str, float]:
        return {
            "wall_seconds": self.wall_seconds,
            "compile_seconds": self.compile_seconds,
            "frames_per_second": frames / self.loop_seconds,
        }

    def state_dict(self) -> dict[str, float]:
        return {
            "wall": self.wall_seconds,
            "compile": self.compile_seconds,
            "loop": self.loop_seconds,
        }

    def load_state_dict(self, state: dict[str, float]) -> None:
        self._earlier_wall, self._earlier_compile = state["wall"], state["compile"]
        self.loop_seconds = state["loop"]


def reward_and_end(steps: TensorDictBase) -> tuple[Tensor, Tensor]:
    """Return the task's own reward, and where a scored episode ends: on Atari, the whole game."""
    after = steps.get("next")
    over = after.get("game_over", after.get("done"))
    return after.get("reward").squeeze(-1), over.squeeze(-1)


class EpisodeTally:
    """Sum each env's reward and steps, across batches."""

    def __init__(self) -> None:
        self.unfinished: Tensor | None = None

    def add(self, reward: Tensor, over: Tensor) -> tuple[Tensor, Tensor]:
        """Take ``[num_envs, T]`` steps. Return the return and length of each episode that ended."""
        both = torch.cat([reward, torch.ones_like(reward)]).double()
        over = over.repeat(2, 1)
        carried = torch.zeros_like(both[:, 0]) if self.unfinished is None else self.unfinished
        sums = running_returns(both, delay(over, torch.zeros_like(over[:, 0])), carried, gamma=1.0)
        self.unfinished = sums[:, -1].where(~over[:, -1], 0.0)
        returns, lengths = sums[over].view(2, int(over.sum()) // 2)
        return returns, lengths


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

    def end_row(self, counters: Row) -> Row:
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
        self.rows.append(row)
        return row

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
        self.largest_return = state["largest_return"]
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


class Divergence:
    """Find a loss or a weight that is not finite, without waiting for a GPU at every update.

    A CPU's losses are checked at once, and a GPU's are kept until :meth:`check_losses`.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[str, int, Tensor]] = []

    def add(self, results: TensorDictBase, frame: int) -> None:
        for name, value in results.items():
            if name.startswith("loss_"):
                if _is_at_hand(value):
                    _check(name, frame, value.item())
                else:
                    # Its autograd graph would belong to another stream than a later capture's.
                    self._waiting.append((name, frame, value.detach()))
        if len(self._waiting) > _MOST_LOSSES_WAITING:
            self.check_losses()

    def check_losses(self) -> None:
        """Raise ``RunError`` for the first loss so far that was not finite."""
        waiting, self._waiting = self._waiting, []
        if waiting:
            values = torch.stack([x.reshape(()) for *_, x in waiting]).tolist()
            for (name, frame, _), value in zip(waiting, values, strict=True):
                _check(name, frame, value)

    def check_all(self, networks: nn.Module, frame: int) -> None:
        """The last update may have had a finite loss, and gradients that were not."""
        self.check_losses()
        if weights := dict(networks.named_parameters()):
            are_finite = torch.stack([x.isfinite().all() for x in weights.values()]).tolist()
            for name, is_finite in zip(weights, are_finite, strict=True):
                if not is_finite:
                    raise _diverged(f"{name} stopped being finite", frame)


def _is_at_hand(value: Tensor) -> bool:
    return value.is_cpu


def _check(name: str, frame: int, value: float) -> None:
    if not math.isfinite(value):
        raise _diverged(f"{name} became {value}", frame)


def _diverged(symptom: str, frame: int) -> RunError:
    return RunError(
        f"{symptom} at frame {frame:,}, so the run stopped: check the env's rewards and "
        "observations, or start a run with lower learning rates."
    )
