"""Telling how a run goes: on the terminal, and to TensorBoard or Weights & Biases."""

import importlib.util
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from tqdm import tqdm

from trl_explore.runs.errors import SettingError

_SHOWN = {"model_validation_mse": "model error", "imagined_return": "imagined return"}
_SHOWN |= {"success": "success", "eval_return_mean": "evaluation"}
_label = ContextVar("label", default="")

LOGGERS = ("csv", "tensorboard", "wandb")


@contextmanager
def labelled(label: str) -> Iterator[None]:
    """Begin each line with ``label``, and draw no bar, for runs that share a terminal."""
    token = _label.set(label)
    try:
        yield
    finally:
        _label.reset(token)


def print_result(*lines: str) -> None:
    """Print to the standard output, which a script may read."""
    print(*(_label.get() + line for line in lines), sep="\n")


def say(message: str) -> None:
    """Print a line without disturbing the progress bar."""
    with suppress(OSError):  # Ctrl-C also ends a `| tee`, and that must not cost the last save.
        tqdm.write(_label.get() + message, file=sys.stderr)


class Progress:
    """Count a run's frames, or the steps of a stage, in ``unit``."""

    def __init__(self, done: int, total: int, unit: str = "frames") -> None:
        self.done, self.total, self.unit = done, total, unit
        self._bar = tqdm(
            initial=done,
            total=total,
            unit=f" {unit}",
            unit_scale=True,
            disable=bool(_label.get()) or not sys.stderr.isatty(),
        )

    def advance(self, count: int) -> None:
        self.done += count
        self._bar.update(count)

    @contextmanager
    def waiting(self, why: str) -> Iterator[None]:
        """Say on the bar why it stands still."""
        self._bar.set_description(why)
        try:
            yield
        finally:
            self._bar.set_description("")

    def report(self, row: dict[str, float | None]) -> None:
        scores = [
            f"{name} {x:.4g}" for key, name in _SHOWN.items() if (x := row.get(key)) is not None
        ]
        if (score := row["episode_return"]) is not None:
            scores.insert(0, f"return {as_score(score)}")
        status = ", ".join([f"{row['updates']:,} updates", *scores])
        if self._bar.disable:
            say(f"{self.done:,} / {self.total:,} {self.unit}, {row['seconds']:.0f} s, {status}")
        elif scores:
            self._bar.set_postfix_str(status)

    def close(self) -> None:
        self._bar.close()


def as_score(value: float) -> str:
    """Return one decimal, or for a small value three significant digits."""
    return f"{value:z.1f}" if abs(value) >= 10 or not value else f"{value:#.3g}"


class Logger:
    """Where metrics go besides ``metrics.csv``. It is refused at once if its package is missing."""

    def __init__(self, name: str) -> None:
        if name != "csv" and importlib.util.find_spec(name) is None:
            raise SettingError(f"logger={name} needs the {name} extra: run `pip install {name}`.")
        self.name, self.run_id = name, uuid.uuid4().hex[:12]
        self._logger: Any = None

    def open(self, folder: Path, config: dict[str, Any], frames: int) -> None:
        """Begin, or go on from ``frames``."""
        if self.name == "tensorboard":
            self._logger = _tensorboard(folder, frames)
        elif self.name == "wandb":
            self._logger = _wandb(folder, config, self.run_id)

    def log(self, figures: dict[str, float | None], frames: int) -> None:
        if self._logger is not None:
            known = {name: value for name, value in figures.items() if value is not None}
            self._logger.log_metrics(known, step=frames)

    def close(self, *, failed: bool) -> None:
        logger, self._logger = self._logger, None
        if logger is not None and self.name == "wandb":
            logger.experiment.finish(exit_code=int(failed))
        elif logger is not None:
            logger.experiment.close()

    def state_dict(self) -> dict[str, Any]:
        return {"run_id": self.run_id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.run_id = state["run_id"]


def _tensorboard(folder: Path, frames: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter
    from torchrl.record.loggers import TensorboardLogger

    class Resumable(TensorboardLogger):
        def _create_experiment(self) -> SummaryWriter:
            # Hides what a killed run logged after its checkpoint.
            return SummaryWriter(str(folder / "tensorboard"), purge_step=frames + 1)

    return Resumable("tensorboard", log_dir=str(folder))


def _wandb(folder: Path, config: dict[str, Any], run_id: str) -> Any:
    from torchrl.record.loggers import WandbLogger
    from wandb.errors import Error

    try:
        return WandbLogger(
            folder.name,
            save_dir=str(folder),
            id=run_id,
            project=os.environ.get("WANDB_PROJECT") or "trl_explore",
            config=config,
            log_env_packages=False,
        )
    except Error as error:
        raise SettingError(
            f"logger=wandb could not start ({error}): run `wandb login`, or set WANDB_MODE=offline."
        ) from error
