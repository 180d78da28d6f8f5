"""TensorBoard and Weights & Biases, through TorchRL's loggers."""

import importlib.util
import uuid
from pathlib import Path
from typing import Any

from trl_explore.runs.errors import SettingError

LOGGERS = ("csv", "tensorboard", "wandb")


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
            project="trl_explore",
            config=config,
            log_env_packages=False,
        )
    except Error as error:
        raise SettingError(
            f"logger=wandb could not start ({error}): run `wandb login`, or set WANDB_MODE=offline."
        ) from error
