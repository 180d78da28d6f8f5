"""A run's folder, counters and reports."""

import itertools
import json
import math
import time
from collections.abc import Mapping
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import yaml
from tensordict import TensorDictBase
from torch import nn

from trl_explore.runs.compiling import Accelerator
from trl_explore.runs.episodes import Evaluation
from trl_explore.runs.errors import SettingError
from trl_explore.runs.metrics import Metrics, MetricsFile, check_logger, make_logger
from trl_explore.runs.optimizer import Optimizer
from trl_explore.runs.pictures import save_curves, save_gif
from trl_explore.runs.progress import Progress

FORMAT_VERSION = 1
_PACKAGES = ("trl_explore", "torch", "torchrl", "tensordict", "gymnasium", "ale-py", "numpy")


class Run:
    """Count a training loop's frames and updates, and write its folder.

    Args:
        name: the recipe's name.
        config: the resolved config. ``out``, ``total_frames``, ``report_every``,
            ``checkpoint_every`` and ``logger`` are read from it.
        accelerator: knows the device and the time spent compiling.
        networks: what goes into ``weights.pt``, by name.
        learner: what a checkpoint holds besides the networks, by name.
        frames_per_step: the emulator frames in one agent step.
        started: the ``time.perf_counter()`` at which set-up began.
    """

    def __init__(
        self,
        name: str,
        config: dict[str, Any],
        accelerator: Accelerator,
        networks: Mapping[str, nn.Module],
        learner: Mapping[str, nn.Module | Optimizer],
        *,
        frames_per_step: int = 1,
        started: float | None = None,
    ) -> None:
        check_logger(config["logger"])
        self.started = time.perf_counter() if started is None else started
        self.name, self.config, self.accelerator = name, config, accelerator
        self.networks, self.learner = nn.ModuleDict(networks), learner
        self.frames_per_step = frames_per_step
        self.frames = self.updates = self._reported_at = self._saved_at = 0
        self.folder = _new_folder(config["out"], name)
        resolved = yaml.safe_dump({**config, "out": str(self.folder)}, sort_keys=False)
        (self.folder / "config.yaml").write_text(resolved)
        self._metrics, self._file = Metrics(), MetricsFile(self.folder / "metrics.csv")
        self._logger = make_logger(config["logger"], self.folder, config)
        self._progress = Progress(config["total_frames"])
        self.say(f"Training on {accelerator.device}, into {self.folder}")
        self._loop_began = self._loop_ended = self._clock()

    def _clock(self) -> float:
        """A time that stands still while compiling."""
        return time.perf_counter() - self.accelerator.compile_seconds

    @property
    def fraction_done(self) -> float:
        return min(1.0, self.frames / self.config["total_frames"])

    def say(self, message: str) -> None:
        """Print a line without disturbing the progress bar."""
        self._progress.say(message)

    def collected(self, rollout: TensorDictBase) -> None:
        """Count ``[num_envs, T]`` new steps."""
        self.frames += rollout.numel()
        self._metrics.add_steps(rollout)
        self._progress.advance(rollout.numel())

    def log(self, results: TensorDictBase) -> None:
        """Average the single numbers among ``results`` into the next report, and stop at a NaN."""
        for name, value in results.items():
            if name.startswith("loss_") and not math.isfinite(value):
                self._progress.close()
                raise SettingError(
                    f"{name} became {float(value)} at frame {self.frames:,}, so the run stopped: "
                    "check the env's rewards and observations, or lower the learning rates."
                )
        self._metrics.add_figures(results)

    def tick(self) -> None:
        """End a turn of the loop: report and save, if either is due."""
        is_last = self.frames >= self.config["total_frames"]
        self._loop_ended = self._clock()
        if is_last or self._is_due("report_every", self._reported_at):
            self._report()
        if is_last or self._is_due("checkpoint_every", self._saved_at):
            self._save_checkpoint()
        if is_last:
            # Before evaluation, so that nothing there can cost the training.
            _save(self._weights(), self.folder / "weights.pt")
            self._progress.close()

    def _is_due(self, key: str, last: int) -> bool:
        return self.frames // self.config[key] > last // self.config[key]

    def _counters(self) -> dict[str, int]:
        counters = {"frames": self.frames, "updates": self.updates}
        if self.frames_per_step > 1:
            counters["emulator_frames"] = self.frames * self.frames_per_step
        return counters

    def _report(self) -> None:
        self._reported_at = self.frames
        seconds = time.perf_counter() - self.started
        row = {**self._counters(), "seconds": seconds, **self._metrics.take_means()}
        self._file.append(row)
        self._progress.report(row)
        if self._logger is not None:
            figures = {name: value for name, value in row.items() if value is not None}
            self._logger.log_metrics(figures, step=self.frames)

    def _weights(self) -> dict[str, torch.Tensor]:
        return {name: value.cpu() for name, value in self.networks.state_dict().items()}

    def _save_checkpoint(self) -> None:
        self._saved_at = self.frames
        state: dict[str, Any] = {
            name: _plain(part.state_dict()) for name, part in self.learner.items()
        }
        state |= {"format_version": FORMAT_VERSION, "weights": self._weights(), **self._counters()}
        (self.folder / "checkpoints").mkdir(exist_ok=True)
        _save(state, self.folder / "checkpoints" / "latest.pt")

    def finish(self, evaluation: Evaluation, **figures: Any) -> dict[str, Any]:
        """Write the summary and the pictures, print the result, and return the summary."""
        save_curves(self.folder / "curves.png", self._file.rows, self.name)
        if evaluation.pictures:
            save_gif(self.folder / "episode.gif", evaluation.pictures)
        summary = {
            "format_version": FORMAT_VERSION,
            **self._counters(),
            "wall_seconds": time.perf_counter() - self.started,
            "compile_seconds": self.accelerator.compile_seconds,
            "frames_per_second": self.frames / (self._loop_ended - self._loop_began),
            "eval_return_mean": evaluation.returns.mean().item(),
            "eval_return_std": evaluation.returns.std(correction=0).item(),
            "eval_length_mean": evaluation.lengths.mean().item(),
            "eval_episodes": len(evaluation.returns),
            **figures,
            "device": str(self.accelerator.device),
            "compiled": self.accelerator.compiles,
            "threads": torch.get_num_threads(),
            "versions": {package: version(package) for package in _PACKAGES},
        }
        (self.folder / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
        if self._logger is not None:
            self._logger.log_metrics({"eval_return": summary["eval_return_mean"]}, step=self.frames)
            writer = self._logger.experiment
            writer.finish() if self.config["logger"] == "wandb" else writer.close()
        print(
            "Return {eval_return_mean:.1f} and {eval_length_mean:.1f} steps an episode, over "
            "{eval_episodes} fresh episodes.\n{frames:,} frames and {updates:,} updates in "
            "{wall_seconds:.0f} s, of which {compile_seconds:.0f} s compiling.".format(**summary)
        )
        print(f"Files are in {self.folder}")
        return summary


def _plain(state: dict[str, Any]) -> dict[str, Any]:
    """Drop TensorDict's notes on batch size and device, which ``weights_only`` need not load."""
    return {name: value for name, value in state.items() if "__" not in name}


def _save(state: dict[str, Any], path: Path) -> None:
    """Replace ``path`` only once the new file is whole."""
    partial = path.with_suffix(".partial")
    torch.save(state, partial)
    partial.replace(path)


def _new_folder(out: str | None, name: str) -> Path:
    try:
        if out is not None:
            folder = Path(out).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            if any(folder.iterdir()):
                raise SettingError(f"out={out} already holds files: choose a new or empty folder.")
            return folder
        stem = f"{datetime.now():%Y-%m-%d_%H-%M-%S}"
        folders = (Path("runs", name, f"{stem}_{n}" if n else stem) for n in itertools.count())
        return next(folder for folder in folders if _claim(folder))
    except OSError as error:
        raise SettingError(
            f"The run folder cannot be made ({error}): set out= to another."
        ) from error


def _claim(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return False
    return True
