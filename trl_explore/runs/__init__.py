"""What every training run needs, and no algorithm."""

from trl_explore.runs.compiling import Accelerator
from trl_explore.runs.episodes import Evaluation, evaluate
from trl_explore.runs.errors import SettingError
from trl_explore.runs.optimizer import Optimizer
from trl_explore.runs.run import Run

__all__ = ["Accelerator", "Evaluation", "Optimizer", "Run", "SettingError", "evaluate"]
